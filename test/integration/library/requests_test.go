package library

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/internal/queue/mailbox"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// settleTime is enough for the reconciles of a handoff, and for forwarded requests.
const settleTime = 5 * time.Second

// channels gives each replica a channel source of its own.
type channels map[*node]chan event.GenericEvent

func (c channels) source(n *node, h handler.EventHandler) func(*sharded.Builder) {
	c[n] = make(chan event.GenericEvent, 1000)
	return func(b *sharded.Builder) { b.WatchesRawSource(source.Channel(c[n], h)) }
}

func (c channels) send(n *node, objects ...*corev1.ConfigMap) {
	for _, obj := range objects {
		c[n] <- event.GenericEvent{Object: obj}
	}
}

func (s *scene) createMany(count int) (created []*corev1.ConfigMap) {
	for i := range count {
		created = append(created, &corev1.ConfigMap{ObjectMeta: s.meta(fmt.Sprint("p", i))})
		s.create(created[i])
	}
	return created
}

func (s *scene) mailLeases() int {
	var list coordinationv1.LeaseList
	Check(s, s.admin.List(s.Context(), &list, client.InNamespace(s.namespace), client.HasLabels{mailbox.Label}))
	return len(list.Items)
}

func TestDelayedRequestIsServedWhenItIsDue(t *testing.T) {
	const delay = 20 * time.Second
	for name, replicas := range map[string]int{"no handoff": 3, "a join": 4, "a stop": 2} {
		for _, from := range []string{"handler", "channel"} {
			t.Run(name+"/"+from, func(t *testing.T) {
				onBothModels(t, func(s *scene) {
					var seen tally
					var asked atomic.Pointer[time.Time]
					all, events := s.createParents("p"), channels{}
					s.wire = func(n *node) error {
						return n.control(func(_ context.Context, r reconcile.Request) error {
							if at := asked.Load(); at != nil {
								late := time.Since(*at) - delay
								seen.add(r.Name, fmt.Sprint("due=", late >= 0 && late < 2*time.Second))
							}
							return nil
						}, events.source(n, mapping("", adding{Delay: delay})), func(b *sharded.Builder) {
							b.Watches(&corev1.ServiceAccount{}, mapping("", adding{Delay: delay}))
						})
					}
					s.scale(3)
					time.Sleep(settleTime)
					asked.Store(new(time.Now()))
					for _, parent := range all {
						if from == "channel" {
							events.send(s.nodes[0], parent)
						} else {
							s.create(&corev1.ServiceAccount{ObjectMeta: s.meta(parent.Name)})
						}
					}
					time.Sleep(settleTime)
					seen.await(s, 0)
					s.scale(replicas)
					seen.await(s, parents, "due=true")
				}, shard.NamespacedName, shard.UID)
			})
		}
	}
}

func TestChangesKeepTheirPriorityThroughAHandoff(t *testing.T) {
	onBothModels(t, func(s *scene) {
		const unchanged, changed, cost = 1000, 100, 100 * time.Millisecond
		s.managerOptions.Controller.MaxConcurrentReconciles = 1
		all := s.createMany(unchanged + changed)
		var seen tally
		var busy atomic.Bool
		s.wire = func(n *node) error {
			return n.control(func(ctx context.Context, r reconcile.Request) error {
				var parent corev1.ConfigMap
				err := n.GetClient().Get(ctx, r.NamespacedName, &parent)
				if busy.Load() {
					time.Sleep(cost)
				}
				seen.add(r.Name, "value="+valueOf(&parent)+";")
				return err
			})
		}
		s.scale(1)
		seen.await(s, len(all))
		busy.Store(true)
		began := time.Now()
		for _, parent := range all[:changed] {
			s.annotate(parent, "new")
		}
		s.scale(2)
		seen.await(s, changed, "value=new;")
		if took := time.Since(began); took > changed*cost+settleTime {
			s.Errorf("the changes took %v", took)
		}
	})
}

