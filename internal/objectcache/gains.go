package objectcache

import "github.com/kubeshard/kubeshard/pkg/shard"

// An epoch is a logical time, which advances each time the replica starts to catch up on gained ranges. An informer is
// caught up with an epoch if it shows every write that finished before the epoch began. A reconcile must see what its
// object's previous owner wrote, so its reads wait for the epoch in which the object was gained, and for no later one.
type epoch uint64

// tick begins an epoch.
func (c *Cache) tick() epoch { return epoch(c.clock.Add(1)) }

// gains records the epoch in which each range was last gained. Its methods return a new value, so a reader needs no
// lock.
type gains []gain

type gain struct {
	ranges shard.Set
	in     epoch
}

func (g gains) with(ranges shard.Set, in epoch) (result gains) {
	for _, earlier := range g {
		if earlier.in > in {
			ranges = ranges.Difference(earlier.ranges)
		}
	}
	for _, earlier := range g {
		if kept := earlier.ranges.Difference(ranges); !kept.IsEmpty() {
			result = append(result, gain{kept, earlier.in})
		}
	}
	return append(result, gain{ranges, in})
}

func (g gains) at(point uint64) epoch {
	for _, each := range g {
		if each.ranges.Contains(point) {
			return each.in
		}
	}
	return 0
}
