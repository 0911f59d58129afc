// Package guard restricts a work queue to the objects that its replica owns, without losing a request in a handoff.
//
// A request for an object that exists cannot be lost, because the replica that gains a range enqueues every object in
// it. Other requests, such as one for a deleted object, would be. So requests are remembered until they are served.
// They are enqueued if their range is gained, and forwarded to the next owner through the mailbox if it is lost.
package guard

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Config describes one queue of items of type T.
type Config[T comparable] struct {
	// Name is the same for this queue in every replica.
	Name string
	// Duty names the work that the queue stands for. Replicas compare their duties, so that no share goes to one that
	// lacks a controller which the others run.
	Duty    string
	Locator shard.Locator
	// Stores returns the caches of the objects that the items name.
	Stores func() []cache.Store
	NameOf func(T) cache.ObjectName
	ItemOf func(cache.ObjectName) T
	// Add and AddGained put an item in the queue, bypassing the guard. AddGained is for the items of a gained range.
	Add, AddGained func(T)

	// Wanted, if set, says whether a gained object is to be enqueued.
	Wanted func(metav1.Object) bool
	// OnRelease, if set, is called for each object of a lost range.
	OnRelease func(metav1.Object)
	// Forget, if set, is called for the item of each object of a lost range, and for each unserved request in it.
	Forget func(T)
	// Find, if set, looks up an object that is not cached and whose point cannot be computed from its name. It returns
	// nil if the object does not exist. Retry is called if it fails. Without Find, requests for such objects are
	// dropped, and the first that no other replica may know of is logged.
	Find  func(cache.ObjectName) (metav1.Object, error)
	Retry func(T)
}

// Guard decides which items of one queue are worked on here. Call Accept before an item is added,
// Admit after it is taken, and Done after an admitted item has been worked on and perhaps added again.
type Guard[T comparable] struct {
	config Config[T]
	set    *Set
	madeAt time.Time
	// served is set once a worker has asked for an item.
	served     atomic.Bool
	loggedDrop sync.Once

	mu      sync.Mutex
	waiting map[T]request // requests that have not been served, in the queue or not
	working map[T]work
	// backlog holds the items that were enqueued because their range was gained, with their points, until work on them
	// starts.
	backlog  map[T]uint64
	gainedAt time.Time
	sweptAt  time.Time
	cleanups []func()
}

type request struct {
	point uint64
	// located is false if the object's point is unknown, and the point is that of its name.
	located bool
	// private is set if no other replica can be expected to know of the request, as when it came from a channel. Such a
	// request must be forwarded if another replica owns the object.
	private bool
	// requeued is set if the request was made while the item was being worked on. It is then taken for a requeue, which
	// may have a long delay.
	requeued bool
	madeAt   time.Time
}

type work struct {
	ctx   context.Context
	done  func()
	point uint64
}

// New adds a guard to the set, and enqueues the objects that are owned already.
func New[T comparable](set *Set, config Config[T]) *Guard[T] {
	g := &Guard[T]{
		config:  config,
		set:     set,
		madeAt:  time.Now(),
		waiting: map[T]request{},
		working: map[T]work{},
		backlog: map[T]uint64{},
		sweptAt: time.Now(),
	}
	set.add(g)
	g.gained(set.admitter().Opened())
	return g
}

// Close leaves the set.
func (g *Guard[T]) Close() {
	g.set.remove(g)
	g.mu.Lock()
	cleanups := g.cleanups
	g.cleanups = nil
	g.mu.Unlock()
	for _, cleanup := range cleanups {
		cleanup()
	}
}

// NoteWorker is called whenever a worker asks the queue for an item.
func (g *Guard[T]) NoteWorker() { g.served.Store(true) }

// OnClose adds a function for Close to call.
func (g *Guard[T]) OnClose(cleanup func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.cleanups = append(g.cleanups, cleanup)
}

// Accept notes a request, and reports whether to add it to the queue.
func (g *Guard[T]) Accept(item T) bool {
	// Holding mu, either we see that the range is owned, or the request is in waiting before gained reads that map.
	g.mu.Lock()
	defer g.mu.Unlock()
	g.sweepLocked()
	r := g.locateLocked(item)
	if !r.located && g.config.Find == nil {
		if !madeByEveryReplica() {
			g.loggedDrop.Do(func() { g.logDrop(item) })
		}
		return false
	}
	owned := g.set.admitter().Owns(r.point)
	_, requeued := g.working[item]
	earlier, known := g.waiting[item]
	r.requeued = requeued
	if !owned || !r.located {
		r.private = earlier.private || !requeued && !madeByEveryReplica()
	}
	switch {
	case owned, r.private && !r.located:
		g.waiting[item] = r
		return true
	case r.private:
		g.sendLocked(item, r)
	case r.located || !known:
		g.waiting[item] = r
	}
	return false
}

func (g *Guard[T]) logDrop(item T) {
	g.set.logger().Error(nil, "Dropping requests for objects that are not cached, because their names do not say whose "+
		"they are. Add such requests in every replica, or use a key that is computed from the name",
		"queue", g.config.Name, "key", g.config.Locator.Key(), "first", item)
}

