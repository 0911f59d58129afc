package library

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// onWatchesOfTheCA runs a test for each way to read the shared Secret, and to watch it.
func onWatchesOfTheCA(t *testing.T, test func(*tenancy)) {
	onWatchesOfTheCABy(t, map[string]func(*node) client.Reader{"cached": cached, "live": live}, test)
}

func onWatchesOfTheCABy(t *testing.T, readers map[string]func(*node) client.Reader, test func(*tenancy)) {
	raw := func(n *node, b *sharded.Builder) {
		b.WatchesRawSource(source.Kind[client.Object](n.GetCache(), &corev1.Secret{}, toUsers(n)))
	}
	for readName, reader := range readers {
		for watchName, watch := range map[string]func(*node, *sharded.Builder){"builder": watchSecrets, "raw": raw} {
			t.Run(readName+"/"+watchName, func(t *testing.T) {
				onTenancies(t, func(t *tenancy) {
					t.useCA(reader, watch)
					t.settle(3)
					t.awaitUsers(tenants, "1")
					test(t)
				})
			})
		}
	}
}

func TestMappedEventReachesEveryNamespace(t *testing.T) {
	onWatchesOfTheCA(t, func(t *tenancy) {
		t.throughScaling(func(round int) {
			_, other := t.ownerOf(t.shared)
			other.net.setLag(2*time.Second, "secrets")
			t.annotate(t.ca(), fmt.Sprint("round ", round))
			t.awaitUsers(tenants, fmt.Sprint("round ", round))
		})
	})
}

func TestMappedDeletionOutlastsItsNamespacesOwner(t *testing.T) {
	for _, how := range []string{"leaves", "crashes"} {
		t.Run(how, func(t *testing.T) {
			onWatchesOfTheCA(t, func(t *tenancy) {
				owner, _ := t.ownerOf(t.shared)
				if how == "crashes" {
					t.crash(owner)
				} else {
					owner.net.setLag(2*time.Second, "secrets")
					time.AfterFunc(time.Millisecond, owner.stop)
				}
				Check(t, t.admin.Delete(t.Context(), t.ca()))
				if t.plain {
					time.Sleep(time.Second)
					t.start()
				}
				t.awaitUsers(tenants, absent)
			})
		})
	}
}

// The user's replica has an old copy of the Secret, and the Secret's owner has looked for its users already.
func TestUserThatIsCreatedJustAfterAChangeSeesIt(t *testing.T) {
	onWatchesOfTheCA(t, func(t *tenancy) {
		_, other := t.ownerOf(t.shared)
		other.net.setLag(20*time.Second, "secrets")
		t.annotate(t.ca(), "2")
		time.Sleep(2 * settleTime)
		t.create(&corev1.ConfigMap{ObjectMeta: t.in(t.tenantOf(other), "new", "ca")})
		t.awaitUsers(tenants+1, "2")
	})
}

// The Secret's owner looks for its users in an old copy of them.
func TestUserThatIsCreatedJustBeforeAChangeSeesIt(t *testing.T) {
	onWatchesOfTheCA(t, func(t *tenancy) {
		owner, other := t.ownerOf(t.shared)
		for range 5 {
			Check(t, owner.GetClient().List(t.Context(), &corev1.ConfigMapList{}))
		}
		owner.net.setLag(2*time.Second, "configmaps")
		t.create(&corev1.ConfigMap{ObjectMeta: t.in(t.tenantOf(other), "new", "ca")})
		t.awaitUsers(tenants+1, "1")
		t.annotate(t.ca(), "2")
		t.awaitUsers(tenants+1, "2")
	})
}

func TestOneReplicaListsForAnEventOfAClusterScopedType(t *testing.T) {
	onTenancies(t, func(t *tenancy) {
		t.useCA(live, func(n *node, b *sharded.Builder) { b.Watches(&corev1.Namespace{}, toUsers(n)) })
		t.settle(4)
		t.annotate(t.ca(), "2")
		t.addNamespace("ca")
		t.awaitUsers(tenants, "2")
		lists := 0.0
		for _, n := range t.nodes {
			lists += n.fallbacks(t.T, "resource=configmaps")
		}
		Check(t, expect("at most one List across namespaces", lists <= 1, true))
	})
}

