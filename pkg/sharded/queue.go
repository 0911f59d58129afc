package sharded

import (
	"context"
	"errors"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/internal/queue/guard"
)

// guarded is one sharded controller. The check of ownership is in its queue, so
// controller-runtime never sees, counts or logs a request that is another replica's.
type guarded[request comparable] struct {
	manager *shardedManager
	store   *store
	options GuardOptions[request]
	inner   reconcile.TypedReconciler[request]

	ready chan struct{} // closed once the controller has made its queue
	guard *guard.Guard[request]
}

// newQueue makes the queue that the controller would have had.
func newQueue[request comparable](
	options controller.TypedOptions[request], name string, limiter workqueue.TypedRateLimiter[request],
) workqueue.TypedRateLimitingInterface[request] {
	switch {
	case options.NewQueue != nil:
		return options.NewQueue(name, limiter)
	case ptr.Deref(options.UsePriorityQueue, true):
		return priorityqueue.New(name, func(o *priorityqueue.Opts[request]) {
			o.RateLimiter, o.Log = limiter, options.Logger.WithValues("controller", name)
		})
	default:
		return workqueue.NewTypedRateLimitingQueueWithConfig(limiter,
			workqueue.TypedRateLimitingQueueConfig[request]{Name: name})
	}
}

func (g *guarded[request]) guardQueue(
	name string, inner workqueue.TypedRateLimitingInterface[request],
) workqueue.TypedRateLimitingInterface[request] {
	select {
	case <-g.ready:
		panic("the options from one call of sharded.Guard were given to two controllers")
	default:
		defer close(g.ready)
		defer g.manager.startup.unmade.Add(-1)
	}
	// The duty leaves out the controller's name, so that replicas stay compatible when a controller is renamed.
	resource := g.store.kind.resource.GroupResource().String()
	config := guard.Config[request]{
		Name: resource + "/" + name, Duty: resource, Locator: g.store.kind.locator, Stores: g.store.contents,
		NameOf: g.nameOf, ItemOf: func(name toolscache.ObjectName) request {
			return g.options.RequestFor(name.AsNamespacedName())
		},
		Add: inner.Add, AddGained: inner.Add, Wanted: g.wanted,
		Find: g.find, Retry: func(req request) { inner.AddAfter(req, time.Second) },
	}
	if g.options.OnRelease != nil {
		config.OnRelease = func(obj metav1.Object) { g.options.OnRelease(obj.(client.Object)) }
	}
	priorities, hasPriorities := inner.(priorityqueue.PriorityQueue[request])
	if hasPriorities {
		config.AddGained = func(req request) {
			priorities.AddWithOpts(priorityqueue.AddOpts{Priority: new(handler.LowPriority)}, req)
		}
	}
	g.guard = guard.New(g.store.stores.guards, config)
	queue := guard.Queue[request]{TypedRateLimitingInterface: inner, Guard: g.guard}
	if err := g.watch(); err != nil {
		g.manager.fail(err)
	}
	if hasPriorities {
		return priorityQueue[request]{queue, priorities}
	}
	return queue
}

func (g *guarded[request]) nameOf(req request) toolscache.ObjectName {
	name := g.options.NameOf(req)
	return g.store.nameOf(name.Namespace, name.Name)
}

// wanted reports whether an object of a gained range is to be enqueued. A predicate that only filters events must not
// prevent that, because an event that passed it may have been lost with the previous owner's queue. So the object is
// skipped only if the predicates reject both its creation and a change of its generation.
func (g *guarded[request]) wanted(stored metav1.Object) bool {
	obj := stored.(client.Object)
	if g.passes(func(p predicate.Predicate) bool {
		return p.Create(event.CreateEvent{Object: obj, IsInInitialList: true})
	}) {
		return true
	}
	older := obj.DeepCopyObject().(client.Object)
	older.SetGeneration(obj.GetGeneration() - 1)
	older.SetResourceVersion("1")
	return g.passes(func(p predicate.Predicate) bool {
		return p.Update(event.UpdateEvent{ObjectOld: older, ObjectNew: obj})
	})
}

func (g *guarded[request]) passes(test func(predicate.Predicate) bool) bool {
	return !slices.ContainsFunc(g.options.Predicates, func(p predicate.Predicate) bool { return !test(p) })
}

func (g *guarded[request]) find(name toolscache.ObjectName) (metav1.Object, error) {
	ctx, cancel := context.WithTimeout(g.store.stores.lifetime, time.Minute)
	defer cancel()
	obj := blankLike(g.options.For)
	err := g.manager.view.reader.Get(ctx, name.AsNamespacedName(), obj)
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	return obj, err
}

// watch starts the informers of the reconciled type and its children. Under the UID key, the point of a deleted object
// cannot be computed from its name. So handlers give the guard that point, from the object's deletion and from the
// events of its children.
func (g *guarded[request]) watch() error {
	err := g.addHandler(g.options.For, g.guard.DeletionHandler(func(obj metav1.Object) bool {
		return g.passes(func(p predicate.Predicate) bool { return p.Delete(event.DeleteEvent{Object: obj.(client.Object)}) })
	}))
	for _, child := range g.store.stores.kinds {
		if child.follows(g.store.kind) {
			err = errors.Join(err, g.addHandler(child.object, toolscache.ResourceEventHandlerFuncs{
				UpdateFunc: func(_, obj any) { g.noteChild(child, obj) },
				DeleteFunc: func(obj any) { g.noteChild(child, obj) },
			}))
		}
	}
	return err
}

func (g *guarded[request]) addHandler(obj client.Object, h toolscache.ResourceEventHandler) error {
	informer, err := g.manager.view.Cache.GetInformer(g.store.stores.lifetime, obj, cache.BlockUntilSynced(false))
	if err != nil || g.store.kind.placedByName() {
		return err
	}
	registration, err := informer.AddEventHandlerWithResyncPeriod(h, 0)
	if err == nil {
		// It fails only for another informer's registration.
		g.guard.OnClose(func() { _ = informer.RemoveEventHandler(registration) })
	}
	return err
}

// noteChild enqueues a child's controller if that is gone.
func (g *guarded[request]) noteChild(k *kind, stored any) {
	if tombstone, ok := stored.(toolscache.DeletedFinalStateUnknown); ok {
		stored = tombstone.Obj
	}
	child, parent := stored.(client.Object), g.store.kind
	reference := metav1.GetControllerOfNoCopy(child)
	if reference == nil || schema.FromAPIVersionAndKind(reference.APIVersion, reference.Kind).
		GroupKind() != parent.gvk.GroupKind() {
		return
	}
	name := g.store.nameOf(child.GetNamespace(), reference.Name)
	point, _ := k.locator.Point(child)
	if g.store.stores.guards.Owns(point) && g.store.cached(name) == nil {
		g.guard.AddAt(name, point)
	}
}

// priorityQueue is controller-runtime's priority queue behind a guard.
type priorityQueue[request comparable] struct {
	guard.Queue[request]
	inner priorityqueue.PriorityQueue[request]
}

func (q priorityQueue[request]) AddWithOpts(options priorityqueue.AddOpts, items ...request) {
	for _, item := range items {
		if q.Guard.Accept(item) {
			q.inner.AddWithOpts(options, item)
		} else {
			q.Forget(item)
		}
	}
}

func (q priorityQueue[request]) GetWithPriority() (item request, priority int, shutdown bool) {
	q.Guard.NoteWorker()
	for {
		item, priority, shutdown = q.inner.GetWithPriority()
		if shutdown || q.AdmitOrDrop(item) {
			return item, priority, shutdown
		}
	}
}
