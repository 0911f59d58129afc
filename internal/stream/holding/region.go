package holding

import "github.com/kubeshard/kubeshard/pkg/shard"

// A Region is the part of the hash space that holds every object a read could return: one point, or all of it.
type Region struct {
	point   uint64
	located bool
}

// Anywhere is the whole hash space.
var Anywhere = Region{}

// At returns the Region of one point.
func At(point uint64) Region { return Region{point: point, located: true} }

// Ranges returns the region as a set.
func (r Region) Ranges() shard.Set {
	if r.located {
		return shard.NewSet(shard.Range{First: r.point, Last: r.point})
	}
	return shard.All()
}

// IsIn reports whether a set holds all of the region.
func (r Region) IsIn(set shard.Set) bool {
	if r.located {
		return set.Contains(r.point)
	}
	return set.Equal(shard.All())
}
