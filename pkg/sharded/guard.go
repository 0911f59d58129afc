package sharded

import (
	"context"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// guard stands between one controller and its Reconciler. Ownership is checked when a
// reconcile starts, because a request can wait in the queue through any number of handoffs.
type guard struct {
	kind        *kind
	coordinator *coordinator.Coordinator
	inner       reconcile.Reconciler
	queue       workqueue.TypedRateLimitingInterface[reconcile.Request]

	// deleted holds the points of deleted objects until they are reconciled, if names do not tell them.
	mu      sync.Mutex
	deleted map[types.NamespacedName]uint64
}

// start is a source of the controller's.
func (g *guard) start(_ context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
	g.kind.mu.Lock()
	g.queue, g.kind.controllers = queue, append(g.kind.controllers, g)
	g.kind.mu.Unlock()
	g.enqueue(g.coordinator.Owned())
	if _, byName := g.kind.locator.PointOfName("", ""); byName {
		return nil
	}
	informers, _ := g.kind.parts()
	for _, i := range informers {
		if _, err := i.AddEventHandlerWithResyncPeriod(toolscache.ResourceEventHandlerFuncs{DeleteFunc: g.noteDeletion}, 0); err != nil {
			return err
		}
	}
	return nil
}

// enqueue makes up for the requests that were dropped while the ranges were another replica's.
func (g *guard) enqueue(ranges shard.Set) {
	for _, obj := range g.kind.objectsIn(ranges) {
		g.queue.Add(reconcile.Request{NamespacedName: client.ObjectKeyFromObject(obj)})
	}
}

func (g *guard) noteDeletion(item any) {
	if tombstone, ok := item.(toolscache.DeletedFinalStateUnknown); ok {
		item = tombstone.Obj
	}
	obj := item.(client.Object)
	if point, err := g.kind.locator.Point(obj); err == nil {
		g.mu.Lock()
		g.deleted[client.ObjectKeyFromObject(obj)] = point
		g.mu.Unlock()
		g.queue.Add(reconcile.Request{NamespacedName: client.ObjectKeyFromObject(obj)})
	}
}

// locate returns the point of the object that a request names. It takes a deleted
// object's point out of the guard, and returns a function that puts it back.
func (g *guard) locate(name types.NamespacedName) (point uint64, found bool, keep func()) {
	keep = func() {}
	if !g.kind.namespaced {
		name.Namespace = "" // A mapped request may carry a child's namespace, which the cache ignores too.
	}
	if point, found = g.kind.locator.PointOfName(name.Namespace, name.Name); found {
		return point, true, keep
	}
	g.mu.Lock()
	point, found = g.deleted[name]
	delete(g.deleted, name)
	g.mu.Unlock()
	informers, _ := g.kind.parts()
	for _, i := range informers {
		if item, cached, _ := i.GetStore().GetByKey(toolscache.NewObjectName(name.Namespace, name.Name).String()); cached {
			point, err := g.kind.locator.Point(item.(client.Object))
			return point, err == nil, keep
		}
	}
	return point, found, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if _, newer := g.deleted[name]; !newer {
			g.deleted[name] = point
		}
	}
}

func (g *guard) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	point, found, keep := g.locate(request.NamespacedName)
	if !found {
		return reconcile.Result{}, nil
	}
	ctx, done, owned := g.coordinator.Begin(ctx, point)
	if !owned {
		return reconcile.Result{}, nil
	}
	defer done()
	result, err := g.inner.Reconcile(ctx, request)
	if err != nil || !result.IsZero() {
		keep()
	}
	return result, err
}
