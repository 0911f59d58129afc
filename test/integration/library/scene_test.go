package library

import (
	"context"
	"fmt"
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// parents is how many objects a scene usually reconciles.
const parents = 30

var (
	// controllerMetrics is the registry that controller-runtime put its own metrics in.
	controllerMetrics = metrics.Registry
	// registryMu guards metrics.Registry, which is replaced for each replica. They are processes everywhere but here.
	registryMu sync.Mutex
)

// scene runs one program, on sharded managers or on one plain manager as the control.
// Unless it is changed, the program reconciles ConfigMaps, which own Secrets, in one namespace.
type scene struct {
	*testing.T
	plain     bool
	namespace string
	admin     client.Client

	options        sharded.Options
	managerOptions ctrl.Options
	// connect may change a replica's rest.Config before its manager is made.
	connect func(*node, *rest.Config)
	wire    func(*node) error
	nodes   []*node
	started int
	// patience is how long scale waits.
	patience time.Duration
}

// node is one replica.
type node struct {
	manager.Manager
	id       int
	net      *network
	registry *prometheus.Registry
	stop     func()
	logs     tally
	// dead is set once it has crashed. What it does afterwards must be ignored.
	dead atomic.Bool
}

// onBoth runs a test on a plain manager and on sharded ones.
func onBoth(t *testing.T, test func(*scene)) {
	t.Parallel()
	t.Run("plain", func(t *testing.T) { test(newScene(t, true)) })
	t.Run("sharded", func(t *testing.T) { test(newScene(t, false)) })
}

// onBothWithKeys is onBoth for each of some keys.
func onBothWithKeys(t *testing.T, test func(*scene), keys ...shard.Key) {
	t.Parallel()
	t.Run("plain", func(t *testing.T) { test(newScene(t, true)) })
	for _, key := range keys {
		t.Run(string(key), func(t *testing.T) {
			s := newScene(t, false)
			s.options.Key = key
			test(s)
		})
	}
}

func newScene(t *testing.T, plain bool) *scene {
	namespace := newNamespace(t, 0)
	timings := quick
	if modelOf(t) != nil || *forReal {
		timings = coordinator.Timings{}
	}
	return &scene{
		T: t, plain: plain, namespace: namespace, patience: time.Minute,
		admin: Must(client.New(server(t, *usual).Config(), client.Options{}))(t),
		options: sharded.Options{
			Group: "g", Namespace: namespace, Timings: timings,
			For: []client.Object{&corev1.ConfigMap{}}, Owns: []client.Object{&corev1.Secret{}},
		},
		managerOptions: ctrl.Options{
			Metrics:    metricsserver.Options{BindAddress: "0"},
			Controller: config.Controller{SkipNameValidation: new(true), MaxConcurrentReconciles: 4},
			Cache:      cache.Options{DefaultNamespaces: map[string]cache.Config{namespace: {}}},
		},
		connect: func(*node, *rest.Config) {},
		wire:    func(*node) error { return nil },
	}
}

// addNamespaces returns the scene's namespace and n more, which the cache holds too.
func (s *scene) addNamespaces(n int) []string {
	for range n {
		s.managerOptions.Cache.DefaultNamespaces[newNamespace(s.T, 0)] = cache.Config{}
	}
	return slices.Sorted(maps.Keys(s.managerOptions.Cache.DefaultNamespaces))
}

func (s *scene) electLeader() {
	o := &s.managerOptions
	o.LeaderElection, o.LeaderElectionID, o.LeaderElectionNamespace, o.LeaderElectionReleaseOnCancel = true,
		"leader", s.namespace, true
}

func (s *scene) newNode() (*node, error) {
	s.started++
	n := &node{id: s.started, net: newNetwork(s.T, *usual), registry: prometheus.NewRegistry()}
	config := n.net.config()
	s.connect(n, config)
	options := s.managerOptions
	options.Logger = n.logs.logger()
	if options.Client.Cache != nil {
		options.Client.Cache = new(*options.Client.Cache)
	}
	var err error
	if s.plain {
		n.Manager, err = ctrl.NewManager(config, options)
	} else {
		registryMu.Lock()
		metrics.Registry = n.registry
		n.Manager, err = sharded.NewManager(config, options, s.options)
		registryMu.Unlock()
	}
	if err != nil {
		return nil, err
	}
	return n, s.wire(n)
}

func (s *scene) start() *node {
	s.Helper()
	n := Must(s.newNode())(s)
	s.run(n)
	s.nodes = append(s.nodes, n)
	return n
}

func (s *scene) run(n *node) {
	n.stop = background(s.T, func(ctx context.Context) {
		if err := n.Start(ctx); err != nil && !n.dead.Load() {
			s.Errorf("replica %d: %v", n.id, err)
		}
	})
}

// cutOff makes every request of a replica fail from now on.
func (n *node) cutOff() {
	n.net.setIntercept(func(*http.Request) (*http.Response, error) { return nil, syscall.ECONNREFUSED })
	n.net.disconnect()
}

// crash ends a replica, which can tell nobody.
func (s *scene) crash(n *node) {
	n.dead.Store(true)
	n.cutOff()
	s.nodes = slices.DeleteFunc(s.nodes, func(other *node) bool { return other == n })
	go n.stop()
}

func (n *node) metric(t *testing.T, name string) float64 { return gather(t, n.registry).Sum(name) }

// scale starts replicas or stops the oldest, and waits for even shares. The control has one replica throughout.
func (s *scene) scale(replicas int) {
	s.Helper()
	if s.plain {
		replicas = 1
	}
	for len(s.nodes) < replicas {
		s.start()
	}
	for ; len(s.nodes) > replicas; s.nodes = s.nodes[1:] {
		s.nodes[0].stop()
	}
	Poll(s, 100*time.Millisecond, s.patience, func() error {
		total := 0.0
		for _, n := range s.nodes {
			share := gather(s.T, n.registry).Sum("kubeshard_owned_ratio")
			if s.plain && n.GetCache().WaitForCacheSync(s.Context()) {
				return nil
			}
			if byLoad := len(s.options.For) == 0; share == 0 || !byLoad && share < 0.85/float64(replicas) {
				return fmt.Errorf("replica %d of %d owns %.2f; it has logged:\n%s", n.id, replicas, share, &n.logs)
			}
			total += share
		}
		return expect("the sum of the shares", math.Round(total*1e9)/1e9, 1)
	})
}

// throughScaling runs a step with 1, 3 and then 2 replicas.
func (s *scene) throughScaling(step func(round int)) {
	for round, replicas := range []int{1, 3, 2} {
		s.scale(replicas)
		step(round)
	}
}

// control builds a controller of ConfigMaps, with a Reconcile that never asks to be called again.
func (n *node) control(
	reconcileOne func(context.Context, reconcile.Request) error, watches ...func(*sharded.Builder),
) error {
	b := builderOf(n)
	for _, watch := range watches {
		watch(b)
	}
	return b.Complete(reconcilerOf(reconcileOne))
}

func builderOf(n *node) *sharded.Builder {
	return sharded.NewControllerManagedBy(n).For(&corev1.ConfigMap{})
}

func reconcilerOf(reconcileOne func(context.Context, reconcile.Request) error) reconcile.Reconciler {
	return reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		return reconcile.Result{}, reconcileOne(ctx, request)
	})
}

