package guard

import (
	"time"

	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/queue/mailbox"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Request is how an item is to be added to a queue.
type Request struct {
	Delay time.Duration
	// Backoff asks for the rate limiter's delay, or for Delay if that is set and shorter.
	Backoff  bool
	Priority int
}

// Origin is what the guard is told about where a request comes from. The zero value says nothing. Such a request is
// forwarded if another replica owns its object, unless that object is on its way to this replica.
type Origin struct {
	// Shared says that the object's owner makes the same request by itself, from the same event.
	Shared bool
	// SharedAt, if set, limits Shared and Initial to the requests at that point.
	SharedAt *uint64
	// Listed says that the request stands for an object of an initial list, and Initial that the next owner also has such
	// a list of its own.
	Listed, Initial bool
	// Local says that no cache of this replica is the cause, so the request need not wait for a handoff to it.
	Local bool
	// Only, if set, drops the request unless it lies in these ranges.
	Only *shard.Set
	// Place, if set, may know the point of an object that is not cached.
	Place func(cache.ObjectName) (point uint64, known bool)
}

// place is where an object lies. Unless it is located, the point is only the hash of its name.
type place struct {
	point   uint64
	located bool
}

// request is an unserved Request.
type request struct {
	place
	shared, initial, local bool
	// backoff is set if the delay is for a rate limiter to decide, and is not known here.
	backoff bool
	// queued is set once the request is in the queue, and gained if it is there because some replica gained a range.
	queued, gained bool
	// presumed is set if the guard has only found the item in the queue, and has not seen the request.
	presumed bool
	priority int
	// due is when the request was made, if it has no delay.
	due time.Time
}

// isLoad reports whether the work for a request counts as load. Counting a handoff's work could cause another handoff,
// and a presumed request may be such work: an item that is added just as it leaves the queue comes out a second time.
func (r request) isLoad() bool { return !r.gained && !r.presumed }

// movedTo returns the request at another place. What was known of its old owner says nothing of the new one.
func (r request) movedTo(where place) request {
	if r.located && r.point != where.point {
		r.shared, r.initial = false, false
	}
	r.place = where
	return r
}

// heldRequest waits on a timer of ours and not in the queue. There, the request that a gain makes would take its place,
// and nothing would happen when it is due.
type heldRequest struct {
	request
	timer *time.Timer
}

// join returns the one request that stands for two.
func (r request) join(earlier request) request {
	r.priority, r.queued = max(r.priority, earlier.priority), r.queued || earlier.queued
	r.shared, r.initial = r.shared && earlier.shared, r.initial && earlier.initial
	r.presumed = r.presumed && earlier.presumed
	r.local, r.gained, r.backoff = r.local || earlier.local, r.gained || earlier.gained, r.backoff && earlier.backoff
	// A shared request is kept for a time after it was last made. Any other keeps the earlier of the due times.
	if earlier.due.Before(r.due) && (!r.shared || r.due.After(time.Now())) {
		r.due = earlier.due
	}
	return r
}

// Add puts an item in the queue, parks it, or forwards it.
func (g *Guard[T]) Add(item T, how Request, origin Origin) {
	name := g.config.NameOf(item)
	r := request{
		place: g.locate(item, name, origin.Place), shared: origin.Shared, initial: origin.Initial, local: origin.Local,
		gained: origin.Listed || origin.Initial, backoff: how.Backoff, priority: how.Priority,
		due: time.Now().Add(max(how.Delay, 0)),
	}
	if origin.Only != nil && !origin.Only.Contains(r.point) {
		return
	}
	if origin.SharedAt != nil && *origin.SharedAt != r.point {
		r.shared, r.initial = false, false
	}
	g.route(item, name, r)
}

// byName chooses the replica for a request whose object cannot be found, when the key cannot be computed from a name.
var byName, _ = shard.NewLocator(shard.NamespacedName, "")

// locate finds an item's point: from its name, from the cache, from what the request's origin knows, or from the work
// in flight or an earlier request.
func (g *Guard[T]) locate(item T, name cache.ObjectName, hint func(cache.ObjectName) (uint64, bool)) place {
	if g.config.PointOf != nil {
		return place{g.config.PointOf(name), true}
	}
	point, known := g.config.Locator.PointOfName(name.Namespace, name.Name)
	if !known {
		point, known = g.config.Objects.Point(name)
	}
	if !known && hint != nil {
		point, known = hint(name)
	}
	if known {
		return place{point, true}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if w, admitted := g.working[item]; admitted {
		return place{w.point, true}
	}
	ready, _ := g.ready.Get(item)
	delayed, _ := g.delayed.Get(item)
	for _, earlier := range []place{ready.place, delayed.place} {
		if earlier.located && g.set.Owns(earlier.point) {
			return earlier
		}
	}
	point, _ = byName.PointOfName(name.Namespace, name.Name)
	return place{point: point}
}

// route sends a request to one of its three places.
func (g *Guard[T]) route(item T, name cache.ObjectName, r request) {
	if r.backoff && g.config.Backoff != nil && g.set.Owns(r.point) {
		if due := time.Now().Add(g.config.Backoff(item)); due.Before(r.due) || !r.due.After(time.Now()) {
			r.due = due
		}
		r.backoff = false
	}
	g.mu.Lock()
	how, enqueue := g.routeLocked(item, name, r)
	g.mu.Unlock()
	if enqueue {
		g.config.Enqueue(item, how)
	}
}

// routeLocked leaves it to the caller to enqueue the item. Holding mu, either we see that the range is owned, or the
// request is parked before the gain looks for it.
func (g *Guard[T]) routeLocked(item T, name cache.ObjectName, r request) (how Request, enqueue bool) {
	delay := max(time.Until(r.due), 0)
	owned := g.set.Owns(r.point)
	mustFind := !r.located && g.config.Find != nil
	enqueue = owned && r.located || mustFind && (owned || !r.shared)
	park := r.shared && (r.located || mustFind) || r.located && !r.local && g.set.wants(r.point)
	switch r.queued = enqueue; {
	case g.closed:
	case enqueue && delay > 0:
		if earlier, found := g.delayed.Get(item); found && !earlier.due.After(time.Now()) {
			g.delayed.Delete(item)
			record(&g.ready, item, earlier)
		}
		record(&g.delayed, item, r)
	case enqueue, park && delay == 0:
		r.priority = record(&g.ready, item, r).priority // An earlier request may still be parked.
	case park:
		g.holdLocked(item, name, r)
	case !r.shared:
		g.set.post(g.letterOf(name, r))
	}
	return Request{Delay: delay, Backoff: r.backoff, Priority: r.priority}, enqueue
}

// holdLocked routes a request again when it is due.
func (g *Guard[T]) holdLocked(item T, name cache.ObjectName, r request) {
	if earlier, found := g.held.Get(item); found {
		earlier.timer.Stop()
		r = r.join(earlier.request)
	}
	var timer *time.Timer
	timer = time.AfterFunc(time.Until(r.due), func() {
		g.mu.Lock()
		h, _ := g.held.Get(item)
		current := h.timer == timer
		if current {
			g.held.Delete(item)
		}
		g.mu.Unlock()
		if current {
			g.route(item, name, r)
		}
	})
	g.held.Set(item, heldRequest{r, timer})
}

func (g *Guard[T]) letterOf(name cache.ObjectName, r request) mailbox.Letter {
	l := mailbox.Letter{
		Queue: g.config.Name, Namespace: name.Namespace, Name: name.Name, Point: r.point, Unlocated: !r.located,
		Priority: r.priority, Backoff: r.backoff, Gained: !r.isLoad(),
		Siblings: g.set.siblingsOf(g.describe()),
	}
	if r.due.After(time.Now()) {
		l.Due = r.due
	}
	return l
}

// judge says what this guard would do with a letter for its queue.
func (g *Guard[T]) judge(l mailbox.Letter) mailbox.Verdict {
	if l.Unlocated && g.config.Find == nil {
		point, cached := g.config.Objects.Point(cache.NewObjectName(l.Namespace, l.Name))
		switch {
		case cached && g.set.Owns(point):
			return mailbox.Take
		case g.set.Owns(l.Point):
			return mailbox.Homeless
		}
	} else if g.set.Owns(l.Point) {
		return mailbox.Take
	}
	return mailbox.Leave
}

// receive takes a forwarded request. If its range has been lost since the letter was judged, it is forwarded again.
func (g *Guard[T]) receive(l mailbox.Letter) {
	name := cache.NewObjectName(l.Namespace, l.Name)
	item := g.config.ItemOf(name)
	r := request{
		place: place{l.Point, !l.Unlocated}, local: true, backoff: l.Backoff, gained: l.Gained, priority: l.Priority,
		due: time.Now(),
	}
	if l.Unlocated {
		r.place = g.locate(item, name, nil)
	}
	isDelayed := l.Due.After(r.due)
	if isDelayed {
		r.due = l.Due
	}
	if !isDelayed || l.Backoff {
		g.route(item, name, r)
		return
	}
	g.mu.Lock()
	g.holdLocked(item, name, r)
	g.mu.Unlock()
	if !g.set.Owns(r.point) {
		g.forward(shard.NewSet(shard.Range{First: r.point, Last: r.point}))
	}
}
