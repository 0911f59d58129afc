package library

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// family is some parents, each with one Secret, and the replicas that reconcile them.
type family struct {
	t          *testing.T
	client     client.Client
	key        shard.Key
	newParent  func() client.Object
	namespaces []string
	parents    []client.Object
	leaders    atomic.Int32
}

// replica records what its Reconcile saw.
type replica struct {
	stop func()
	mu   sync.Mutex
	// seen holds, for each parent, the values in its Secret and in the ServiceAccount that all share, or "deleted".
	seen     map[string]string
	released map[string]bool
}

func (r *replica) snapshot() map[string]string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.seen)
}

func (f *family) secret(parent client.Object) *corev1.Secret {
	namespace := parent.GetNamespace()
	if namespace == "" {
		namespace = f.namespaces[0]
	}
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "child-of-" + parent.GetName()}}
}

func (f *family) shared() *corev1.ServiceAccount {
	return &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: f.namespaces[0], Name: "shared"}}
}

func (f *family) set(obj client.Object, value string) {
	Must(controllerutil.CreateOrUpdate(f.t.Context(), f.client, obj, func() error {
		obj.SetAnnotations(map[string]string{"value": value})
		return nil
	}))(f.t)
}

func (f *family) start() *replica {
	t, r := f.t, &replica{seen: map[string]string{}, released: map[string]bool{}}
	registryMu.Lock()
	defer registryMu.Unlock()
	metrics.Registry = prometheus.NewRegistry()
	inNamespaces := map[string]cache.Config{}
	for _, namespace := range f.namespaces {
		inNamespaces[namespace] = cache.Config{}
	}
	mgr := Must(sharded.NewManager(server(t, *usual).Config(), ctrl.Options{
		Metrics: metricsserver.Options{BindAddress: "0"}, Cache: cache.Options{DefaultNamespaces: inNamespaces},
		LeaderElection: true, LeaderElectionID: "leader", LeaderElectionNamespace: f.namespaces[0],
	}, sharded.Options{
		Group: "g", Key: f.key, Timings: quick, For: []client.Object{f.newParent()}, Owns: []client.Object{&corev1.Secret{}},
		OnRelease: func(obj client.Object) {
			r.mu.Lock()
			defer r.mu.Unlock()
			delete(r.seen, obj.GetName())
			r.released[obj.GetName()] = true
		},
	}))(t)
	Check(t, mgr.Add(manager.RunnableFunc(func(context.Context) error { f.leaders.Add(1); return nil })))
	everyParent := handler.EnqueueRequestsFromMapFunc(func(context.Context, client.Object) (requests []reconcile.Request) {
		for _, parent := range f.parents {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(parent)})
		}
		return requests
	})
	Check(t, sharded.NewControllerManagedBy(mgr).For(f.newParent()).Owns(&corev1.Secret{}).
		Watches(&corev1.ServiceAccount{}, everyParent).
		WithOptions(controller.Options{SkipNameValidation: new(true)}).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			if !strings.HasPrefix(request.Name, f.namespaces[0]) {
				return reconcile.Result{}, nil
			}
			parent, shared, value := f.newParent(), f.shared(), "deleted"
			if err := mgr.GetClient().Get(ctx, request.NamespacedName, parent); !apierrors.IsNotFound(err) {
				child := f.secret(parent)
				if err := errors.Join(err, mgr.GetClient().Get(ctx, client.ObjectKeyFromObject(child), child),
					mgr.GetClient().Get(ctx, client.ObjectKeyFromObject(shared), shared)); err != nil {
					t.Errorf("reconciling %s: %v", request, err)
				}
				value = child.Annotations["value"] + shared.Annotations["value"]
			}
			r.mu.Lock()
			defer r.mu.Unlock()
			r.seen[request.Name] = value
			if value == "11" {
				return reconcile.Result{RequeueAfter: 50 * time.Millisecond}, nil // It outlives the first handoff.
			}
			return reconcile.Result{}, nil
		})))
	r.stop = background(t, func(ctx context.Context) {
		if err := mgr.Start(ctx); err != nil {
			t.Error(err)
		}
	})
	return r
}