func TestEventsWithinANamespaceAreNotForwarded(t *testing.T) {
	onShardedTenancy(t, func(t *tenancy) {
		var seen tally
		t.wire = func(n *node) error {
			inNamespace := handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, o client.Object) []reconcile.Request {
				var users corev1.ConfigMapList
				namespace := cmp.Or(o.GetNamespace(), o.GetName())
				if n.GetClient().List(ctx, &users, client.InNamespace(namespace)) != nil || len(users.Items) == 0 {
					return nil
				}
				return requestFor(namespace, users.Items[0].Name)
			})
			return n.control(func(_ context.Context, r reconcile.Request) error {
				seen.add(r.Namespace)
				return nil
			}, func(b *sharded.Builder) {
				b.Watches(&corev1.Secret{}, inNamespace).Watches(&corev1.Namespace{}, inNamespace)
			})
		}
		t.settle(3)
		created := func() (count int) {
			for _, n := range t.nodes {
				for _, c := range n.net.calls() {
					if c.method == http.MethodPost && path.Base(c.path) == "leases" {
						count++
					}
				}
			}
			return count
		}
		before := created()
		for _, changed := range []func(string) client.Object{
			func(namespace string) client.Object { return &corev1.Secret{ObjectMeta: t.in(namespace, "own", "")} },
			func(namespace string) client.Object { return &corev1.Namespace{ObjectMeta: t.in("", namespace, "")} },
		} {
			seen.reset()
			for _, namespace := range t.namespaces {
				t.annotate(changed(namespace), "changed")
			}
			seen.await(t, tenants)
		}
		time.Sleep(settleTime)
		for _, n := range t.nodes {
			Check(t, errors.Join(expect("fallbacks", n.fallbacks(t.T), 0), expect("new Leases", created(), before)))
		}
	})
}

func TestClusterScopedParentHearsOfChildrenInEveryNamespace(t *testing.T) {
	onTenancies(t, func(t *tenancy) {
		var seen tally
		t.wire = func(n *node) error {
			return sharded.NewControllerManagedBy(n).For(&corev1.Namespace{}).Owns(&corev1.ServiceAccount{}).
				Complete(reconcilerOf(func(ctx context.Context, r reconcile.Request) error {
					if r.Name != t.shared {
						seen.add("by", r.Name, fmt.Sprint("replica ", n.id))
						return nil
					}
					var children corev1.ServiceAccountList
					err := n.GetClient().List(ctx, &children)
					seen.add(fmt.Sprint("children=", len(children.Items)))
					return err
				}))
		}
		t.settle(3)
		var parent corev1.Namespace
		Check(t, t.admin.Get(t.Context(), client.ObjectKey{Name: t.shared}, &parent))
		for _, namespace := range t.namespaces {
			t.create(controlledBy(&parent, &corev1.ServiceAccount{ObjectMeta: t.in(namespace, "child", "")}))
		}
		seen.await(t, 1, fmt.Sprint("children=", tenants))
		for _, n := range t.nodes {
			if reconciled, _ := seen.with(fmt.Sprint("replica ", n.id)); reconciled == 0 {
				t.Errorf("replica %d has reconciled no cluster-scoped object", n.id)
			}
		}
	})
}

// Each replica that gains a child asks for its parent. Were that work load, the parent's replica would shed its share.
func TestRequestsThatAGainForwardsAreNotLoad(t *testing.T) {
	onShardedTenancy(t, func(t *tenancy) {
		var parent corev1.Namespace
		Check(t, t.admin.Get(t.Context(), client.ObjectKey{Name: t.shared}, &parent))
		for _, namespace := range t.namespaces {
			t.create(controlledBy(&parent, &corev1.ServiceAccount{ObjectMeta: t.in(namespace, "child", "")}))
		}
		t.wire = func(n *node) error {
			return sharded.NewControllerManagedBy(n).For(&corev1.Namespace{}).Owns(&corev1.ServiceAccount{}).
				Complete(reconcilerOf(func(ctx context.Context, r reconcile.Request) error {
					if r.Name == t.shared {
						select {
						case <-time.After(25 * time.Second):
						case <-ctx.Done():
						}
					}
					return nil
				}))
		}
		t.settle(3)
		owner, _ := t.ownerOf(t.shared)
		for range 120 {
			time.Sleep(time.Second)
			t.tenantOf(owner)
		}
	})
}

