package library

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// wrappedManager is how frameworks add to a manager.
type wrappedManager struct{ manager.Manager }

type tenantRequest struct {
	types.NamespacedName
	tenant string
}

func newGuarded(mgr manager.Manager, r reconcile.Reconciler) error {
	var options controller.Options
	var err error
	options.Reconciler, err = sharded.Guard(mgr, r, &options,
		sharded.GuardOptions[reconcile.Request]{For: &corev1.ConfigMap{}})
	if err != nil {
		return err
	}
	c, err := controller.New("guarded", mgr, options)
	if err != nil {
		return err
	}
	return c.Watch(source.Kind[client.Object](mgr.GetCache(), &corev1.ConfigMap{},
		sharded.WithinShard(&handler.EnqueueRequestForObject{})))
}

func newTypedGuarded(mgr manager.Manager, r reconcile.Reconciler) error {
	var options controller.TypedOptions[tenantRequest]
	requestFor := func(name types.NamespacedName) tenantRequest { return tenantRequest{name, "only"} }
	typed, err := sharded.Guard(mgr,
		reconcile.TypedFunc[tenantRequest](func(ctx context.Context, request tenantRequest) (reconcile.Result, error) {
			return r.Reconcile(ctx, reconcile.Request{NamespacedName: request.NamespacedName})
		}), &options, sharded.GuardOptions[tenantRequest]{
			For: &corev1.ConfigMap{}, RequestFor: requestFor, NameOf: func(request tenantRequest) types.NamespacedName {
				return request.NamespacedName
			},
		})
	if err != nil {
		return err
	}
	itself := handler.TypedEnqueueRequestsFromMapFunc(func(_ context.Context, obj client.Object) []tenantRequest {
		return []tenantRequest{requestFor(client.ObjectKeyFromObject(obj))}
	})
	return builder.TypedControllerManagedBy[tenantRequest](mgr).Named("typed").
		Watches(&corev1.ConfigMap{}, sharded.WithinShard(itself)).WithOptions(options).Complete(typed)
}

func TestAnyControllerCanBeGuarded(t *testing.T) {
	for name, tc := range map[string]struct {
		build func(manager.Manager, reconcile.Reconciler) error
		late  bool
	}{
		"controller.New":  {build: newGuarded},
		"a typed builder": {build: newTypedGuarded},
		"started later":   {build: newGuarded, late: true},
		"a wrapped manager": {build: func(mgr manager.Manager, r reconcile.Reconciler) error {
			return sharded.NewControllerManagedBy(wrappedManager{mgr}).For(&corev1.ConfigMap{}).Complete(r)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			onBothModels(t, func(s *scene) {
				s.options.Fallback = sharded.FallbackNone
				all := s.createParents("p")
				var seen tally
				build := func(n *node) error {
					return tc.build(n, reconcilerOf(func(ctx context.Context, request reconcile.Request) error {
						var parent corev1.ConfigMap
						err := n.GetClient().Get(ctx, request.NamespacedName, &parent)
						seen.add(request.Name, "round="+valueOf(&parent)+";", fmt.Sprint("by=", n.id))
						return err
					}))
				}
				s.wire = build
				if tc.late {
					s.wire = func(n *node) error {
						return n.Add(manager.RunnableFunc(func(context.Context) error {
							time.Sleep(4 * settleTime) // The first replica has its share by then.
							return build(n)
						}))
					}
				}
				s.throughScaling(func(round int) {
					for _, parent := range all {
						s.annotate(parent, fmt.Sprint(round))
					}
					seen.await(s, parents, fmt.Sprint("round=", round, ";"))
					for _, n := range s.nodes {
						if own, _ := seen.with(fmt.Sprint("round=", round, "; by=", n.id)); own == 0 {
							s.Errorf("replica %d reconciled nothing", n.id)
						}
					}
					time.Sleep(settleTime) // The group has heard of a controller that has just started.
				})
			})
		})
	}
}

// Each replica is told of every ConfigMap, and must count only those that it reconciles.
func TestDroppedRequestIsNoReconcile(t *testing.T) {
	onBothModels(t, func(s *scene) {
		s.options.Whole = s.options.For
		var seen tally
		s.wire = func(n *node) error {
			return n.control(func(_ context.Context, request reconcile.Request) error { seen.add(request.Name); return nil },
				func(b *sharded.Builder) { b.Named(s.namespace) })
		}
		s.scale(3)
		s.createParents("p")
		seen.await(s, parents)
		time.Sleep(settleTime)
		Eventually(s, func() error {
			_, calls := seen.with()
			counted := gather(s.T, controllerMetrics).Sum("controller_runtime_reconcile_total", "controller="+s.namespace)
			return errors.Join(expect("reconciles", calls, parents), expect("counted reconciles", int(counted), parents))
		})
	})
}