func TestRequestsSurviveARenamedController(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		var seen tally
		s.wire = func(n *node) error {
			return n.control(func(ctx context.Context, r reconcile.Request) error {
				err := n.GetClient().Get(ctx, r.NamespacedName, &corev1.ConfigMap{})
				seen.add(r.Name, fmt.Sprint("gone=", apierrors.IsNotFound(err), " by=", n.id))
				if n.id == 1 {
					return err // Its clean-ups keep failing.
				}
				return nil
			}, func(b *sharded.Builder) { b.Named(fmt.Sprint("name", n.id)) })
		}
		s.createParents("p")
		s.scale(1)
		s.deleteParents()
		seen.await(s, parents, "gone=true by=1")
		s.scale(2)
		s.scale(1)
		seen.await(s, parents, "gone=true by=2")
		Eventually(s, func() error { return expect("Leases with requests", s.mailLeases(), 0) })
	})
}

func TestRequestThatNobodyCanTakeExpires(t *testing.T) {
	if *forReal {
		t.Skip("it takes ten minutes")
	}
	onShardedModel(t, func(s *scene) {
		var seen tally
		s.wire = func(n *node) error { return n.control(seen.addName) }
		s.scale(2)
		s.postRequests("widgets/widget")
		time.Sleep(mailbox.Lifetime - time.Second)
		Check(s, expect("Leases before the time is up", s.mailLeases(), 1))
		Eventually(s, func() error { return expect("Leases", s.mailLeases(), 0) })
		seen.await(s, 0)
		for _, n := range s.nodes {
			n.logs.await(s, 1, "Dropping forwarded requests", "widgets/widget")
		}
	})
}

// Each source is in one replica only, and its type is one that every replica could have watched.
func TestRequestsThatOnlyOneReplicaMakesAreForwarded(t *testing.T) {
	accounts := func(ctx context.Context, n *node, q requestQueue) error {
		informer, err := n.GetCache().GetInformer(ctx, &corev1.ServiceAccount{})
		if err == nil {
			_, err = informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{AddFunc: func(obj any) {
				q.Add(reconcile.Request{NamespacedName: client.ObjectKeyFromObject(obj.(client.Object))})
			}})
		}
		return err
	}
	for name, wire := range map[string]func(*node, reconcile.Reconciler, <-chan struct{}) error{
		"a watch added at run time": func(n *node, r reconcile.Reconciler, running <-chan struct{}) error {
			c, err := builderOf(n).Build(r)
			return errors.Join(err, n.Add(manager.RunnableFunc(func(context.Context) error {
				<-running
				return c.Watch(source.Kind[client.Object](n.GetCache(), &corev1.ServiceAccount{},
					&handler.EnqueueRequestForObject{}))
			})))
		},
		"a handler on the leader": func(n *node, r reconcile.Reconciler, _ <-chan struct{}) error {
			queues := make(chan requestQueue, 1)
			return errors.Join(
				n.Add(manager.RunnableFunc(func(ctx context.Context) error { return accounts(ctx, n, <-queues) })),
				builderOf(n).WatchesRawSource(source.Func(func(_ context.Context, q requestQueue) error {
					queues <- q
					return nil
				})).Complete(r))
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBothModels(t, func(s *scene) {
				var seen tally
				running := make(chan struct{})
				s.electLeader()
				s.createParents("p")
				s.wire = func(n *node) error {
					return wire(n, reconcilerOf(func(ctx context.Context, r reconcile.Request) error {
						err := n.GetClient().Get(ctx, r.NamespacedName, &corev1.ServiceAccount{})
						seen.add(r.Name, fmt.Sprint("found=", err == nil))
						return client.IgnoreNotFound(err)
					}), running)
				}
				s.scale(3)
				time.Sleep(settleTime)
				close(running)
				time.Sleep(settleTime)
				s.nodes[len(s.nodes)-1].net.setLag(time.Second, "serviceaccounts") // The request overtakes its cause.
				for i := range parents {
					s.create(&corev1.ServiceAccount{ObjectMeta: s.meta(fmt.Sprint("p", i))})
				}
				seen.await(s, parents, "found=true")
			}, shard.NamespacedName, shard.UID)
		})
	}
}

func TestGuardedQueueForwardsARequestForAnotherShardsObject(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		all := s.createParents("p")
		var replicas []sampleController
		for len(replicas) == 0 || !s.plain && len(replicas) < 3 {
			replicas = append(replicas, startSampleController(s, s.options.Key,
				func(_ context.Context, name toolscache.ObjectName, _ toolscache.Store) error {
					seen.add(name.Name)
					return nil
				}))
		}
		time.Sleep(5 * settleTime)
		before := map[string]int{}
		for _, parent := range all {
			before[parent.Name] = seen.change(0, parent.Name)
			replicas[0].queue.Add(toolscache.MetaObjectToName(parent))
		}
		time.Sleep(settleTime)
		for name, count := range before {
			Check(s, expect("further reconciles of "+name, seen.change(0, name)-count, 1))
		}
	}, shard.NamespacedName, shard.UID)
}

