package library

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// Reconcile starts a loop for each object, as an autoscaler does.
func TestContextLastsWhileTheObjectIsOwned(t *testing.T) {
	onBothModels(t, func(s *scene) {
		s.createParents("p")
		var loops, released tally
		contexts := make([]atomic.Pointer[context.Context], parents)
		s.wire = func(n *node) error {
			var running tally
			return n.control(func(ctx context.Context, request reconcile.Request) error {
				if running.change(0, request.Name) > 0 {
					return nil
				}
				var i int
				Must(fmt.Sscanf(request.Name, "p%d", &i))(s)
				if previous := contexts[i].Swap(&ctx); previous != nil && (*previous).Err() == nil {
					s.Errorf("%s was started while its last loop could go on", request.Name)
				}
				running.add(request.Name)
				loops.add(request.Name)
				context.AfterFunc(ctx, func() { loops.change(-1, request.Name) })
				return nil
			}, func(b *sharded.Builder) {
				b.OnRelease(func(obj client.Object) {
					running.change(-running.change(0, obj.GetName()), obj.GetName())
					released.add(obj.GetName())
				})
			})
		}
		s.throughScaling(func(int) {
			time.Sleep(200 * time.Millisecond)
			Eventually(s, func() error {
				distinct, total := loops.with()
				return errors.Join(expect("objects with a loop", distinct, parents), expect("loops", total, parents))
			})
		})
		if moved, _ := released.with(); s.plain != (moved == 0) {
			s.Errorf("%d objects were released", moved)
		}
		for _, n := range s.nodes {
			n.stop()
		}
		loops.await(s, 0)
	})
}

// The old owner makes a child of a type that is cached whole, while the new owner's watch of that type is behind.
func TestWholeCachesAreCaughtUpAtAHandoff(t *testing.T) {
	for name, change := range map[string]func(*sharded.Options){
		"not sharded": func(o *sharded.Options) { o.Owns = nil },
		"widened":     func(o *sharded.Options) { o.Owns, o.For = nil, append(o.For, &corev1.Secret{}) },
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(s *scene) {
				change(&s.options)
				s.managerOptions.Client.Cache = &client.CacheOptions{EnableReadYourWritesConsistency: new(true)}
				var seen tally
				s.wire = func(n *node) error {
					return n.control(func(ctx context.Context, request reconcile.Request) error {
						var parent corev1.ConfigMap
						var children corev1.SecretList
						c, label := n.GetClient(), client.MatchingLabels{"of": request.Name}
						if err := errors.Join(c.Get(ctx, request.NamespacedName, &parent), c.List(ctx, &children, label)); err != nil {
							return err
						}
						if len(children.Items) > 0 {
							seen.add(request.Name, fmt.Sprint("by=", n.id))
							return nil
						}
						seen.add(request.Name, "created")
						return c.Create(ctx, controlledBy(&parent,
							&corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, GenerateName: "c-", Labels: label}}))
					}, ownsSecrets)
				}
				s.scale(2)
				heir := s.nodes[len(s.nodes)-1]
				heir.net.setLag(3*time.Second, "secrets")
				// These are the first replica's, whose ranges start at zero.
				locator, made := Must(shard.NewLocator(shard.NamespacedName, ""))(s), 0
				for i := 0; made < 10; i++ {
					parent := &corev1.ConfigMap{ObjectMeta: s.meta(fmt.Sprint("p", i))}
					if Must(locator.Point(parent))(s) < 1<<62 {
						s.create(parent)
						made++
					}
				}
				seen.await(s, made, "created")
				s.scale(1)
				seen.await(s, made, fmt.Sprint("by=", heir.id))
				_, total := seen.with("created")
				Check(s, expect("children made", total, made))
			})
		})
	}
}

