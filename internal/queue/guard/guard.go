// Package guard restricts a work queue to the objects that its replica owns, and loses no request on the way.
//
// A request has a due time and a priority, and keeps them wherever it goes. It is in one of three places:
//
//   - in the queue, if this replica owns its object;
//   - parked, if its object is on its way to this replica, or if its owner is known to have the request too and might
//     yet fail to serve it;
//   - with the mailbox, on its way to the owner.
//
// Locks are taken in this order: Guard.mu, then Set.mu or the Admitter's or the mailbox's. The program's code, which
// includes the queue, never runs under any of them.
package guard

import (
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/internal/shrink"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Objects is the cache of one type.
type Objects interface {
	// Point returns the point of an object that is cached, or whose removal a handler is being told of.
	Point(cache.ObjectName) (point uint64, found bool)
	In(shard.Set) iter.Seq2[metav1.Object, uint64]
}

// Config describes one queue of items of type T.
type Config[T comparable] struct {
	// Name is the same for this queue in every replica, unless an update renames it. Duty names the work that the queue
	// stands for. Replicas compare their duties, so that no share goes to one that lacks a controller which the others
	// run. If the two differ, Name is Duty, a slash and more.
	Name, Duty string
	// Scope, if set, says which objects the queue's cache selects. It returns "" until that is known.
	Scope   func() string
	Locator shard.Locator
	// Objects holds those that the items name.
	Objects Objects
	// Others, if set, returns further caches whose objects count as load.
	Others func() []Cached
	// PointOf, if set, takes the place of Locator and Objects, in a Set that has a Host.
	PointOf func(cache.ObjectName) uint64
	NameOf  func(T) cache.ObjectName
	ItemOf  func(cache.ObjectName) T

	// Enqueue puts an item in the queue, bypassing the guard.
	Enqueue func(T, Request)
	// Merges is set if the queue holds an item once, so that an addition with no delay takes the place of a delayed one.
	Merges bool
	// Backoff, if set, asks the queue's rate limiter for an item's next delay.
	Backoff func(T) time.Duration
	// Forget resets that rate limiter.
	Forget func(T)

	// Gained must bring about a request for each object of the gained ranges.
	Gained func(Gain)
	// ComesAgain, if set, says whether the next owner's Gained will make a request for an object.
	ComesAgain func(cache.ObjectName) bool
	// Released is called once the work in some ranges has ended, with the items whose requests were forwarded.
	Released func(ranges shard.Set, unserved []T)
	// Find, if set, looks up an object that is not cached and whose point cannot be computed from its name. Without it, a
	// request for such an object is offered to all replicas, and expires if none has the object.
	Find func(cache.ObjectName) (point uint64, exists bool, err error)
}

// Guard decides which items of one queue are worked on here. Add items through it, call Admit for an item that was
// taken from the queue, and Done after an admitted item has been worked on and perhaps added again.
type Guard[T comparable] struct {
	config Config[T]
	set    *Set
	madeAt time.Time
	// served is set once a worker has asked for an item.
	served atomic.Bool

	mu sync.Mutex // guards the fields below
	// These hold the requests that have not been served, at most one in each for an item. ready has those with no delay,
	// in the queue or parked. delayed has those that wait in the queue, and held those that wait on a timer of ours.
	ready, delayed shrink.Map[T, request]
	held           shrink.Map[T, heldRequest]
	// withdrawn holds the items that are still in the queue, although their requests have been forwarded or forgotten.
	withdrawn shrink.Map[T, struct{}]
	working   map[T]work
	gainedAt  time.Time
	closed    bool
}

type work struct {
	ctx   context.Context
	done  func()
	point uint64
}

// New returns a guard that takes requests. It gets no gains until it has joined its set.
func New[T comparable](set *Set, config Config[T]) *Guard[T] {
	return &Guard[T]{config: config, set: set, madeAt: time.Now(), working: map[T]work{}}
}

// Join makes the guard one of its replica's duties, and returns the ranges that are owned already.
func (g *Guard[T]) Join() (owned shard.Set) {
	g.set.add(g)
	return g.set.admitter().Opened()
}

// Close leaves the set.
func (g *Guard[T]) Close() {
	g.set.remove(g)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	for _, h := range g.held.All() {
		h.timer.Stop()
	}
}

// NoteWorker is called whenever a worker asks the queue for an item.
func (g *Guard[T]) NoteWorker() { g.served.Store(true) }

// HasWorker reports whether NoteWorker has been called.
func (g *Guard[T]) HasWorker() bool { return g.served.Load() }

// Admit reports whether to work on an item now. Ownership is checked again here,
// because an item can wait in the queue through any number of handoffs.
func (g *Guard[T]) Admit(item T) bool {
	name := g.config.NameOf(item)
	where := g.locate(item, name, nil)
	if isPending := g.noteTaken(item, where); !where.located && (!isPending || !g.find(item, name, &where)) {
		return false
	}
	g.mu.Lock()
	ctx, taken := context.Background(), g.takeDueLocked(item, name)
	if !slices.ContainsFunc(taken, request.isLoad) {
		ctx = ownership.Unmeasured(ctx)
	}
	ctx, done, owned := g.set.admitter().Begin(ctx, where.point)
	if owned {
		g.working[item] = work{ctx, done, where.point}
		g.mu.Unlock()
		return true
	}
	// The requests go back under the same lock, so that a handover cannot miss them.
	var again []Request
	for _, r := range taken {
		r.backoff = false
		if how, enqueue := g.routeLocked(item, name, r.movedTo(where)); enqueue {
			again = append(again, how)
		}
	}
	g.mu.Unlock()
	g.config.Forget(item) // Should the object come back, it starts without its old back-off.
	for _, how := range again {
		g.config.Enqueue(item, how)
	}
	return false
}

// noteTaken reports whether an item that has left the queue stands for a request. One that the guard has never seen
// does: the program may have added it to the inner queue itself.
func (g *Guard[T]) noteTaken(item T, where place) (isPending bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	_, isReady := g.ready.Get(item)
	_, isDelayed := g.delayed.Get(item)
	_, isWithdrawn := g.withdrawn.Get(item)
	g.withdrawn.Delete(item)
	if !isReady && !isDelayed && !isWithdrawn {
		g.ready.Set(item, request{place: where, presumed: true, due: time.Now()})
	}
	return isReady || isDelayed || !isWithdrawn
}

// find asks the API server where an object lies. One that does not exist is placed by its name.
func (g *Guard[T]) find(item T, name cache.ObjectName, where *place) (ok bool) {
	if g.config.Find == nil {
		return false
	}
	point, exists, err := g.config.Find(name)
	if err != nil {
		g.set.logger().Error(err, "Cannot tell whose a request is", "queue", g.config.Name, "request", name)
		g.config.Enqueue(item, Request{Delay: time.Second})
		return false
	}
	if where.located = true; exists {
		where.point = point
	}
	return true
}

// takeDueLocked removes the requests that an item stood for when it left the queue.
func (g *Guard[T]) takeDueLocked(item T, name cache.ObjectName) (taken []request) {
	ready, isReady := g.ready.Get(item)
	if isReady {
		taken = append(taken, ready)
		g.ready.Delete(item)
	}
	r, isDelayed := g.delayed.Get(item)
	switch {
	case !isDelayed:
	case !r.due.After(time.Now()), g.config.Merges && !ready.gained:
		taken = append(taken, r)
		g.delayed.Delete(item)
	case g.config.Merges: // The queue has let a gain's request take its place.
		g.delayed.Delete(item)
		g.holdLocked(item, name, r)
	}
	return taken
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