func TestRequestsThatCannotBeForwardedAreShown(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		var seen tally
		all, events := s.createParents("p"), channels{}
		s.wire = func(n *node) error { return n.control(seen.addName, events.source(n, mapping("", adding{}))) }
		s.scale(2)
		time.Sleep(settleTime)
		sender := s.nodes[0]
		sender.net.setIntercept(func(r *http.Request) (*http.Response, error) {
			if r.Method == http.MethodPost {
				return refuse("/leases")(r) // So does a quota that is used up.
			}
			return nil, nil
		})
		_, before := seen.with()
		events.send(sender, all...)
		time.Sleep(settleTime)
		_, served := seen.with()
		waiting := int(sender.metric(s.T, "kubeshard_unforwarded_requests"))
		if waiting == 0 || served-before+waiting != parents {
			s.Errorf("%d requests were served, and %d are shown as waiting", served-before, waiting)
		}
		var list corev1.EventList
		Check(s, s.admin.List(s.Context(), &list, client.InNamespace(s.namespace)))
		if !strings.Contains(list.String(), "CannotForward") {
			s.Errorf("no Event tells of it: %v", list.Items)
		}
		sender.net.setIntercept(nil)
		Eventually(s, func() error {
			_, served := seen.with()
			return errors.Join(expect("requests served", served-before, parents),
				expect("waiting", sender.metric(s.T, "kubeshard_unforwarded_requests"), 0))
		})
	})
}

func TestAdoptionIsAnUpdate(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		changes := predicate.Funcs{
			CreateFunc: func(event.CreateEvent) bool { return false }, DeleteFunc: func(event.DeleteEvent) bool { return false },
			UpdateFunc: func(e event.UpdateEvent) bool { return valueOf(e.ObjectOld) != valueOf(e.ObjectNew) },
		}
		s.wire = func(n *node) error {
			return n.control(seen.addName, func(b *sharded.Builder) {
				b.Owns(&corev1.Secret{}, builder.WithPredicates(changes))
			})
		}
		all := s.createParents("p")
		var children []*corev1.Secret
		for _, parent := range all {
			children = append(children, &corev1.Secret{ObjectMeta: s.meta("child-" + parent.Name)})
			s.create(children[len(children)-1])
		}
		s.scale(3)
		for _, step := range []string{"adopted", "orphaned"} {
			time.Sleep(settleTime)
			seen.reset()
			for i, child := range children {
				child.OwnerReferences, child.Annotations = nil, map[string]string{"value": step}
				if step == "adopted" {
					controlledBy(all[i], child)
				}
				Check(s, s.admin.Update(s.Context(), child))
			}
			seen.await(s, parents)
		}
	}, shard.NamespacedName, shard.UID)
}

func TestGainedObjectsAreInAnInitialList(t *testing.T) {
	for _, whole := range []bool{false, true} {
		t.Run(fmt.Sprint("whole=", whole), func(t *testing.T) {
			onBothModels(t, func(s *scene) {
				if whole {
					s.options.Whole = s.options.For
				}
				var seen tally
				s.wire = func(n *node) error {
					return n.control(seen.addName, func(b *sharded.Builder) {
						b.WithEventFilter(predicate.Funcs{CreateFunc: func(e event.CreateEvent) bool {
							seen.add("event for", e.Object.GetName(), fmt.Sprint("initial=", e.IsInInitialList))
							return true
						}})
					})
				}
				s.createParents("old")
				s.throughScaling(func(int) { seen.await(s, parents, "for old", "initial=true") })
				time.Sleep(settleTime)
				s.createParents("new")
				seen.await(s, parents, "for new", "initial=false")
				seen.await(s, 0, "for old", "initial=false")
				seen.await(s, 0, "for new", "initial=true")
			})
		})
	}
}