func ownsSecrets(b *sharded.Builder) { b.Owns(&corev1.Secret{}) }

// reads counts a replica's GETs and LISTs of a resource.
func (n *node) reads(resource string) (count int) {
	for _, c := range n.net.calls() {
		if c.method == http.MethodGet && strings.Contains(c.path, "/"+resource) && !c.query.Has("watch") {
			count++
		}
	}
	return count
}

func (n *node) fallbacks(t *testing.T, labels ...string) float64 {
	return gather(t, n.registry).Sum("kubeshard_fallbacks_total", labels...)
}

func (s *scene) meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: s.namespace, Name: name}
}

func (s *scene) key(name string) client.ObjectKey {
	return client.ObjectKey{Namespace: s.namespace, Name: name}
}

func (s *scene) create(obj client.Object) {
	s.Helper()
	Check(s, s.admin.Create(s.Context(), obj))
}

// createParents makes ConfigMaps named prefix0, prefix1 and so on.
func (s *scene) createParents(prefix string) (created []*corev1.ConfigMap) {
	for i := range parents {
		created = append(created, &corev1.ConfigMap{ObjectMeta: s.meta(fmt.Sprint(prefix, i))})
		s.create(created[i])
	}
	return created
}

// annotate changes an object.
func (s *scene) annotate(obj client.Object, value string) {
	s.Helper()
	Check(s, s.admin.Patch(s.Context(), obj, client.RawPatch("application/merge-patch+json",
		fmt.Appendf(nil, `{"metadata":{"annotations":{"value":%q}}}`, value))))
}

func valueOf(obj client.Object) string { return obj.GetAnnotations()["value"] }

func controlledBy[Child client.Object](parent client.Object, child Child) Child {
	if err := ctrl.SetControllerReference(parent, child, scheme.Scheme); err != nil {
		panic(err)
	}
	return child
}

func requestFor(namespace, name string) []reconcile.Request {
	return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: namespace, Name: name}}}
}

func expect[T comparable](what string, got, want T) error {
	if got != want {
		return fmt.Errorf("%s: got %v, want %v", what, got, want)
	}
	return nil
}
