// Command kube-state-metrics serves the metrics of kube-state-metrics' own collectors, for one share of the objects.
// Its replicas divide them by UID, and divide them again when their number changes.
package main

import (
	"context"
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/common/expfmt"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/cert"
	metricsstore "k8s.io/kube-state-metrics/v2/pkg/metrics_store"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// version is set by the linker.
var version = "dev"

var (
	showVersion = flag.Bool("version", false, "print the version")
	kubeconfig  = flag.String("kubeconfig", "", "the cluster; in a pod, leave it empty")
	namespace   = flag.String("namespace", "kube-system", "the namespace of the group's Leases")
	identity    = flag.String("identity", "", "this replica's name; the default is the host name")
	resources   = flag.String("resources", "pods,deployments,replicasets,statefulsets,jobs,cronjobs,namespaces,nodes",
		"the collectors to run")

	address  = flag.String("bind-address", "127.0.0.1", "where to serve /metrics")
	port     = flag.String("secure-port", "8443", "its port")
	certFile = flag.String("tls-cert-file", "", "the serving certificate (required)")
	keyFile  = flag.String("tls-private-key-file", "", "its key (required)")
	clientCA = flag.String("client-ca-file", "", "the authority of those who may scrape (required)")
)

func main() {
	flag.Parse()
	if *showVersion {
		fmt.Println("example-state-metrics version", version)
		return
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "kube-state-metrics:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	server, err := newServer()
	if err != nil {
		return err
	}
	config, err := clientcmd.BuildConfigFromFlags("", *kubeconfig)
	if err != nil {
		return err
	}
	config.ContentType, config.QPS = runtime.ContentTypeProtobuf, -1 // A renewal must not wait behind a list.
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	mine := informer.NewShard(client.Discovery(), shard.None(), informer.Options{})
	group, err := coordinator.New(client.CoordinationV1(), coordinator.Options{
		Namespace: *namespace, Group: "state-metrics", Identity: *identity, Key: shard.UID, Cache: mine,
		// Metrics that are served twice for a moment do no harm, so a new group need not wait.
		Timings: coordinator.Timings{SkipFirstWait: true},
	})
	if err != nil {
		return err
	}
	// The collectors outlast ctx, until the other replicas serve this one's objects.
	writers, err := startCollectors(context.WithoutCancel(ctx), client, mine, strings.Split(*resources, ","))
	if err != nil {
		return err
	}
	server.Handler = metricsHandler(writers, group)
	running, ctx := errgroup.WithContext(ctx)
	running.Go(func() error {
		defer server.Close()
		return group.Run(ctx)
	})
	running.Go(func() error {
		if err := server.ListenAndServeTLS("", ""); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	return running.Wait()
}

func newServer() (*http.Server, error) {
	certificate, certErr := tls.LoadX509KeyPair(*certFile, *keyFile)
	clients, clientsErr := cert.NewPool(*clientCA)
	if err := errors.Join(certErr, clientsErr); err != nil {
		return nil, fmt.Errorf("--tls-cert-file, --tls-private-key-file and --client-ca-file must name PEM files: %w", err)
	}
	return &http.Server{
		Addr: net.JoinHostPort(*address, *port), ReadHeaderTimeout: 10 * time.Second,
		TLSConfig: &tls.Config{
			Certificates: []tls.Certificate{certificate},
			ClientCAs:    clients,
			ClientAuth:   tls.RequireAndVerifyClientCert,
		},
	}, nil
}

func metricsHandler(writers metricsstore.MetricsWriterList, group *coordinator.Coordinator) http.Handler {
	format := expfmt.NewFormat(expfmt.TypeTextPlain)
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(response http.ResponseWriter, request *http.Request) {
		// A replica that is cut off keeps its old objects, while the others take them over.
		if err := group.Ready(request); err != nil {
			http.Error(response, err.Error(), http.StatusServiceUnavailable)
			return
		}
		response.Header().Set("Content-Type", string(format))
		for _, writer := range metricsstore.SanitizeHeaders(format, writers) {
			if writer.WriteAll(response) != nil {
				return // The scraper has gone.
			}
		}
	})
	return mux
}