func TestStreamOfForwardedRequestsCostsLessThanAWriteEach(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		var seen tally
		all, events := s.createMany(1000), channels{}
		s.wire = func(n *node) error { return n.control(seen.addName, events.source(n, mapping("", adding{}))) }
		s.scale(8)
		time.Sleep(settleTime)
		seen.reset()
		var writes atomic.Int32
		var senders sync.WaitGroup
		for i, n := range s.nodes {
			n.net.setIntercept(func(r *http.Request) (*http.Response, error) {
				if r.Method == http.MethodPost || r.Method != http.MethodGet && strings.Contains(r.URL.Path, "requests-") {
					writes.Add(1)
				}
				return nil, nil
			})
			senders.Go(func() {
				for _, parent := range all[i*125 : (i+1)*125] {
					events.send(n, parent)
					time.Sleep(80 * time.Millisecond)
				}
			})
		}
		senders.Wait()
		seen.await(s, len(all))
		Eventually(s, func() error { return expect("Leases with requests", s.mailLeases(), 0) })
		if s.Logf("%d writes", writes.Load()); int(writes.Load()) >= len(all) {
			s.Errorf("%d requests took %d writes", len(all), writes.Load())
		}
	})
}

func TestServedRequestsAreForgotten(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		s.wire = func(n *node) error {
			return n.control(seen.addName, func(b *sharded.Builder) {
				b.Watches(&corev1.ServiceAccount{}, mapping("", adding{}))
			})
		}
		s.scale(3)
		time.Sleep(settleTime)
		for i := range 200 {
			account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: fmt.Sprint("a", i)}}
			s.create(account)
			Check(s, s.admin.Delete(s.Context(), account))
		}
		seen.await(s, 200)
		time.Sleep(repeatTime)
		seen.reset()
		s.scale(1)
		time.Sleep(settleTime)
		seen.await(s, 0)
	})
}

func TestRequestThatTheProgramAddsToItsOwnQueueIsForwarded(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		queues := make(chan requestQueue, 3)
		options := controller.Options{NewQueue: func(string, workqueue.TypedRateLimiter[reconcile.Request]) requestQueue {
			q := priorityqueue.New[reconcile.Request]("")
			queues <- q
			return q
		}}
		s.wire = func(n *node) error {
			return n.control(seen.addName, func(b *sharded.Builder) { b.WithOptions(options) })
		}
		all := s.createParents("p")
		s.scale(3)
		time.Sleep(settleTime)
		seen.reset()
		own := <-queues
		for _, parent := range all {
			own.Add(requestFor(parent.Namespace, parent.Name)[0])
		}
		seen.await(s, parents)
	}, shard.NamespacedName, shard.UID)
}

func TestRequestOfAnAddedControllerIsNotTakenForARenamedOne(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		var first, second tally
		events := channels{}
		s.wire = func(n *node) error {
			if n.id == 1 {
				return n.control(first.addName)
			}
			return errors.Join(n.control(first.addName),
				n.control(second.addName, events.source(n, mapping("", adding{})), func(b *sharded.Builder) { b.Named("added") }))
		}
		s.scale(1)
		events.send(s.start(), &corev1.ConfigMap{ObjectMeta: s.meta("absent")})
		time.Sleep(time.Minute) // The old replica keeps its share for so long, in case more new ones come.
		second.await(s, 1)
		first.await(s, 0)
	})
}

// client-go's queue holds an item that is due beside a later delay of the same item.
func TestSecondDelayOfAGuardedQueueSurvivesAHandoff(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		var due atomic.Pointer[time.Time]
		all := s.createParents("p")
		start := func() sampleController {
			return startSampleController(s, s.options.Key,
				func(_ context.Context, name toolscache.ObjectName, _ toolscache.Store) error {
					if at := due.Load(); at != nil && time.Now().After(*at) {
						seen.add(name.Name)
					}
					time.Sleep(time.Second / 10)
					return nil
				})
		}
		first := start()
		time.Sleep(4 * settleTime)
		for _, delay := range []time.Duration{time.Millisecond, 6 * settleTime} {
			due.Store(new(time.Now().Add(6*settleTime - time.Second)))
			for _, parent := range all {
				first.queue.AddAfter(toolscache.MetaObjectToName(parent), delay)
			}
			time.Sleep(10 * time.Millisecond)
		}
		if time.Sleep(settleTime); !s.plain {
			start()
		}
		seen.await(s, parents)
	})
}