// The parent gets one child in each namespace, as external-secrets' ClusterExternalSecret does.
func TestClusterScopedParentKeepsOnlyAFewOfItsChildrensNamespaces(t *testing.T) {
	for name, byTable := range map[string]bool{"Owns": false, "a map function with a table": true} {
		t.Run(name, func(t *testing.T) {
			onTenancies(t, func(t *tenancy) { t.fanOut(byTable) })
		})
	}
}

func (t *tenancy) fanOut(byTable bool) {
	var parent corev1.Namespace
	Check(t, t.admin.Get(t.Context(), client.ObjectKey{Name: t.shared}, &parent))
	childIn := func(namespace string) *corev1.ServiceAccount {
		return &corev1.ServiceAccount{ObjectMeta: t.in(namespace, "child", "1")}
	}
	for _, namespace := range t.namespaces {
		t.create(controlledBy(&parent, childIn(namespace)))
	}
	t.wire = func(n *node) error {
		var hasReconciled atomic.Bool
		b := sharded.NewControllerManagedBy(n).For(&corev1.Namespace{})
		if byTable {
			b.Watches(&corev1.ServiceAccount{},
				handler.EnqueueRequestsFromMapFunc(func(context.Context, client.Object) []reconcile.Request {
					if !hasReconciled.Load() {
						return nil
					}
					return requestFor("", t.shared)
				}))
		} else {
			b.Owns(&corev1.ServiceAccount{})
		}
		return b.Complete(reconcilerOf(func(ctx context.Context, r reconcile.Request) error {
			if r.Name != t.shared {
				return nil
			}
			hasReconciled.Store(true)
			for _, namespace := range t.namespaces {
				child := childIn(namespace)
				if err := n.GetClient().Get(ctx, client.ObjectKeyFromObject(child), child); err != nil {
					return err
				}
				t.mu.Lock()
				t.saw[namespace] = valueOf(child)
				t.mu.Unlock()
			}
			return nil
		}))
	}
	t.settle(3)
	t.awaitUsers(tenants, "1")
	owner, _ := t.ownerOf(t.shared)
	for _, value := range []string{"2", "3"} {
		time.Sleep(2 * time.Minute)
		for changes, namespace := range t.namespaces {
			if !t.plain && !byTable && changes <= 4 {
				Check(t, expect("borrowed namespaces", t.borrowedBy(owner, "serviceaccounts"), 4))
			}
			t.annotate(childIn(namespace), value)
			Eventually(t, func() error {
				t.mu.Lock()
				defer t.mu.Unlock()
				return expect("the child in "+namespace, t.saw[namespace], value)
			})
		}
	}
}

// borrowedBy counts the tenants of other replicas that a replica's latest watch of a resource asks for.
func (t *tenancy) borrowedBy(n *node, resource string) (count int) {
	var latest string
	for _, c := range n.net.calls() {
		if path.Base(c.path) == resource && c.query.Has("watch") {
			latest = c.query.Get("shardSelector")
		}
	}
	selector := Must(shard.Parse(latest))(t)
	locator := Must(shard.NewLocator(shard.Namespace, shard.FNV1a))(t)
	for _, namespace := range t.namespaces {
		point, _ := locator.PointOfName(namespace, "")
		if owner, _ := t.ownerOf(namespace); owner != n && selector.Ranges.Contains(point) {
			count++
		}
	}
	return count
}

