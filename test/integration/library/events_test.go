package library

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// toParent maps an object named PREFIXNAME to the ConfigMap NAME.
func toParent(prefix string) handler.EventHandler {
	return handler.EnqueueRequestsFromMapFunc(func(_ context.Context, obj client.Object) []reconcile.Request {
		return requestFor(obj.GetNamespace(), strings.TrimPrefix(obj.GetName(), prefix))
	})
}

func watchesConfigMapsByName(prefix string) func(*sharded.Builder) {
	return func(b *sharded.Builder) { b.Watches(&corev1.ConfigMap{}, toParent(prefix)) }
}

// Each wiring watches Secrets that lie in other shards than the ConfigMaps that they concern.
func TestEventsReachTheOwner(t *testing.T) {
	build := func(watch func(*node, *sharded.Builder)) func(*node, reconcile.Reconciler) error {
		return func(n *node, r reconcile.Reconciler) error {
			b := sharded.NewControllerManagedBy(n).For(&corev1.ConfigMap{})
			watch(n, b)
			return b.Complete(r)
		}
	}
	for name, wire := range map[string]func(*node, reconcile.Reconciler) error{
		"a map function": build(func(_ *node, b *sharded.Builder) { b.Watches(&corev1.Secret{}, toParent("of-")) }),
		"every owner":    build(func(_ *node, b *sharded.Builder) { b.Owns(&corev1.Secret{}, builder.MatchEveryOwner) }),
		"a raw source": build(func(n *node, b *sharded.Builder) {
			b.WatchesRawSource(source.Kind[client.Object](n.GetCache(), &corev1.Secret{}, toParent("of-")))
		}),
		"an informer": build(func(n *node, b *sharded.Builder) {
			b.WatchesRawSource(&source.Informer{
				Informer: Must(n.GetCache().GetInformer(t.Context(), &corev1.Secret{}))(t), Handler: toParent("of-"),
			})
		}),
		"the stock builder": func(n *node, r reconcile.Reconciler) error {
			return ctrl.NewControllerManagedBy(n).For(&corev1.ConfigMap{}).Watches(&corev1.Secret{}, toParent("of-")).Complete(r)
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(s *scene) {
				s.electLeader()
				var seen tally
				var secrets []*corev1.Secret
				// They are grandchildren: their controller is a ServiceAccount, and the ConfigMap only an owner.
				for _, parent := range s.createParents("p") {
					middle := controlledBy(parent, &corev1.ServiceAccount{ObjectMeta: s.meta("middle-" + parent.Name)})
					s.create(middle)
					secret := controlledBy(middle, &corev1.Secret{ObjectMeta: s.meta("of-" + parent.Name)})
					secret.OwnerReferences = append(secret.OwnerReferences,
						metav1.OwnerReference{APIVersion: "v1", Kind: "ConfigMap", Name: parent.Name, UID: parent.UID})
					s.create(secret)
					secrets = append(secrets, secret)
				}
				s.wire = func(n *node) error {
					return wire(n, reconcilerOf(func(ctx context.Context, request reconcile.Request) error {
						var secret corev1.Secret
						err := n.GetClient().Get(ctx, s.key("of-"+request.Name), &secret)
						seen.add(request.Name, "round="+valueOf(&secret))
						return err
					}))
				}
				s.throughScaling(func(round int) {
					for _, secret := range secrets {
						s.annotate(secret, fmt.Sprint(round))
					}
					seen.await(s, parents, fmt.Sprint("round=", round))
				})
			})
		})
	}
}

func TestChildWithAControllerOfItsOwn(t *testing.T) {
	onBoth(t, func(s *scene) {
		// Without this a plain manager too may make a second child before it sees the first.
		s.managerOptions.Client.Cache = &client.CacheOptions{EnableReadYourWritesConsistency: new(true)}
		s.options.For = append(s.options.For, &corev1.Secret{})
		var created, reconciled tally
		s.wire = func(n *node) error {
			c := n.GetClient()
			return errors.Join(n.GetFieldIndexer().IndexField(s.Context(), &corev1.Secret{}, "owner", byControllerName),
				n.control(func(ctx context.Context, request reconcile.Request) error {
					var parent corev1.ConfigMap
					var children corev1.SecretList
					err := errors.Join(c.Get(ctx, request.NamespacedName, &parent),
						c.List(ctx, &children, client.InNamespace(s.namespace), client.MatchingFields{"owner": request.Name}))
					if err != nil || len(children.Items) > 0 {
						return err
					}
					created.add(request.Name)
					return c.Create(ctx, controlledBy(&parent,
						&corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, GenerateName: "child-"}}))
				}, ownsSecrets),
				sharded.NewControllerManagedBy(n).For(&corev1.Secret{}).
					Complete(reconcilerOf(func(_ context.Context, request reconcile.Request) error {
						reconciled.add(request.Name)
						return nil
					})))
		}
		s.createParents("p")
		s.throughScaling(func(round int) {
			reconciled.await(s, (round+1)*parents)
			Check(s, s.admin.DeleteAllOf(s.Context(), &corev1.Secret{}, client.InNamespace(s.namespace)))
			reconciled.await(s, (round+2)*parents)
		})
		_, total := created.with()
		Check(s, expect("children made", total, 4*parents))
	})
}