func TestGainedObjectsWaitBehindRealChanges(t *testing.T) {
	onBothModels(t, func(s *scene) {
		const existing = 1000
		Check(s, workload.Parallel(s.Context(), 4, existing, func(ctx context.Context, i int) error {
			return s.admin.Create(ctx, &corev1.ConfigMap{ObjectMeta: s.meta(fmt.Sprint("p", i))})
		}))
		s.managerOptions.Controller.MaxConcurrentReconciles = 1
		var count, place atomic.Int32
		var seen tally
		proceed := make(chan struct{})
		s.wire = func(n *node) error {
			noteCreation := predicate.NewPredicateFuncs(func(obj client.Object) bool {
				seen.add(obj.GetName(), "queued")
				return true
			})
			return n.control(func(_ context.Context, request reconcile.Request) error {
				if number := count.Add(1); request.Name == "new" {
					place.Store(number)
				}
				<-proceed
				return nil
			}, func(b *sharded.Builder) { b.WithEventFilter(noteCreation) })
		}
		s.scale(1)
		Eventually(s, func() error { return expect("reconciles", count.Load(), 1) })
		s.create(&corev1.ConfigMap{ObjectMeta: s.meta("new")})
		seen.await(s, 1, "new queued")
		awaitWaiting := func(want float64) {
			if !s.plain {
				Eventually(s, func() error {
					return expect("waiting", gather(s.T, s.nodes[0].registry).Sum("kubeshard_waiting_requests"), want)
				})
			}
		}
		awaitWaiting(existing)
		time.Sleep(100 * time.Millisecond)
		close(proceed)
		Eventually(s, func() error { return expect("reconciles", count.Load(), existing+1) })
		Check(s, expect("the new object's place", place.Load(), 2))
		awaitWaiting(0)
	})
}

func TestDeletionSurvivesAHandoff(t *testing.T) {
	for name, fail := range map[string]func() (reconcile.Result, error){
		"an error":  func() (reconcile.Result, error) { return reconcile.Result{}, errors.New("not yet") },
		"a panic":   func() (reconcile.Result, error) { panic("not yet") },
		"a requeue": func() (reconcile.Result, error) { return reconcile.Result{RequeueAfter: 100 * time.Millisecond}, nil },
	} {
		t.Run(name, func(t *testing.T) {
			onBothWithKeys(t, func(s *scene) {
				var seen tally
				var possible atomic.Bool
				s.wire = func(n *node) error {
					return sharded.NewControllerManagedBy(n).For(&corev1.ConfigMap{}).
						WithOptions(controller.Options{
							RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](100*time.Millisecond,
								200*time.Millisecond),
						}).
						Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
							switch err := n.GetClient().Get(ctx, request.NamespacedName, &corev1.ConfigMap{}); {
							case !apierrors.IsNotFound(err):
								seen.add(request.Name, "exists")
								return reconcile.Result{}, err
							case possible.Load():
								seen.add(request.Name, "cleaned")
								return reconcile.Result{}, nil
							}
							seen.add(request.Name, "failed")
							return fail()
						}))
				}
				s.createParents("p")
				s.scale(1)
				seen.await(s, parents, "exists")
				Check(s, s.admin.DeleteAllOf(s.Context(), &corev1.ConfigMap{}, client.InNamespace(s.namespace)))
				seen.await(s, parents, "failed")
				s.scale(3)
				s.scale(2) // The only replica that saw the deletions has gone.
				possible.Store(true)
				seen.await(s, parents, "cleaned")
			}, shard.NamespacedName, shard.UID)
		})
	}
}

func TestDeletionJustBeforeAHandoffIsReconciled(t *testing.T) {
	onBoth(t, func(s *scene) { s.deleteBeforeAHandoff(func(n *network) { n.setLag(2*time.Second, "configmaps") }) })
}

func TestPredicatesThatFilterObjectsApplyToGainedOnes(t *testing.T) {
	onBoth(t, func(s *scene) {
		var seen tally
		s.createParents("mine")
		s.createParents("theirs")
		s.wire = func(n *node) error {
			record := func(who string) reconcile.Reconciler {
				return reconcilerOf(func(_ context.Context, request reconcile.Request) error {
					seen.add(who, request.Name)
					return nil
				})
			}
			mine := predicate.NewPredicateFuncs(func(obj client.Object) bool { return strings.HasPrefix(obj.GetName(), "mine") })
			changesOnly := predicate.Funcs{CreateFunc: func(event.CreateEvent) bool { return false }}
			return errors.Join(
				sharded.NewControllerManagedBy(n).For(&corev1.ConfigMap{}, builder.WithPredicates(mine)).Complete(record("for")),
				sharded.NewControllerManagedBy(n).For(&corev1.ConfigMap{}, builder.OnlyMetadata).WithEventFilter(mine).
					Named("filter").Complete(record("filter")),
				sharded.NewControllerManagedBy(n).For(&corev1.ConfigMap{}).WithEventFilter(changesOnly).Named("changes").
					Complete(record("changes")))
		}
		s.throughScaling(func(int) { seen.await(s, 2*parents, "f", " mine") })
		seen.await(s, 0, "f", " theirs")
		seen.await(s, 0, "changes")
	})
}

