// Command controller is a sharded controller to copy from. Run as many replicas as you like.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/kubeshard/kubeshard/examples/controller/api"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/sharded"
)

// version is set by the linker.
var version = "dev"

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "example-controller:", err)
		os.Exit(1)
	}
}

func run() error {
	options := sharded.Options{
		Version: version,
		For:     []client.Object{&api.Bundle{}},
		Owns:    []client.Object{&corev1.ConfigMap{}},
	}
	flag.StringVar(&options.Group, "group", "bundles", "the name that the replicas share")
	flag.StringVar(&options.Namespace, "namespace", "", "the namespace of the group's Leases (default: the pod's)")
	flag.StringVar(&options.Identity, "identity", "", "this replica's name (default: the host name)")
	flag.BoolVar(&options.Timings.SkipFirstWait, "skip-first-wait", false,
		"let a new group start at once; for local runs only")
	balance := flag.Bool("balance", false, "divide the Bundles by load, and not by hash")
	leaseDuration := flag.Duration("lease-duration", 15*time.Second,
		"how long the others wait for a silent replica; the other timings scale with it")
	requeue := flag.Duration("requeue-interval", 5*time.Minute,
		"how often each Bundle is checked without a change; also REQUEUE_INTERVAL")
	probes := flag.String("probe-address", "0", `the address of /readyz and /healthz; "0" turns it off`)
	var metrics metricsserver.Options
	flag.StringVar(&metrics.BindAddress, "metrics-address", "0", `the address of /metrics; "0" turns it off`)
	flag.BoolVar(&metrics.SecureServing, "metrics-secure", false,
		"serve /metrics with TLS, to those whom the cluster's RBAC allows")
	flag.StringVar(&metrics.CertDir, "metrics-cert-dir", "",
		"a directory with tls.crt and tls.key (default: a self-signed certificate)")
	showVersion := flag.Bool("version", false, "print the version")
	pprofAddress := flag.String("pprof-address", "0",
		`the address of /debug/pprof, which has no authentication; "0" turns it off`)
	if value := os.Getenv("REQUEUE_INTERVAL"); value != "" {
		if err := flag.Set("requeue-interval", value); err != nil {
			return fmt.Errorf("REQUEUE_INTERVAL is %q, and must be a duration such as 5m", value)
		}
	}
	klog.InitFlags(nil)
	flag.Parse()
	if *showVersion {
		fmt.Println("example-controller version", version)
		return nil
	}
	if metrics.SecureServing {
		metrics.FilterProvider = askTheCluster
	}
	if *requeue <= 0 || *leaseDuration <= 0 {
		return errors.New("the requeue interval and the Lease duration must be positive")
	}
	options.Timings.LeaseDuration, options.Timings.RenewDeadline, options.Timings.RenewPeriod = *leaseDuration,
		*leaseDuration*2/3, *leaseDuration*2/15
	if *balance {
		options.Balancing = &coordinator.Balancing{}
	}
	ctrl.SetLogger(klog.Background())

	scheme := runtime.NewScheme()
	config, err := ctrl.GetConfig()
	if err := errors.Join(err, corev1.AddToScheme(scheme), api.AddToScheme(scheme)); err != nil {
		return err
	}
	mgr, err := sharded.NewManager(config, ctrl.Options{
		Scheme: scheme, HealthProbeBindAddress: *probes, PprofBindAddress: *pprofAddress, Metrics: metrics,
	}, options)
	if err != nil {
		return err
	}
	if err := mgr.AddHealthzCheck("ping", healthz.Ping); err != nil {
		return err
	}
	ctx := ctrl.SetupSignalHandler()
	if err := mgr.GetFieldIndexer().IndexField(ctx, &corev1.ConfigMap{}, ownerIndex, ownerOf); err != nil {
		return err
	}
	if err := sharded.NewControllerManagedBy(mgr).
		For(&api.Bundle{}).
		Owns(&corev1.ConfigMap{}).
		WithOptions(controller.Options{MaxConcurrentReconciles: 4}).
		Complete(&reconciler{Client: mgr.GetClient(), requeue: *requeue}); err != nil {
		return err
	}
	return mgr.Start(ctx)
}
