package library

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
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
	wire           func(*node) error
	nodes          []*node
	started        int
}

// node is one replica.
type node struct {
	manager.Manager
	id       int
	net      *network
	registry *prometheus.Registry
	stop     func()
	logs     tally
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
	return &scene{
		T: t, plain: plain, namespace: namespace, admin: Must(client.New(server(t, "on").Config(), client.Options{}))(t),
		options: sharded.Options{
			Group: "g", Namespace: namespace, Timings: quick,
			For: []client.Object{&corev1.ConfigMap{}}, Owns: []client.Object{&corev1.Secret{}},
		},
		managerOptions: ctrl.Options{
			Metrics:    metricsserver.Options{BindAddress: "0"},
			Controller: config.Controller{SkipNameValidation: new(true), MaxConcurrentReconciles: 4},
			Cache:      cache.Options{DefaultNamespaces: map[string]cache.Config{namespace: {}}},
		},
		wire: func(*node) error { return nil },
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
	n := &node{id: s.started, net: newNetwork(s.T, "on"), registry: prometheus.NewRegistry()}
	options := s.managerOptions
	options.Logger = n.logs.logger()
	if options.Client.Cache != nil {
		options.Client.Cache = new(*options.Client.Cache)
	}
	var err error
	if s.plain {
		n.Manager, err = ctrl.NewManager(n.net.config(), options)
	} else {
		registryMu.Lock()
		metrics.Registry = n.registry
		n.Manager, err = sharded.NewManager(n.net.config(), options, s.options)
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
	n.stop = background(s.T, func(ctx context.Context) {
		if err := n.Start(ctx); err != nil {
			s.Errorf("replica %d: %v", n.id, err)
		}
	})
	s.nodes = append(s.nodes, n)
	return n
}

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
	Eventually(s, func() error {
		total := 0.0
		for _, n := range s.nodes {
			share := gather(s.T, n.registry).Sum("kubeshard_owned_ratio")
			if s.plain && n.GetCache().WaitForCacheSync(s.Context()) {
				return nil
			}
			if share < 0.85/float64(replicas) {
				return fmt.Errorf("replica %d of %d owns %.2f", n.id, replicas, share)
			}
			total += share
		}
		return expect("the sum of the shares", total, 1)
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

// tally counts strings. It is safe for concurrent use.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
}

func (t *tally) add(parts ...string) { t.change(1, parts...) }

// logger counts the lines that are logged.
func (t *tally) logger() logr.Logger {
	return funcr.New(func(_, line string) { t.add(line) }, funcr.Options{})
}

func (t *tally) change(by int, parts ...string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[string]int{}
	}
	key := strings.Join(parts, " ")
	t.counts[key] += by
	return t.counts[key]
}

// with returns how many different strings contain all the parts, and their total count.
func (t *tally) with(parts ...string) (distinct, total int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key, count := range t.counts {
		if count != 0 && !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(key, part) }) {
			distinct, total = distinct+1, total+count
		}
	}
	return distinct, total
}

// await waits until exactly n different strings contain all the parts.
func (t *tally) await(tb testing.TB, n int, parts ...string) {
	tb.Helper()
	Eventually(tb, func() error {
		distinct, _ := t.with(parts...)
		return expect(fmt.Sprintf("entries with %q", parts), distinct, n)
	})
}