func TestWatchThatIsAddedAtRunTime(t *testing.T) {
	for name, adders := range map[string]int{"in every replica": 3, "in one": 1} {
		t.Run(name, func(t *testing.T) {
			onTenancies(t, func(t *tenancy) {
				var seen tally
				controllers := map[*node]controller.Controller{}
				t.wire = func(n *node) (err error) {
					controllers[n], err = builderOf(n).Build(reconcilerOf(func(_ context.Context, r reconcile.Request) error {
						seen.add(r.String())
						return nil
					}))
					return err
				}
				t.settle(3)
				for _, n := range t.nodes[:min(adders, len(t.nodes))] {
					Check(t, controllers[n].Watch(source.Kind[client.Object](n.GetCache(), &corev1.Secret{}, mapping("", adding{}))))
				}
				time.Sleep(4 * settleTime)
				before := t.nodes[0].reads("secrets")
				for _, namespace := range t.namespaces {
					t.annotate(&corev1.Secret{ObjectMeta: t.in(namespace, "own", "")}, "changed")
				}
				seen.await(t, tenants, "/own")
				if adders > 1 { // One probe for a first list, and no list of another's share.
					Check(t, expect("at most two lists", before <= 2, true))
					return
				}
				seen.reset()
				if !t.plain {
					t.start()
				}
				for _, namespace := range t.namespaces {
					Check(t, t.admin.Delete(t.Context(), &corev1.Secret{ObjectMeta: t.in(namespace, "own", "")}))
					time.Sleep(time.Second)
				}
				seen.await(t, tenants, "/own")
			})
		})
	}
}

func TestWatchesOfTwoControllersAreNotTakenForOne(t *testing.T) {
	// Each case says, for each of two replicas, which controllers add a watch and in what order.
	many := slices.Repeat([]int{0}, 32) // As many as a Lease lists for one controller.
	for name, adders := range map[string][2][]int{
		"one each":            {{0}, {1}},
		"one among very many": {slices.Concat(many, []int{1, 0}), slices.Concat(many, []int{2, 0})},
	} {
		t.Run(name, func(t *testing.T) {
			onShardedTenancy(t, func(t *tenancy) { t.watchWithControllers(adders) })
		})
	}
}

func (t *tenancy) watchWithControllers(adders [2][]int) {
	var seen tally
	names := []string{"first", "second", "third"}[:slices.Max(adders[1])+1]
	controllers := map[*node][]controller.Controller{}
	t.wire = func(n *node) error {
		for _, name := range names {
			controllers[n] = append(controllers[n], Must(builderOf(n).Named(name).Build(
				reconcilerOf(func(_ context.Context, r reconcile.Request) error {
					seen.add(name, r.String())
					return nil
				})))(t))
		}
		return nil
	}
	t.settle(2)
	for i, n := range t.nodes {
		for _, adder := range adders[i] {
			secrets := source.Kind[client.Object](n.GetCache(), &corev1.Secret{}, mapping("", adding{}))
			Check(t, controllers[n][adder].Watch(secrets))
			time.Sleep(time.Second) // A source adds its handler in the background.
		}
	}
	time.Sleep(4 * settleTime)
	seen.reset()
	for _, namespace := range t.namespaces {
		t.annotate(&corev1.Secret{ObjectMeta: t.in(namespace, "own", "")}, "changed")
	}
	seen.await(t, len(names)*tenants, "/own")
}

// The user lists across namespaces, and its replica has borrowed none of them by itself.
func TestUserThatListsJustAfterAChangeSeesIt(t *testing.T) {
	onWatchesOfTheCABy(t, map[string]func(*node) client.Reader{"listing": listing}, func(t *tenancy) {
		_, other := t.ownerOf(t.shared)
		other.net.setLag(8*time.Second, "secrets")
		t.annotate(t.ca(), "2")
		time.Sleep(settleTime)
		t.create(&corev1.ConfigMap{ObjectMeta: t.in(t.tenantOf(other), "new", "ca")})
		t.awaitUsers(tenants+1, "2")
	})
}

// byListing gets a Secret by a List across namespaces.
type byListing struct{ client.Reader }

func listing(n *node) client.Reader { return byListing{n.GetClient()} }

func (r byListing) Get(ctx context.Context, key client.ObjectKey, obj client.Object, _ ...client.GetOption) error {
	var all corev1.SecretList
	err := r.List(ctx, &all)
	for _, secret := range all.Items {
		if client.ObjectKeyFromObject(&secret) == key {
			secret.DeepCopyInto(obj.(*corev1.Secret))
		}
	}
	return err
}
