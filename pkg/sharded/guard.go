package sharded

import (
	"context"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// guard stands between one controller and its Reconciler. Ownership is checked when a
// reconcile starts, because a request can wait in the queue through any number of handoffs.
type guard struct {
	kind        *kind
	coordinator *coordinator.Coordinator
	shard       *informer.Shard
	inner       reconcile.Reconciler
	queue       workqueue.TypedRateLimitingInterface[reconcile.Request]

	mu sync.Mutex
	// deleted holds the points of deleted objects until they are reconciled, if names do not tell them.
	deleted map[types.NamespacedName]uint64
	// parked holds the requests for absent objects in ranges that are cached but not owned.
	// An object that is deleted in the middle of a handoff would otherwise be reconciled by nobody.
	parked map[types.NamespacedName]uint64
}

// start is a source of the controller's.
func (g *guard) start(_ context.Context, queue workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
	g.kind.mu.Lock()
	g.queue, g.kind.controllers = queue, append(g.kind.controllers, g)
	g.kind.mu.Unlock()
	g.enqueue(g.coordinator.Owned())
	if g.kind.placedByName() {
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
	names, cached := sets.New[types.NamespacedName](), g.shard.Ranges()
	for _, obj := range g.kind.objectsIn(ranges) {
		names.Insert(client.ObjectKeyFromObject(obj))
	}
	g.mu.Lock()
	for name, point := range g.parked {
		if ranges.Contains(point) {
			if names.Insert(name); !g.kind.placedByName() {
				g.deleted[name] = point
			}
		} else if cached.Contains(point) {
			continue
		}
		delete(g.parked, name)
	}
	g.mu.Unlock()
	for name := range names {
		g.queue.Add(reconcile.Request{NamespacedName: name})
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
	if point, found = g.kind.locator.PointOfName(name.Namespace, name.Name); found {
		return point, true, keep
	}
	g.mu.Lock()
	point, found = g.deleted[name]
	delete(g.deleted, name)
	g.mu.Unlock()
	if obj := g.kind.cached(name); obj != nil {
		point, err := g.kind.locator.Point(obj)
		return point, err == nil, keep
	}
	return point, found, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if _, newer := g.deleted[name]; !newer {
			g.deleted[name] = point
		}
	}
}

// begin is Begin, and parks the request if need be. Under the lock, it either sees a gain or is seen by its enqueue.
func (g *guard) begin(ctx context.Context, name types.NamespacedName, point uint64) (work context.Context, done func(), owned bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if work, done, owned = g.coordinator.Begin(ctx, point); !owned && g.shard.Ranges().Contains(point) && g.kind.cached(name) == nil {
		g.parked[name] = point
	}
	return work, done, owned
}

func (g *guard) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	name := request.NamespacedName
	if !g.kind.namespaced {
		name.Namespace = "" // A mapped request may carry a child's namespace, which the cache ignores too.
	}
	point, found, keep := g.locate(name)
	if !found {
		return reconcile.Result{}, nil
	}
	ctx, done, owned := g.begin(ctx, name, point)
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
