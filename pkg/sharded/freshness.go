package sharded

import "github.com/kubeshard/kubeshard/pkg/shard"

// An epoch is a logical time, which advances each time the replica starts to catch up on gained ranges. A range of a
// cache is fresh as of an epoch if it shows every write that finished before the epoch began. A reconcile must see what
// its object's previous owner wrote, so it may read only what is fresh as of the epoch in which the object was gained.
type epoch uint64

// freshness records the latest epoch as of which each range is fresh. A range is dropped when it stops being cached.
// Its methods return a new value, so a reader needs no lock.
type freshness []span

type span struct {
	ranges shard.Set
	asOf   epoch
}

// with returns a copy in which the ranges are fresh as of an epoch, unless they are already fresher.
func (f freshness) with(ranges shard.Set, asOf epoch) freshness {
	ranges = ranges.Union(f.since(asOf).Difference(f.since(asOf + 1))).Difference(f.since(asOf + 1))
	result := f.within(shard.All().Difference(ranges))
	if ranges.IsEmpty() {
		return result
	}
	return append(result, span{ranges, asOf})
}

// within returns a copy that is limited to the ranges.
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

// A region is the part of the hash space that holds every object a read could return: one point, or all of it.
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
