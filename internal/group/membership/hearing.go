package membership

import (
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// These keep Unwatched within the room that a bulletin has beside its orders.
const maxUnwatchedEntries, maxUnwatchedRanges = 500, 400

// AllWatches stands for every watch in an Unwatched that would otherwise be too large.
const AllWatches = "*"

// HasLapse reports whether the events of some planned range may be reaching no replica. A member claims a range once
// its cache follows it, and a planned handoff never leaves one unclaimed. A shortage does not count until it ends.
func (c *Snapshot) HasLapse() bool {
	var planned, claimed []shard.Range
	for name, share := range c.Planned() {
		planned = append(planned, share.Slots.Ranges()...)
		switch p := c.Peers[name]; {
		case c.Members[name] != nil:
			claimed = append(claimed, p.Record.Claims.Ranges()...)
		case p == nil || !p.Record.Claims.IsEmpty():
			return true // It has died. Another may have claimed its ranges since, but too late for some events.
		}
	}
	return !shard.NewSet(claimed...).Covers(shard.NewSet(planned...).Difference(c.Shortage().Ranges.Set))
}

// Unwatched returns, for each watch that some member has, the shares and the claims of the members that lack it.
func (c *Snapshot) Unwatched() leases.Unwatched {
	havers := map[string]int{}
	for _, p := range c.Members {
		for _, watch := range p.Record.Watches {
			havers[watch]++
		}
	}
	unwatched, size := leases.Unwatched{}, 0
	for watch, count := range havers {
		if count == len(c.Members) {
			continue
		}
		var ranges []shard.Range
		for name, p := range c.Members {
			if _, has := slices.BinarySearch(p.Record.Watches, watch); !has {
				ranges = append(ranges, c.Planned()[name].Slots.Union(p.Record.Claims.Set).Ranges()...)
			}
		}
		if set := shard.NewSet(ranges...); !set.IsEmpty() {
			unwatched[watch], size = leases.Ranges{Set: set}, size+len(set.Ranges())
		}
	}
	switch everything := (leases.Ranges{Set: shard.All()}); {
	case len(unwatched) > maxUnwatchedEntries:
		return leases.Unwatched{AllWatches: everything}
	case size > maxUnwatchedRanges:
		for watch := range unwatched {
			unwatched[watch] = everything
		}
	}
	return unwatched
}
