// Package library tests the client library against real API servers.
package library

import (
	"context"
	"flag"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var (
	withStock = flag.Bool("stock", false, "also test against the stock servers of v1.37 and v1.38")
	usual     = flag.String("server", "on", "the server of the tests that name none: on, or stock-v1.38")
)

var (
	sharedCluster *controlplane.Cluster
	sharedServers = map[string]*controlplane.Server{}
	serversMu     sync.Mutex
	names         atomic.Int32
	configMaps    = corev1.SchemeGroupVersion.WithResource("configmaps")
)

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard()) // The faults that the tests cause would fill the output.
	ctrl.SetLogger(logr.Discard())
	utilruntime.ErrorHandlers = nil // One of them sleeps until a time on the real clock.
	if flag.Parse(); *only == "model" {
		os.Exit(m.Run())
	}
	os.Exit(Main(m, &sharedCluster))
}

// apiServer is a real server or the model.
type apiServer interface {
	Config() *rest.Config
	Address() string
}

// servers describes the real servers, which share an etcd.
var servers = map[string]controlplane.ServerOptions{
	"on":          {Binary: Binary("kube-apiserver")},
	"off":         {Binary: Binary("kube-apiserver"), Flags: []string{controlplane.GateOff}},
	"stock":       {Binary: Binary("kube-apiserver-stock")},
	"stock-off":   {Binary: Binary("kube-apiserver-stock"), Flags: []string{controlplane.GateOff}},
	"stock-v1.38": {Binary: Binary("kube-apiserver-stock-v1.38")},
}

// server returns one of the servers, or the model if the test runs in that.
func server(t *testing.T, name string) apiServer {
	t.Helper()
	if model := modelOf(t); model != nil {
		return model
	}
	if *only == "model" {
		t.Skip("it runs on a server")
	}
	if strings.HasPrefix(name, "stock") && !*withStock && name != *usual {
		t.Skip("needs -stock")
	}
	serversMu.Lock()
	defer serversMu.Unlock()
	if sharedServers[name] == nil {
		sharedServers[name] = Must(sharedCluster.StartServer(t.Context(), servers[name]))(t)
	}
	return sharedServers[name]
}

func admin(t *testing.T) *kubernetes.Clientset {
	t.Helper()
	return Must(kubernetes.NewForConfig(server(t, *usual).Config()))(t)
}

// newNamespace makes a namespace with n ConfigMaps.
func newNamespace(t *testing.T, n int) string {
	t.Helper()
	name, client := fmt.Sprint("test-", names.Add(1)), admin(t)
	Must(client.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}},
		metav1.CreateOptions{}))(t)
	for i := range n {
		Must(client.CoreV1().ConfigMaps(name).Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
			Name: fmt.Sprint("c", i), Labels: map[string]string{"parity": fmt.Sprint(i % 2)},
		}}, metav1.CreateOptions{}))(t)
	}
	return name
}

// background runs a function until the test ends, or until stop is called, and waits for it.
func background(t *testing.T, run func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func gather(t *testing.T, registry prometheus.Gatherer) controlplane.Metrics {
	t.Helper()
	metrics := controlplane.Metrics{}
	for _, family := range Must(registry.Gather())(t) {
		metrics[family.GetName()] = family
	}
	return metrics
}
