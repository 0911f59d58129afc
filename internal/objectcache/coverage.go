package objectcache

import (
	"fmt"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/membership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// coverDelay is how long another replica may lack a watch before this one covers its share. A watch that reconciles
	// add is soon everywhere.
	coverDelay = 10 * time.Second
	// maxWatchDigests bounds the digests of one controller and one store. A program may add a watch in every reconcile.
	maxWatchDigests = 32
)

// coverage is for a store's watches that other replicas may lack, such as one that was added at run time. A replica
// that has such a watch holds the shares of those that lack it, and hears their events in their place.
type coverage struct {
	// watches has a digest for each: of the form, of the controller, and of how many of those came before.
	watches []string
	counts  map[string]int
	// own is the replica's ranges, and unwatched the shares of those that lack a watch. overdue is the part of that which
	// has been so for coverDelay, and waiting the part that is on its way there.
	own, unwatched, overdue, waiting shard.Set
}

// noteWatch counts one more watch that other replicas may lack.
func (s *Store) noteWatch(controller string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := &s.coverage
	if len(c.watches) == 0 {
		c.counts = map[string]int{}
	}
	digestOf := func(count int) string { return leases.Digest(fmt.Sprint(s.form, controller, count)) }
	c.counts[controller]++
	count := c.counts[controller]
	if count > maxWatchDigests {
		c.watches[slices.Index(c.watches, digestOf(count-1))] = digestOf(count)
	} else {
		c.watches = append(c.watches, digestOf(count))
	}
}

func (s *Store) setRanges(own shard.Set, unwatched leases.Unwatched) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := &s.coverage
	c.own, c.unwatched = own, shard.None()
	for _, watch := range c.watches {
		c.unwatched = c.unwatched.Union(unwatched[watch].Set).Union(unwatched[membership.AllWatches].Set)
	}
	s.coverLocked()
}

// coverLocked keeps an unwatched range that is covered already, so that a handoff to a replica without the watch leaves
// no gap.
func (s *Store) coverLocked() {
	c := &s.coverage
	c.overdue = c.overdue.Intersect(c.unwatched)
	covered := s.holding.State().Covered.Intersect(c.unwatched).Union(c.overdue).Union(c.own)
	s.holding.SetRanges(c.own, covered)
	if waiting := c.unwatched.Difference(covered); !waiting.IsEmpty() && c.waiting.IsEmpty() {
		c.waiting = waiting
		time.AfterFunc(coverDelay, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			c.overdue, c.waiting = c.overdue.Union(c.waiting), shard.None()
			s.coverLocked()
		})
	}
}

// Watches is a method of guard.Host.
func (c *Cache) Watches() (digests []string) {
	for _, s := range c.Stores() {
		s.mu.Lock()
		digests = append(digests, s.coverage.watches...)
		s.mu.Unlock()
	}
	slices.Sort(digests)
	return slices.Compact(digests)
}

// SetUnwatched is a method of guard.Host.
func (c *Cache) SetUnwatched(unwatched leases.Unwatched) {
	c.changeRanges(func() { c.unwatched = unwatched })
}

// SetRanges implements coordinator.Cache.
func (c *Cache) SetRanges(ranges shard.Set) { c.changeRanges(func() { c.ranges = ranges }) }

func (c *Cache) changeRanges(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	for _, s := range c.stores {
		if s.Kind != nil {
			s.setRanges(c.ranges, c.unwatched)
		}
	}
}