// The controller makes the reconciled object if it is missing, so the request names nothing that a gain would enqueue.
func TestRequestForAnAbsentObjectIsServed(t *testing.T) {
	onBothWithKeys(t, func(s *scene) {
		var made tally
		accounts := func(round int) {
			for i := range parents {
				s.create(&corev1.ServiceAccount{ObjectMeta: s.meta(fmt.Sprint("r", round, "-", i))})
			}
		}
		s.wire = func(n *node) error {
			return n.control(func(ctx context.Context, request reconcile.Request) error {
				if err := n.GetClient().Get(ctx, request.NamespacedName, &corev1.ConfigMap{}); client.IgnoreNotFound(err) != nil ||
					err == nil {
					return err
				}
				made.add(request.Name)
				return client.IgnoreAlreadyExists(n.GetClient().Create(ctx, &corev1.ConfigMap{ObjectMeta: s.meta(request.Name)}))
			}, func(b *sharded.Builder) { b.Watches(&corev1.ServiceAccount{}, &handler.EnqueueRequestForObject{}) })
		}
		accounts(-1)
		s.throughScaling(func(round int) {
			accounts(round)
			made.await(s, (round+2)*parents)
		})
	}, shard.NamespacedName, shard.UID)
}

func TestRequestsFromOneReplicasChannelAreForwarded(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		var external tally // stands for a system outside the cluster
		channels := map[int]chan event.GenericEvent{}
		s.wire = func(n *node) error {
			events := make(chan event.GenericEvent, parents)
			channels[n.id] = events
			return n.control(func(_ context.Context, request reconcile.Request) error {
				seen.add(request.Name, fmt.Sprint("state=", external.change(0, request.Name)))
				return nil
			}, func(b *sharded.Builder) {
				b.WatchesRawSource(source.Channel(events, &handler.EnqueueRequestForObject{}))
			})
		}
		all := s.createParents("p")
		s.throughScaling(func(round int) {
			seen.await(s, parents, fmt.Sprint("state=", round))
			time.Sleep(settleTime) // The reconciles of the handoff must not do the channel's work.
			for _, parent := range all {
				external.add(parent.Name)
				channels[s.nodes[0].id] <- event.GenericEvent{Object: parent}
			}
			seen.await(s, parents, fmt.Sprint("state=", round+1))
		})
		Eventually(s, func() error {
			leases := Must(admin(s.T).CoordinationV1().Leases(s.namespace).List(s.Context(),
				metav1.ListOptions{LabelSelector: "kubeshard.io/requests"}))(s)
			return expect("Leases with requests", len(leases.Items), 0)
		})
	}, shard.NamespacedName, shard.UID)
}

// A type that is in For too does not lie with its controller, though the declaration is true.
func TestDeclaredWatchOfAChildThatIsReconciledToo(t *testing.T) {
	toController := func(n *node) handler.EventHandler {
		return sharded.WithinShard(handler.EnqueueRequestForOwner(n.GetScheme(), n.GetRESTMapper(), &corev1.ConfigMap{},
			handler.OnlyControllerOwner()))
	}
	for name, watch := range map[string]func(*node, *sharded.Builder){
		"Watches": func(n *node, b *sharded.Builder) { b.Watches(&corev1.Secret{}, toController(n)) },
		"a raw source": func(n *node, b *sharded.Builder) {
			b.WatchesRawSource(source.Kind[client.Object](n.GetCache(), &corev1.Secret{}, toController(n)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(s *scene) {
				s.options.For = append(s.options.For, &corev1.Secret{})
				var seen tally
				s.wire = func(n *node) error { return n.control(seen.addName, func(b *sharded.Builder) { watch(n, b) }) }
				s.scale(2)
				for i := range parents {
					absent := &corev1.ConfigMap{ObjectMeta: s.meta(fmt.Sprint("p", i))}
					absent.UID = "absent"
					s.create(controlledBy(absent, &corev1.Secret{ObjectMeta: s.meta(fmt.Sprint("child", i))}))
				}
				seen.await(s, parents)
			})
		})
	}
}
