package guard

import (
	"context"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// finishTimeout is how long a replica that has ended waits for its last events, and hurryAfter when it asks for them
	// to be held back no more.
	finishTimeout, hurryAfter = 5 * time.Second, 3 * time.Second
	// catchUpTimeout bounds a handover's wait for the cache, which holds the lost ranges meanwhile. The wait for handlers
	// has no bound, since their queues hold the same objects.
	catchUpTimeout = 2 * time.Minute
	// A shared request for another replica's object is parked in case that replica has failed. It is forgotten once the
	// group has had a worker for every range sharedLeases Lease durations later, and after sharedLifetime in any case.
	sharedLeases, sharedLifetime = 2, time.Hour
)

// ranges is where a Set stands in the hash space.
type ranges struct {
	// wanted is what the coordinator last set, and synced the part of it that has been cached in full. cached is wanted,
	// and the ranges that linger while their requests are being forwarded.
	wanted, synced, cached shard.Set
	lingering              []*shard.Set
	// parkedInShard and parkedInWhole are where the requests of an initial list are all still parked; see Gain.
	parkedInShard, parkedInWhole shard.Set
}

func (r *ranges) unpark(set shard.Set) {
	r.parkedInShard, r.parkedInWhole = r.parkedInShard.Difference(set), r.parkedInWhole.Difference(set)
}

func (s *Set) changeRanges(change func(*ranges)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.ranges)
}

func (s *Set) wants(point uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ranges.wanted.Contains(point)
}

func (s *Set) caches(point uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ranges.cached.Contains(point)
}

// Synced is called when the cache holds the ranges in full. From then on this replica may be the only one to hear of a
// deletion there, even before it starts work.
func (s *Set) Synced(set shard.Set) {
	s.changeRanges(func(r *ranges) { r.synced = r.synced.Union(set.Intersect(r.wanted)) })
}

// Gained is called once work in the ranges is admitted. It does not block, and returns the call that fills the queues.
func (s *Set) Gained(set shard.Set) (enqueue func()) {
	gain := Gain{Ranges: set}
	s.changeRanges(func(r *ranges) {
		gain.InShard, gain.InWhole = set.Difference(r.parkedInShard), set.Difference(r.parkedInWhole)
		r.unpark(set)
	})
	return func() {
		for _, g := range s.members() {
			g.gained(gain)
		}
		s.mail.Recheck()
	}
}

// Lost is called once all work in the ranges has ended, and forwards their requests. It returns the call that runs the
// program's hooks.
func (s *Set) Lost(set shard.Set) (release func()) {
	var releases []func()
	for _, g := range s.members() {
		releases = append(releases, g.lost(set))
	}
	return func() {
		for _, release := range releases {
			release()
		}
	}
}

// SetRanges gives the cache these ranges, and those that are still being handed over. It does not block.
func (s *Set) SetRanges(wanted shard.Set) {
	s.changeRanges(func(r *ranges) {
		dropped, lingering := r.wanted.Difference(wanted), r.synced.Difference(wanted)
		r.wanted, r.synced = wanted, r.synced.Intersect(wanted)
		if !dropped.IsEmpty() && len(s.guards) > 0 {
			r.lingering = append(r.lingering, &lingering)
			s.handing.Go(func() { s.handOver(dropped, &lingering) })
		}
		s.cacheLocked()
	})
}

func (s *Set) cacheLocked() {
	r := &s.ranges
	cached := r.wanted
	for _, lingering := range r.lingering {
		cached = cached.Union(*lingering)
	}
	r.parkedInShard, r.cached = r.parkedInShard.Intersect(cached).Union(cached.Difference(r.cached)), cached
	s.cache.SetRanges(cached)
}

// handOver forwards the requests in dropped ranges, and keeps those that were synced cached until no more can come. The
// next owner never hears of an object that was deleted before it listed the range. That deletion may still be on its
// way to our cache, or from there to a queue.
func (s *Set) handOver(dropped shard.Set, lingering *shard.Set) {
	s.forward(dropped)
	if !lingering.IsEmpty() {
		ctx, cancel := context.WithTimeout(s.ctx, catchUpTimeout)
		defer cancel()
		if err := s.catchUp(ctx, *lingering); err != nil {
			s.logger().Error(err, "A watch is far behind; objects deleted just before a handoff may get no reconcile")
		}
		s.forward(dropped)
		s.awaitHandlers()
		s.forward(dropped)
	}
	s.changeRanges(func(r *ranges) {
		r.lingering = slices.DeleteFunc(r.lingering, func(other *shard.Set) bool { return other == lingering })
		s.cacheLocked()
	})
	s.handed.Notify()
}

// AwaitHandovers returns once the cache has been told to let go of all ranges that are not wanted.
func (s *Set) AwaitHandovers(ctx context.Context) error {
	for {
		handed, lingers := s.handed.Next(), false
		s.changeRanges(func(r *ranges) { lingers = !r.cached.Equal(r.wanted) })
		if !lingers {
			return nil
		}
		select {
		case <-handed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// forward leaves out the ranges that are wanted again.
func (s *Set) forward(set shard.Set) {
	s.changeRanges(func(r *ranges) {
		set = set.Difference(r.wanted)
		r.unpark(set)
	})
	for _, g := range s.members() {
		g.forward(set)
	}
}

func (s *Set) catchUp(ctx context.Context, set shard.Set) error {
	if s.host != nil {
		return s.host.CatchUpForHandover(ctx)
	}
	return s.cache.CatchUp(ctx, set)
}

func (s *Set) awaitHandlers() {
	cache, canWait := s.cache.(interface{ WaitForHandlers(context.Context) error })
	if !canWait {
		return
	}
	if err := cache.WaitForHandlers(s.ctx); err != nil {
		s.logger().Error(err, "An event handler is behind at shutdown; objects that were just deleted may get no reconcile")
	}
}

// Sweep forgets the shared requests that their owners have had time to serve. coveredAt is when every range was last
// known to have a worker.
func (s *Set) Sweep(coveredAt time.Time, leaseDuration time.Duration) {
	before := coveredAt.Add(-sharedLeases * leaseDuration)
	if oldest := time.Now().Add(-sharedLifetime); before.Before(oldest) {
		before = oldest
	}
	if before.Before(s.madeAt) {
		return
	}
	s.changeRanges(func(r *ranges) { r.parkedInWhole = r.parkedInWhole.Intersect(r.cached) })
	for _, g := range s.members() {
		g.forget(before)
	}
}
