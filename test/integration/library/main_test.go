// Package library tests the client library against real API servers.
package library

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var withStock = flag.Bool("stock", false, "also test against kube-apiserver-stock")

var (
	sharedCluster *controlplane.Cluster
	sharedServers = map[string]*controlplane.Server{}
	serversMu     sync.Mutex
	names         atomic.Int32
	configMaps    = corev1.SchemeGroupVersion.WithResource("configmaps")
)

func TestMain(m *testing.M) {
	klog.SetLogger(logr.Discard()) // The faults that the tests cause would fill the output.
	os.Exit(Main(m, &sharedCluster))
}

// server returns one of "on", "off", "stock" and "stock-off", which share an etcd.
func server(t *testing.T, name string) *controlplane.Server {
	t.Helper()
	serversMu.Lock()
	defer serversMu.Unlock()
	if sharedServers[name] == nil {
		options := controlplane.ServerOptions{Binary: Binary("kube-apiserver")}
		if name == "stock" || name == "stock-off" {
			if !*withStock {
				t.Skip("needs -stock")
			}
			options.Binary += "-stock"
		}
		if name == "off" || name == "stock-off" {
			options.Flags = []string{controlplane.GateOff}
		}
		sharedServers[name] = Must(sharedCluster.StartServer(t.Context(), options))(t)
	}
	return sharedServers[name]
}

func admin(t *testing.T) *kubernetes.Clientset {
	t.Helper()
	return Must(kubernetes.NewForConfig(server(t, "on").Config()))(t)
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

// network is a client's load balancer over some servers, with faults.
type network struct {
	servers []*controlplane.Server

	mu       sync.Mutex
	requests []call
	open     []context.CancelFunc
	// intercept, if set, sees each request first. It may wait, and may answer in the server's place.
	intercept interceptor
	// answered, if set, sees each response before the client does. It may wait, and may change the response.
	answered func(*http.Request, *http.Response)
	// lag, if set, says how long a watch's bytes are under way.
	lag func(*http.Request) time.Duration
}

type call struct {
	method, path string
	query        url.Values
	status       int
	ctx          context.Context
}

func (c call) isList() bool { return c.query.Has("limit") }

func newNetwork(t *testing.T, names ...string) *network {
	t.Helper()
	n := &network{}
	for _, name := range names {
		n.servers = append(n.servers, server(t, name))
	}
	return n
}

func (n *network) config() *rest.Config {
	config := n.servers[0].Config()
	config.WarningHandler = rest.NoWarnings{}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return balancer{n, next} })
	return config
}

type balancer struct {
	*network
	next http.RoundTripper
}

func (b balancer) RoundTrip(req *http.Request) (resp *http.Response, err error) {
	ctx, cancel := context.WithCancel(req.Context())
	req = req.Clone(ctx)
	b.mu.Lock()
	i := len(b.requests)
	b.requests, b.open = append(b.requests,
		call{method: req.Method, path: req.URL.Path, query: req.URL.Query(), ctx: ctx}), append(b.open, cancel)
	intercept, answered := b.intercept, b.answered
	b.mu.Unlock()
	req.URL.Host = b.servers[(i+i/5)%len(b.servers)].Address() // in no step with a client's own cycle
	if intercept != nil {
		resp, err = intercept(req)
	}
	if resp == nil && err == nil {
		resp, err = b.next.RoundTrip(req)
	}
	if err == nil && answered != nil {
		answered(req, resp)
	}
	if err == nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.requests[i].status = resp.StatusCode
		if req.URL.Query().Has("watch") {
			resp.Body = b.delayed(req, resp.Body, cancel)
		}
	}
	return resp, err
}

