package library

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// tenants is how many namespaces a tenancy has, beside the shared one.
const tenants = 24

// tenancy is a scene whose replicas own namespaces. Each tenant has a ConfigMap "user" and a Secret "own". The shared
// namespace has the Secret "ca".
type tenancy struct {
	*scene
	namespaces []string
	shared     string
	// labels set the scene's objects apart from those of other tests on the same server.
	labels labels.Set

	mu sync.Mutex // guards saw
	// saw holds, for each user, what its latest reconcile has read.
	saw map[string]string
}

func newTenancy(s *scene) *tenancy {
	t := &tenancy{scene: s, labels: labels.Set{"scene": s.namespace}, saw: map[string]string{}}
	s.options.For, s.options.Owns, s.options.Key = nil, nil, ""
	s.managerOptions.Cache = cache.Options{DefaultLabelSelector: t.labels.AsSelector()}
	t.shared = t.addNamespace("shared")
	t.create(&corev1.Secret{ObjectMeta: t.in(t.shared, "ca", "1")})
	for i := range tenants {
		namespace := t.addNamespace(fmt.Sprintf("%02x", i*10))
		t.namespaces = append(t.namespaces, namespace)
		t.create(&corev1.ConfigMap{ObjectMeta: t.in(namespace, "user", "ca")})
		t.create(&corev1.Secret{ObjectMeta: t.in(namespace, "own", namespace)})
	}
	return t
}

// onTenancies runs a test on a plain manager and on replicas that own namespaces.
func onTenancies(t *testing.T, test func(*tenancy)) {
	onBothModels(t, func(s *scene) { test(newTenancy(s)) }, "namespaces")
}

func onShardedTenancy(t *testing.T, test func(*tenancy)) {
	onShardedModel(t, func(s *scene) { test(newTenancy(s)) })
}

func (t *tenancy) addNamespace(prefix string) string {
	name := prefix + "-" + t.namespace
	t.create(&corev1.Namespace{ObjectMeta: t.in("", name, "")})
	return name
}

func (t *tenancy) in(namespace, name, value string) metav1.ObjectMeta {
	return metav1.ObjectMeta{
		Namespace: namespace, Name: name, Labels: t.labels, Annotations: map[string]string{"value": value},
	}
}

func (t *tenancy) ca() *corev1.Secret { return &corev1.Secret{ObjectMeta: t.in(t.shared, "ca", "")} }

// settle scales the group, and waits for it to finish balancing and reconciling.
func (t *tenancy) settle(replicas int) {
	t.Helper()
	t.scale(replicas)
	time.Sleep(4 * settleTime)
}

// ownerOf returns the replica that owns a namespace, and one that does not. On a plain manager they are the same.
func (t *tenancy) ownerOf(namespace string) (owner, other *node) {
	other = t.nodes[0]
	for _, n := range t.nodes {
		if Must(sharded.Owns(n, &corev1.Secret{ObjectMeta: t.in(namespace, "any", "")}))(t) {
			owner = n
		} else {
			other = n
		}
	}
	return owner, other
}

// tenantOf returns a namespace that a replica owns.
func (t *tenancy) tenantOf(n *node) string {
	for _, namespace := range t.namespaces {
		if owner, _ := t.ownerOf(namespace); owner == n {
			return namespace
		}
	}
	t.Fatalf("replica %d owns no tenant", n.id)
	return ""
}

// useCA wires a controller whose users read the Secret that their value names, and are found by an index of that.
func (t *tenancy) useCA(reader func(*node) client.Reader, watches ...func(*node, *sharded.Builder)) {
	t.wire = func(n *node) error {
		if err := n.GetFieldIndexer().IndexField(t.Context(), &corev1.ConfigMap{}, "value", byValue); err != nil {
			return err
		}
		b := builderOf(n)
		for _, watch := range watches {
			watch(n, b)
		}
		return b.Complete(reconcilerOf(func(ctx context.Context, r reconcile.Request) error {
			ca := t.ca()
			ca.Annotations = nil
			err := reader(n).Get(ctx, client.ObjectKeyFromObject(ca), ca)
			if err := client.IgnoreNotFound(err); err != nil || n.dead.Load() {
				return err
			}
			t.mu.Lock()
			defer t.mu.Unlock()
			t.saw[r.String()] = valueOf(ca)
			return nil
		}))
	}
}

func cached(n *node) client.Reader { return n.GetClient() }
func live(n *node) client.Reader   { return n.GetAPIReader() }

func byValue(obj client.Object) []string { return []string{valueOf(obj)} }

// toUsers maps an object whose name begins with "ca" to the users of all namespaces.
func toUsers(n *node) handler.EventHandler {
	return handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, obj client.Object) (all []reconcile.Request) {
		var users corev1.ConfigMapList
		if !strings.HasPrefix(obj.GetName(), "ca") ||
			n.GetClient().List(ctx, &users, client.MatchingFields{"value": "ca"}) != nil {
			return nil
		}
		for _, user := range users.Items {
			all = append(all, requestFor(user.Namespace, user.Name)...)
		}
		return all
	})
}

func watchSecrets(n *node, b *sharded.Builder) { b.Watches(&corev1.Secret{}, toUsers(n)) }

// awaitUsers waits until the latest reconcile of each of count users has read a value.
func (t *tenancy) awaitUsers(count int, value string) {
	t.Helper()
	Eventually(t, func() error {
		t.mu.Lock()
		defer t.mu.Unlock()
		for user, saw := range t.saw {
			if saw != value {
				return fmt.Errorf("%s has read %q, and not %q", user, saw, value)
			}
		}
		return expect("users", len(t.saw), count)
	})
}

// wholeObjects returns how many objects of a resource the replicas together cache for all shards.
func (t *tenancy) wholeObjects(resource string) (total float64) {
	time.Sleep(2 * settleTime) // It is measured periodically.
	for _, n := range t.nodes {
		total += gather(t.T, n.registry).Sum("kubeshard_whole_cache_objects", "resource="+resource)
	}
	return total
}
