package guard

import (
	"context"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// handlerTimeout bounds the wait for event handlers that are behind. At shutdown handOverTimeout does.
const handlerTimeout = time.Minute

// Synced is called when the cache holds the ranges in full. From then on this replica may be the only one to hear of a
// deletion there, even before it starts work.
func (s *Set) Synced(ranges shard.Set) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.synced, s.justLost = s.synced.Union(ranges.Intersect(s.wanted)), s.justLost.Difference(ranges)
}

// Lost is called once all work in the ranges has ended, before SetRanges drops them.
func (s *Set) Lost(ranges shard.Set) {
	for _, g := range s.members() {
		g.release(ranges)
	}
	s.mu.Lock()
	s.justLost = s.justLost.Union(ranges)
	s.mu.Unlock()
	s.handOver(ranges, true)
}

// SetRanges gives the cache these ranges, and those that are still being handed over.
func (s *Set) SetRanges(ranges shard.Set) {
	s.mu.Lock()
	// These ranges were not worked on just now: the handoff was abandoned, or the Lease was lost some time ago.
	idle := s.synced.Difference(ranges).Difference(s.justLost)
	s.synced = s.synced.Intersect(ranges)
	s.mu.Unlock()
	if !idle.IsEmpty() {
		s.handOver(idle, false)
	}
	s.changeRanges(func() { s.wanted = ranges })
}

// handOver keeps ranges cached until their requests have been forwarded. The next owner never hears of an object that
// was deleted before it listed the range. That deletion may still be on its way to our cache, or from there to a queue.
func (s *Set) handOver(ranges shard.Set, wereOwned bool) {
	var forwarders []func()
	for _, g := range s.members() {
		forwarders = append(forwarders, g.forwarder(ranges, wereOwned))
	}
	if len(forwarders) == 0 {
		return
	}
	forward := func() {
		for _, forwardOne := range forwarders {
			forwardOne()
		}
	}
	s.changeRanges(func() { s.lingering = append(s.lingering, &ranges) })
	s.handing.Go(func() {
		ctx, cancel := context.WithTimeout(s.ctx, handOverTimeout)
		defer cancel()
		_ = s.catchUp(ctx, ranges) // If the server cannot be reached, forward what is known.
		forward()
		// The wait below covers only the events so far, so dropping the ranges later needs a handover of its own.
		s.mu.Lock()
		s.justLost = s.justLost.Difference(ranges)
		s.mu.Unlock()
		s.awaitHandlers()
		forward()
		s.changeRanges(func() {
			s.lingering = slices.DeleteFunc(s.lingering, func(r *shard.Set) bool { return r == &ranges })
		})
	})
}

func (s *Set) awaitHandlers() {
	cache, canWait := s.cache.(interface{ WaitForHandlers(context.Context) error })
	if !canWait {
		return
	}
	ctx, cancel := context.WithTimeout(s.ctx, handlerTimeout)
	defer cancel()
	if err := cache.WaitForHandlers(ctx); err != nil {
		s.logger().Error(err, "An event handler is far behind; objects deleted just before a handoff may get no reconcile")
	}
}

func (s *Set) changeRanges(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.cached = s.wanted
	for _, ranges := range s.lingering {
		s.cached = s.cached.Union(*ranges)
	}
	s.cache.SetRanges(s.cached)
}

func (s *Set) isCached(point uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.cached.Contains(point)
}