// Nothing would keep the new object's range from moving while this reconcile goes on.
func TestReconcileDoesNotSeeItsObjectsSuccessorUnderTheUIDKey(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	s.options.Key = shard.UID
	first, second := &corev1.ConfigMap{ObjectMeta: s.meta("x")}, &corev1.ConfigMap{ObjectMeta: s.meta("x")}
	s.create(first)
	var calls, seen tally
	replaced, goOn := context.WithCancel(t.Context())
	defer goOn()
	s.wire = func(n *node) error {
		return n.control(func(ctx context.Context, r reconcile.Request) error {
			isFirst := calls.change(1) == 1
			<-replaced.Done()
			var got corev1.ConfigMap
			err := n.GetClient().Get(ctx, r.NamespacedName, &got)
			seen.add(fmt.Sprintf("first=%v uid=%s;", isFirst, got.UID))
			return client.IgnoreNotFound(err)
		})
	}
	s.scale(1)
	calls.await(t, 1)
	Check(t, s.admin.Delete(t.Context(), first))
	s.create(second)
	s.awaitCached(s.nodes[0], second)
	goOn()
	seen.await(t, 1, "first=false uid="+string(second.UID))
	seen.await(t, 1, "first=true uid=;")
}

func TestHandlerHearsOfEvictionsThatAWideningOvertakes(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		s.options.Keys = map[client.Object]shard.Key{&corev1.ServiceAccount{}: shard.NamespacedName}
		var stuck, shown tally
		widened, goOn := context.WithCancel(s.Context())
		defer goOn()
		isStuck, letGo := context.WithCancel(s.Context())
		defer letGo()
		s.wire = func(n *node) error {
			// The first replica keeps what it has lost until this predicate has returned.
			late := predicate.NewPredicateFuncs(func(client.Object) bool {
				if n.id == 1 {
					<-isStuck.Done()
				}
				return true
			})
			return n.control(func(context.Context, reconcile.Request) error { return nil },
				func(b *sharded.Builder) { b.WithEventFilter(late) })
		}
		s.managerOptions.Cache.DefaultTransform = func(obj any) (any, error) {
			if valueOf(obj.(client.Object)) == "slow" && stuck.change(1) == 1 {
				<-widened.Done()
			}
			return obj, nil
		}
		s.scale(1)
		old := s.nodes[0]
		accounts := Must(old.GetCache().GetInformer(sharded.ShardOnly(s.Context()), &corev1.ServiceAccount{}))(s)
		var events informer.HandlerFuncs
		events.EvictFunc = func(obj runtime.Object) { shown.change(-1, obj.(client.Object).GetName()) }
		events.AddFunc = func(obj any) { shown.add(obj.(client.Object).GetName()) }
		Must(accounts.AddEventHandler(events))(s)
		var all []client.Object
		for i := range parents {
			all = append(all, &corev1.ServiceAccount{ObjectMeta: s.meta(fmt.Sprint("s", i))})
			s.create(all[i])
		}
		shown.await(s, parents)
		s.createParents("p")
		s.scale(2)
		time.Sleep(2 * settleTime)
		stays := slices.IndexFunc(all, func(account client.Object) bool { return Must(sharded.Owns(old, account))(s) })
		s.annotate(all[stays], "slow")
		stuck.await(s, 1)
		letGo()
		time.Sleep(2 * settleTime) // The old owner's cache has been told to drop half, and has not got to that.
		brief, cancel := context.WithTimeout(s.Context(), 300*time.Millisecond)
		defer cancel()
		if old.GetClient().List(brief, &corev1.ServiceAccountList{}) == nil {
			s.Fatal("the informer is not stuck, so this test shows nothing")
		}
		goOn()
		var inShard corev1.ServiceAccountList
		Check(s, old.GetCache().List(sharded.ShardOnly(s.Context()), &inShard))
		shown.await(s, len(inShard.Items))
	})
}

// A reconcile that does not end keeps the object's range between its two owners.
func TestDeletionInMidHandoffIsReconciled(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		all := s.createParents("p")
		released, release := context.WithCancel(s.Context())
		defer release()
		s.managerOptions.Controller.MaxConcurrentReconciles = parents
		s.wire = func(n *node) error {
			return n.control(func(ctx context.Context, r reconcile.Request) error {
				err := n.GetClient().Get(ctx, r.NamespacedName, &corev1.ConfigMap{})
				seen.add(r.Name, fmt.Sprint("gone=", apierrors.IsNotFound(err)))
				<-released.Done()
				return client.IgnoreNotFound(err)
			})
		}
		s.scale(1)
		seen.await(s, len(all), "gone=false")
		if !s.plain {
			s.start()
		}
		time.Sleep(settleTime)
		s.deleteParents()
		time.Sleep(settleTime)
		release()
		seen.await(s, len(all), "gone=true")
	}, shard.NamespacedName, shard.UID)
}