// Admit reports whether to work on an item now. Ownership is checked again here,
// because an item can wait in the queue through any number of handoffs.
func (g *Guard[T]) Admit(item T) bool {
	g.mu.Lock()
	r := g.locateLocked(item)
	_, waiting := g.waiting[item]
	g.mu.Unlock()
	placedByFind := !r.located
	if placedByFind {
		if !waiting || g.config.Find == nil {
			g.mu.Lock()
			defer g.mu.Unlock()
			delete(g.backlog, item)
			return false // The request has been served already, or its range was lost.
		}
		obj, err := g.config.Find(g.config.NameOf(item))
		if err == nil && obj != nil {
			r.located = true
			r.point, err = g.config.Locator.Point(obj)
		}
		if err != nil {
			g.set.logger().Error(err, "Cannot tell whose a request is", "queue", g.config.Name, "request", item)
			g.config.Retry(item)
			return false
		}
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	ctx := context.Background()
	if _, gained := g.backlog[item]; gained {
		ctx = ownership.Unmeasured(ctx) // Counting a handoff's work as load could cause another handoff.
		delete(g.backlog, item)
	}
	ctx, done, owned := g.set.admitter().Begin(ctx, r.point)
	switch {
	case owned:
		delete(g.waiting, item)
		g.working[item] = work{ctx, done, r.point}
	case g.waiting[item].private:
		g.sendLocked(item, r)
	case placedByFind && r.located:
		delete(g.waiting, item) // The object's owner heard of the request too.
	}
	return owned
}

// Done ends the work on an admitted item.
func (g *Guard[T]) Done(item T) {
	g.mu.Lock()
	w, admitted := g.working[item]
	delete(g.working, item)
	g.mu.Unlock()
	if admitted {
		w.done()
	}
}

// Context returns, for an admitted item, its point and a context that lasts while the replica owns that point.
func (g *Guard[T]) Context(parent context.Context, item T) (ctx context.Context, point uint64, admitted bool) {
	g.mu.Lock()
	w, admitted := g.working[item]
	g.mu.Unlock()
	if !admitted {
		return parent, 0, false
	}
	return ownership.Tenure(parent, w.ctx), w.point, true
}

// AddAt enqueues a request for an object that is not cached, and whose point the caller knows.
func (g *Guard[T]) AddAt(name cache.ObjectName, point uint64) {
	item := g.config.ItemOf(name)
	g.mu.Lock()
	g.waiting[item] = request{point: point, located: true, madeAt: time.Now()}
	owned := g.set.admitter().Owns(point)
	g.mu.Unlock()
	if owned {
		g.config.Add(item)
	}
}

// DeletionHandler returns the event handler that a guard needs if points cannot be computed from names. It enqueues
// each deleted object at its last point, which can no longer be looked up in the cache.
func (g *Guard[T]) DeletionHandler(wanted func(metav1.Object) bool) cache.ResourceEventHandler {
	return cache.ResourceEventHandlerFuncs{DeleteFunc: func(deleted any) {
		if tombstone, ok := deleted.(cache.DeletedFinalStateUnknown); ok {
			deleted = tombstone.Obj
		}
		obj := deleted.(metav1.Object)
		if point, err := g.config.Locator.Point(obj); err == nil && wanted(obj) {
			g.AddAt(cache.MetaObjectToName(obj), point)
		}
	}}
}

// locateLocked finds an item's point: from its name, from the cached object, or from an earlier request or the work in
// flight. Failing all those, it returns the hash of the name, with located false.
func (g *Guard[T]) locateLocked(item T) request {
	name := g.config.NameOf(item)
	at := func(point uint64) request { return request{point: point, located: true, madeAt: time.Now()} }
	if point, known := g.config.Locator.PointOfName(name.Namespace, name.Name); known {
		return at(point)
	}
	if obj := g.Cached(name); obj != nil {
		if point, err := g.config.Locator.Point(obj); err == nil {
			return at(point)
		}
	}
	if r := g.waiting[item]; r.located && g.set.admitter().Owns(r.point) {
		return at(r.point)
	}
	if w, admitted := g.working[item]; admitted {
		return at(w.point)
	}
	point, _ := byName.PointOfName(name.Namespace, name.Name)
	return request{point: point, madeAt: time.Now()}
}

// byName chooses the replica for a request whose object cannot be found, when the key cannot be computed from a name.
var byName, _ = shard.NewLocator(shard.NamespacedName, "")

// Cached returns the object from the guard's stores, or nil.
func (g *Guard[T]) Cached(name cache.ObjectName) metav1.Object {
	for _, store := range g.config.Stores() {
		if obj, found, _ := store.GetByKey(name.String()); found {
			return obj.(metav1.Object)
		}
	}
	return nil
}

// foreignLifetime is how long a request in another replica's range is kept, in case that replica dies before
// serving it.
const foreignLifetime = time.Hour

func (g *Guard[T]) sweepLocked() {
	if time.Since(g.sweptAt) < foreignLifetime/4 {
		return
	}
	g.sweptAt = time.Now()
	for item, r := range g.waiting {
		if time.Since(r.madeAt) > foreignLifetime && !g.set.isCached(r.point) {
			delete(g.waiting, item)
		}
	}
}