// expect waits until each parent was last seen, with this value, by exactly one replica.
func (f *family) expect(value string, replicas ...*replica) {
	f.t.Helper()
	Eventually(f.t, func() error {
		all, total := map[string]string{}, 0
		for _, r := range replicas {
			seen := r.snapshot()
			maps.Copy(all, seen)
			if len(seen) == 0 {
				return errors.New("a replica has nothing")
			}
			total += len(seen)
		}
		for _, parent := range f.parents {
			if all[parent.GetName()] != value || total != len(f.parents) {
				return fmt.Errorf("%d reconciled of %d, want each with %q: %v", total, len(f.parents), value, all)
			}
		}
		return nil
	})
}

func TestAdapter(t *testing.T) {
	configMap := func() client.Object { return &corev1.ConfigMap{} }
	for name, f := range map[string]*family{
		"default":        {newParent: configMap},
		"uid":            {newParent: configMap, key: shard.UID},
		"namespace":      {newParent: configMap, key: shard.Namespace},
		"cluster-scoped": {newParent: func() client.Object { return &rbacv1.ClusterRole{} }},
	} {
		t.Run(name, func(t *testing.T) {
			f.t, f.client = t, Must(client.New(server(t, *usual).Config(), client.Options{}))(t)
			f.populate()
			first := f.start()
			f.expect("11", first)
			second := f.start()
			f.expect("11", first, second)
			time.Sleep(200 * time.Millisecond) // The first replica's requeues are all due now.
			f.expect("11", first, second)
			for name := range second.snapshot() {
				first.mu.Lock()
				if !first.released[name] {
					t.Errorf("OnRelease was not called for %s", name)
				}
				first.mu.Unlock()
			}
			f.set(f.shared(), "2")
			f.expect("12", first, second)
			for _, parent := range f.parents {
				f.set(f.secret(parent), "2")
			}
			f.expect("22", first, second)
			if n := f.leaders.Load(); n != 1 {
				t.Errorf("the leader-only runnable ran on %d replicas", n)
			}
			first.stop()
			f.expect("22", second)
			for _, parent := range f.parents {
				Check(t, f.client.Delete(t.Context(), parent))
			}
			f.expect("deleted", second)
		})
	}
}

func (f *family) populate() {
	// With the namespace key, both halves of the hash space need a namespace.
	locator, covered := Must(shard.NewLocator(shard.Namespace, ""))(f.t), map[bool]bool{}
	for len(covered) < 2 {
		f.namespaces = append(f.namespaces, newNamespace(f.t, 0))
		point, _ := locator.PointOfName(f.namespaces[len(f.namespaces)-1], "")
		covered[halves[0].Contains(point)] = true
	}
	f.set(f.shared(), "1")
	for i := range 24 {
		parent := f.newParent()
		parent.SetName(fmt.Sprint(f.namespaces[0], "-", i))
		if Must(f.client.IsObjectNamespaced(parent))(f.t) {
			parent.SetNamespace(f.namespaces[i%len(f.namespaces)])
		}
		Check(f.t, f.client.Create(f.t.Context(), parent))
		child := f.secret(parent)
		Check(f.t, ctrl.SetControllerReference(parent, child, scheme.Scheme))
		f.set(child, "1")
		f.parents = append(f.parents, parent)
	}
}

func TestAdapterRefusesWhatCannotWork(t *testing.T) {
	parents, roles := []client.Object{&corev1.ConfigMap{}}, []client.Object{&rbacv1.ClusterRole{}}
	for want, options := range map[string]sharded.Options{
		"For must list":       {Owns: parents},
		"without a handoff":   {For: parents, Key: shard.Label("team")},
		"listed twice":        {For: parents, Keys: map[client.Object]shard.Key{parents[0]: shard.UID}},
		"is cluster-scoped":   {For: parents, Keys: map[client.Object]shard.Key{roles[0]: shard.Namespace}},
		"must be FallbackAny": {For: parents, Fallback: 7},
	} {
		options.Group, options.Namespace = "g", "default"
		if _, err := sharded.NewManager(server(t, *usual).Config(),
			ctrl.Options{Metrics: metricsserver.Options{BindAddress: "0"}}, options); err == nil ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
