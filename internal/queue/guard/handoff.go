package guard

import (
	"time"

	"github.com/kubeshard/kubeshard/internal/queue/mailbox"
	"github.com/kubeshard/kubeshard/internal/shrink"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Gain is some ranges in which work has just been admitted.
//
// Requests that an initial list made before then have been parked, and are now in the queue. The two subsets say where
// that is not enough, because those requests have been served, forwarded or forgotten since.
type Gain struct {
	Ranges shard.Set
	// InShard is the subset for a cache of the shard, whose initial list for a range comes when it starts to hold that
	// range. InWhole is the subset for a cache of every object, which has had its only initial list.
	InShard, InWhole shard.Set
}

// pending is an unserved request with its item.
type pending[T comparable] struct {
	item T
	request
}

func record[T comparable](into *shrink.Map[T, request], item T, r request) (joined request) {
	if earlier, found := into.Get(item); found {
		r = r.join(earlier)
	}
	into.Set(item, r)
	return r
}

// gained enqueues the requests that were parked in newly owned ranges.
func (g *Guard[T]) gained(gain Gain) {
	g.mu.Lock()
	g.gainedAt = time.Now()
	var parked []pending[T]
	for item, r := range g.ready.All() {
		if gain.Ranges.Contains(r.point) {
			r.gained, r.queued = true, true
			parked = append(parked, pending[T]{item, r})
		}
	}
	for _, p := range parked {
		g.ready.Set(p.item, p.request)
	}
	g.mu.Unlock()
	for _, p := range parked {
		g.config.Enqueue(p.item, Request{Backoff: p.backoff, Priority: p.priority})
	}
	g.config.Gained(gain)
}

// take removes the unserved requests that a function chooses, and returns them.
func (g *Guard[T]) take(chosen func(request) bool) (taken []pending[T]) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, requests := range []*shrink.Map[T, request]{&g.ready, &g.delayed} {
		for item, r := range requests.All() {
			if chosen(r) {
				taken = append(taken, pending[T]{item, r})
				requests.Delete(item)
				if r.queued {
					g.withdrawn.Set(item, struct{}{})
				}
			}
		}
	}
	for item, h := range g.held.All() {
		if chosen(h.request) {
			h.timer.Stop()
			taken = append(taken, pending[T]{item, h.request})
			g.held.Delete(item)
		}
	}
	return taken
}

// handOver forwards the unserved requests in ranges that are not owned, and returns their items. It leaves out a
// request only if the next owner is sure to make an equal one when it gains the range. Unless this replica is just
// releasing the ranges, their owner may have no gain ahead of it.
func (g *Guard[T]) handOver(ranges shard.Set, releasing bool) (items []T) {
	var letters []mailbox.Letter
	for _, p := range g.take(func(r request) bool { return ranges.Contains(r.point) && !g.set.Owns(r.point) }) {
		items = append(items, p.item)
		name := g.config.NameOf(p.item)
		comesAgain := p.initial || (releasing || p.shared) && g.config.ComesAgain != nil && g.config.ComesAgain(name)
		if !comesAgain || p.backoff || p.due.After(time.Now()) {
			letters = append(letters, g.letterOf(name, p.request))
		}
	}
	g.set.post(letters...)
	return items
}

func (g *Guard[T]) forward(ranges shard.Set) { g.handOver(ranges, false) }

// lost forwards what is unserved in ranges, and returns the call that tells the program.
func (g *Guard[T]) lost(ranges shard.Set) (release func()) {
	unserved := g.handOver(ranges, true)
	return func() {
		for _, item := range unserved {
			g.config.Forget(item)
		}
		g.config.Released(ranges, unserved)
	}
}

// forget drops the shared requests for other replicas' objects that were due before a time.
func (g *Guard[T]) forget(before time.Time) {
	g.take(func(r request) bool { return r.shared && r.due.Before(before) && !g.set.caches(r.point) })
}