type sampleController struct {
	group *coordinator.Coordinator
	queue workqueue.TypedDelayingInterface[toolscache.ObjectName]
	stop  func()
}

// startSampleController is a controller on client-go alone. The block for a scene that is not plain is all
// that sharding adds.
func startSampleController(
	s *scene, key shard.Key, handle func(context.Context, toolscache.ObjectName, toolscache.Store) error,
) sampleController {
	clients := Must(kubernetes.NewForConfig(server(s.T, *usual).Config()))(s)
	factory := informers.NewSharedInformerFactoryWithOptions(clients, 0, informers.WithNamespace(s.namespace))
	queue := workqueue.NewTypedRateLimitingQueue(
		workqueue.NewTypedItemExponentialFailureRateLimiter[toolscache.ObjectName](50*time.Millisecond, 100*time.Millisecond))
	run := func(ctx context.Context) error { <-ctx.Done(); return nil }
	var group *coordinator.Coordinator
	if !s.plain {
		mine := informer.NewShard(clients.Discovery(), shard.None(), informer.Options{})
		objects := Must(informer.Register(mine, factory, configMapConfig(clients, s.namespace, key)))(s)
		group = Must(coordinator.New(clients.CoordinationV1(), coordinator.Options{
			Namespace: s.namespace, Group: "g", Key: key, Cache: mine, Timings: s.options.Timings,
			Metrics: prometheus.NewRegistry(),
		}))(s)
		queue, run = coordinator.GuardQueue(group, "configmaps", objects, queue), group.Run
	}
	objects := factory.Core().V1().ConfigMaps().Informer()
	enqueue := func(obj any) { queue.Add(Must(toolscache.DeletionHandlingObjectToName(obj))(s)) }
	Must(objects.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
		AddFunc: enqueue, DeleteFunc: enqueue, UpdateFunc: func(_, obj any) { enqueue(obj) },
	}))(s)
	return sampleController{group, queue, background(s.T, func(ctx context.Context) {
		working, stop := context.WithCancel(context.WithoutCancel(ctx))
		factory.Start(working.Done())
		var workers sync.WaitGroup
		workers.Go(func() {
			for name, shutdown := queue.Get(); !shutdown; name, shutdown = queue.Get() {
				if handle(working, name, objects.GetStore()) != nil {
					queue.AddRateLimited(name)
				}
				queue.Done(name)
			}
		})
		if err := run(ctx); err != nil {
			s.Error(err)
		}
		queue.ShutDown()
		stop()
		workers.Wait()
		factory.Shutdown()
	})}
}

func TestClientGoWorkQueueCanBeGuarded(t *testing.T) {
	onBothWithKeys(t, func(s *scene) {
		all := s.createParents("p")
		var seen, flags tally
		var groups []*coordinator.Coordinator
		var stops []func()
		scale := func(replicas int) {
			for len(stops) < replicas && (!s.plain || len(stops) == 0) {
				id := fmt.Sprint("by=", len(stops))
				replica := startSampleController(s, s.options.Key,
					func(_ context.Context, name toolscache.ObjectName, store toolscache.Store) error {
						switch obj, exists, _ := store.GetByKey(name.String()); {
						case exists:
							seen.add(name.Name, "round="+valueOf(obj.(client.Object))+";", id)
						case flags.change(0, "can clean") == 0:
							seen.add(name.Name, "failed")
							return errors.New("not yet")
						default:
							seen.add(name.Name, "cleaned")
						}
						return nil
					})
				groups, stops = append(groups, replica.group), append(stops, replica.stop)
			}
			for ; len(stops) > replicas; groups, stops = groups[1:], stops[1:] {
				stops[0]()
			}
			if !s.plain {
				Eventually(s, func() error { return evenlyOwned(groups, all) })
			}
		}
		for round, replicas := range []int{1, 3} {
			scale(replicas)
			for _, parent := range all {
				s.annotate(parent, fmt.Sprint(round))
			}
			seen.await(s, parents, fmt.Sprint("round=", round, ";"))
		}
		s.deleteParents()
		seen.await(s, parents, "failed")
		scale(2)
		flags.add("can clean")
		seen.await(s, parents, "cleaned")
	}, shard.NamespacedName, shard.UID)
}

// evenlyOwned fails unless the shares are even, and BeginObject succeeds in exactly one replica for each object.
func evenlyOwned[Object metav1.Object](groups []*coordinator.Coordinator, objects []Object) error {
	for _, obj := range objects {
		owners := 0
		for _, group := range groups {
			if share := group.Owned().Fraction(); share < 0.85/float64(len(groups)) {
				return fmt.Errorf("one of %d replicas owns %.2f", len(groups), share)
			}
			_, done, owned := group.BeginObject(context.Background(), obj)
			done()
			if owned {
				owners++
			}
		}
		if owners != 1 {
			return fmt.Errorf("%s has %d owners", obj.GetName(), owners)
		}
	}
	return nil
}