// delayed passes a body on, each piece after the network's lag.
func (n *network) delayed(req *http.Request, body io.ReadCloser, cancel func()) io.ReadCloser {
	type piece struct {
		data []byte
		due  time.Time
		err  error
	}
	pieces := make(chan piece, 4096)
	go func() {
		defer close(pieces)
		defer body.Close()
		for buffer := make([]byte, 32<<10); ; {
			size, err := body.Read(buffer)
			p := piece{slices.Clone(buffer[:size]), time.Now(), err}
			n.mu.Lock()
			if n.lag != nil && err == nil {
				p.due = p.due.Add(n.lag(req))
			}
			n.mu.Unlock()
			pieces <- p
			if err != nil {
				return
			}
		}
	}()
	reader, writer := io.Pipe()
	go func() {
		for p := range pieces {
			time.Sleep(time.Until(p.due))
			_, _ = writer.Write(p.data) // The reader may have gone.
			if p.err != nil {
				writer.CloseWithError(p.err)
			}
		}
	}()
	return closer{reader, cancel}
}

type closer struct {
	io.ReadCloser
	cancel func()
}

func (c closer) Close() error {
	defer c.cancel()
	return c.ReadCloser.Close()
}

// setLag delays what the watches of a resource deliver from now on.
func (n *network) setLag(lag time.Duration, resource string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.lag = func(req *http.Request) time.Duration {
		if strings.HasSuffix(req.URL.Path, "/"+resource) {
			return lag
		}
		return 0
	}
}

// lagLongWatches delays what all but the briefest watches deliver from now on.
func (n *network) lagLongWatches(lag time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.lag = func(req *http.Request) time.Duration {
		if len(req.URL.Query().Get("timeoutSeconds")) > 1 {
			return lag
		}
		return 0
	}
}

// holdWatches makes a gate for the watches of a resource that open from now on. From hold to release, they stall.
func (n *network) holdWatches(resource string) (hold, release func()) {
	var gate sync.RWMutex
	n.afterEach(http.MethodGet, resource, func(resp *http.Response) {
		if resp.Request.URL.Query().Has("watch") {
			resp.Body = gatedBody{resp.Body, &gate}
		}
	})
	return gate.Lock, gate.Unlock
}

type gatedBody struct {
	io.ReadCloser
	gate *sync.RWMutex
}

func (b gatedBody) Read(buffer []byte) (int, error) {
	size, err := b.ReadCloser.Read(buffer)
	b.gate.RLock()
	defer b.gate.RUnlock()
	return size, err
}

type interceptor func(*http.Request) (*http.Response, error)

func (n *network) setIntercept(intercept interceptor) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.intercept = intercept
}

// afterEach calls do with each response to a method on a resource.
func (n *network) afterEach(method, resource string, do func(*http.Response)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.answered = func(req *http.Request, resp *http.Response) {
		if req.Method == method && strings.Contains(req.URL.Path, "/"+resource) {
			do(resp)
		}
	}
}

// disconnect breaks every request in flight.
func (n *network) disconnect() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, cancel := range n.open {
		cancel()
	}
	n.open = nil
}

func (n *network) calls() []call {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.requests)
}

// watching counts the open watches with a label selector.
func (n *network) watching(selector string) (count int) {
	for _, c := range n.calls() {
		if c.query.Has("watch") && c.query.Get("labelSelector") == selector && c.ctx.Err() == nil {
			count++
		}
	}
	return count
}

func leaseIn(t *testing.T, req *http.Request) *coordinationv1.Lease {
	return Must(runtime.Decode(scheme.Codecs.UniversalDeserializer(),
		Must(io.ReadAll(req.Body))(t)))(t).(*coordinationv1.Lease)
}

func failure(code int, reason metav1.StatusReason) *http.Response {
	body := fmt.Sprintf(
		`{"kind":"Status","apiVersion":"v1","status":"Failure","reason":%[1]q,"message":%[1]q,"code":%[2]d}`, reason, code)
	return &http.Response{
		StatusCode: code,
		Header:     http.Header{"Content-Type": {"application/json"}},
		Body:       io.NopCloser(bytes.NewBufferString(body)),
	}
}

func expired() *http.Response { return failure(http.StatusGone, metav1.StatusReasonExpired) }

// refuse answers as RBAC would to a client with no rights on the paths that end so.
func refuse(suffix string) interceptor {
	return func(req *http.Request) (*http.Response, error) {
		if strings.HasSuffix(req.URL.Path, suffix) {
			return failure(http.StatusForbidden, metav1.StatusReasonForbidden), nil
		}
		return nil, nil
	}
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
