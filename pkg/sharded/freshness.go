package sharded

import "github.com/kubeshard/kubeshard/pkg/shard"

// An epoch counts the handoffs to this replica. A reconcile must see every write that
// finished before its object was gained, so it may read only what is fresh as of that epoch.
type epoch uint64

// freshness records, for ranges that have been cached without a break, the epoch as of which they
// are known to show every write. Its methods return a new value, so a reader needs no lock.
type freshness []span

type span struct {
	ranges shard.Set
	asOf   epoch
}

// with adds that the ranges are fresh as of an epoch.
func (f freshness) with(ranges shard.Set, asOf epoch) freshness {
	ranges = ranges.Union(f.since(asOf).Difference(f.since(asOf + 1))).Difference(f.since(asOf + 1))
	result := f.within(shard.All().Difference(ranges))
	if ranges.IsEmpty() {
		return result
	}
	return append(result, span{ranges, asOf})
}

// within forgets all but the ranges.
func (f freshness) within(ranges shard.Set) (result freshness) {
	for _, s := range f {
		if kept := s.ranges.Intersect(ranges); !kept.IsEmpty() {
			result = append(result, span{kept, s.asOf})
		}
	}
	return result
}

// since returns the ranges that are fresh as of an epoch or a later one.
func (f freshness) since(asOf epoch) (ranges shard.Set) {
	for _, s := range f {
		if s.asOf >= asOf {
			ranges = ranges.Union(s.ranges)
		}
	}
	return ranges
}

// at returns the epoch of a point, or false if it is not cached.
func (f freshness) at(point uint64) (epoch, bool) {
	for _, s := range f {
		if s.ranges.Contains(point) {
			return s.asOf, true
		}
	}
	return 0, false
}

// A region is where all the objects lie that a read could return: at one point, or anywhere.
type region struct {
	point   uint64
	located bool
}

var anywhere = region{}

func at(point uint64) region { return region{point: point, located: true} }

func (f freshness) covers(r region, needed epoch) bool {
	if !r.located {
		return f.since(needed).Equal(shard.All())
	}
	asOf, cached := f.at(r.point)
	return cached && asOf >= needed
}
