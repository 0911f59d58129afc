package objectcache

import (
	"context"
	"sync"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/holding"
	"github.com/kubeshard/kubeshard/internal/stream/mirror"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// When replicas own namespaces, each event has one home: the replica that has its object in its shard. There the
// handler reads truly, and its requests for other replicas' objects are forwarded. That alone reaches every object that
// the event concerns, but for two races.
//
//   - A new object is reconciled from a borrowed copy that lacks the change, after the home has looked for its users.
//     So a replica that holds the event's object hears an echo. Its handler then lists only what that replica holds.
//   - The home looks in a borrowed copy that lacks a new object. So it hears the event again once that has caught up.

// subscribeByNamespace says how a source of a sharded controller listens.
func (s *Store) subscribeByNamespace(sub subscription, withinShard bool) subscription {
	if sub.watch == nil {
		sub.watch = &Watch{Late: !withinShard} // Nothing says when it was added.
	}
	w := sub.watch
	if !w.OwnObjects && !w.Owners {
		s.mayMapByState.Store(true)
	}
	withinShard = (withinShard || w.WithinShard) && !w.Late
	switch {
	case w.OwnObjects, withinShard && s.followsShare():
		sub.lists, sub.changes = mirror.Own, mirror.Own
	case withinShard, !w.Vouched && !s.followsShare():
		// Every replica maps every event. Only a builder's handler can be told that it hears an echo.
	case w.Vouched:
		sub.relayed, sub.lists = true, mirror.Own
	default:
		// Its reads would borrow the namespace of each echo. So it hears only those of namespaces that are borrowed already.
		sub.relayed, sub.lists, sub.changes = true, mirror.Own, mirror.Followed
		if s.missesEchoes.Store(true); w.Late {
			sub.lists = mirror.Covered
			s.cache.changeRanges(func() { s.noteWatch(w.Controller) })
		}
	}
	w.relayed.Store(sub.relayed)
	return sub
}

// makeUpForEchoes is called before a List. If a reconcile lists across namespaces from the cache, and some handler
// would not hear what that cache has yet to receive, the cache catches up first.
func (r *read) makeUpForEchoes(ctx context.Context, where holding.Region) error {
	state := r.holding.State()
	if r.scope == nil || where != holding.Anywhere || !r.missesEchoes.Load() || !state.Whole || where.IsIn(state.Own) {
		return nil
	}
	return each(ctx, r.partsIn(""), func(ctx context.Context, p *part) error {
		return feed.UnlessBroken(p.Feed.CatchUp(ctx, r.cache.untilBroken))
	})
}

// Event is what is known of one call of a handler.
type Event struct {
	// Only is set for an object that is given again because of a gain. Requests outside those ranges are not needed.
	Only *shard.Set

	// The rest is for a relayed event. point is that of its object.
	relayed, home bool
	point         uint64
	// heardByAll is set if every replica gets the event.
	heardByAll bool
	// listed is set once the handler has listed a sharded type, and borrowed once a loan has answered that.
	listed, borrowed atomic.Bool

	mu sync.Mutex // guards the fields below; no other lock is taken under it
	// inHandler is false for a request that the handler adds later, through a queue that it has kept.
	inHandler bool
	// requested holds the requests of the first hearing. During the second, earlier holds them.
	requested []toolscache.ObjectName
	earlier   sets.Set[toolscache.ObjectName]
}

type eventKey struct{}

// Context returns the one for the handler. The event may be nil.
func (e *Event) Context(ctx context.Context) context.Context {
	if e == nil || !e.relayed {
		return ctx
	}
	return context.WithValue(ctx, eventKey{}, e)
}

func eventOf(ctx context.Context) *Event {
	e, _ := ctx.Value(eventKey{}).(*Event)
	return e
}

func (e *Event) isEcho() bool { return e != nil && !e.home }

func (e *Event) noteList() {
	if e != nil {
		e.listed.Store(true)
	}
}

// SharedAt returns the one point whose owner is known to make the same requests from this event. It returns nil if no
// request has to be forwarded, as for a nil event.
func (e *Event) SharedAt() *uint64 {
	if e == nil || !e.home || e.heardByAll && !e.listed.Load() {
		return nil
	}
	return &e.point
}

// IsNew is false for a request that an earlier hearing of the event has made. The event may be nil.
func (e *Event) IsNew(request toolscache.ObjectName) bool {
	if e == nil || !e.home {
		return true
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.inHandler {
		return true
	}
	if e.earlier == nil {
		e.requested = append(e.requested, request)
	}
	return !e.earlier.Has(request)
}

// hear makes a call of the handler.
func (e *Event) hear(isSecond bool, call func()) {
	e.mu.Lock()
	if e.inHandler = true; isSecond {
		e.requested, e.earlier = nil, sets.New(e.requested...)
	}
	e.mu.Unlock()
	defer func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.inHandler = false
	}()
	call()
}

// relay gives a handler its events, and tells its watch what each is.
type relay struct {
	subscription
	store *Store
	// listener may be read once registered is closed. The first event can come before that.
	listener   *mirror.Listener
	registered chan struct{}
}

func (r *relay) OnAdd(obj any, initial bool) {
	r.deliver(obj, !initial, func() { r.subscription.OnAdd(obj, initial) })
}

func (r *relay) OnUpdate(old, obj any) {
	r.deliver(obj, old != obj, func() { r.subscription.OnUpdate(old, obj) })
}

func (r *relay) OnDelete(deleted any) {
	obj := deleted
	if tombstone, ok := deleted.(toolscache.DeletedFinalStateUnknown); ok {
		obj = tombstone.Obj
	}
	r.deliver(obj, true, func() { r.subscription.OnDelete(deleted) })
}

// deliver takes whether the event is a change, as opposed to a part of an initial list or a resync.
func (r *relay) deliver(stored any, isChange bool, call func()) {
	s, obj := r.store, stored.(runtime.Object)
	name := toolscache.MetaObjectToName(stored.(metav1.Object))
	e := &Event{relayed: true, heardByAll: isChange && !s.followsShare()}
	e.point, _ = s.Kind.Locator.PointOfName(name.Namespace, name.Name)
	if state := s.holding.State(); r.lists == mirror.Covered {
		e.home = state.Covered.Contains(e.point)
	} else {
		e.home = state.Own.Contains(e.point)
	}
	again := &s.cache.rehearings
	unexplained := again.unexplained.Load()
	r.watch.hear(obj, e, func() { e.hear(false, call) })
	if e.home && (e.borrowed.Load() || again.unexplained.Load() != unexplained) {
		again.add(s.cache, rehearing{r, func() { r.watch.hear(obj, e, func() { e.hear(true, call) }) }})
	}
}
