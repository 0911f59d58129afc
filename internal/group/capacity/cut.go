package capacity

import (
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// firstPart returns about that part of some ranges, from their start. It goes by the objects of the namespaces that the
// survey has there, and by hash if it has none. It returns all the ranges only if the part is 1 or they are one key
// value.
func firstPart(ranges shard.Set, part float64, survey load.Survey) shard.Set {
	points := survey.Points(ranges)
	if _, isOne := onlyKey(ranges, survey); isOne || part >= 1 {
		return ranges
	}
	end := cutByHash(ranges, part)
	if len(points) > 0 {
		end = cutByObjects(points, part, survey)
	}
	return ranges.Intersect(shard.NewSet(shard.Range{Last: end - 1}))
}

// onlyKey returns the point of the one key value in some ranges, if there is known to be no other.
func onlyKey(ranges shard.Set, survey load.Survey) (point uint64, found bool) {
	if points := survey.Points(ranges); len(points) == 1 {
		return points[0], true
	}
	all := ranges.Ranges()
	if len(all) == 1 && all[0].First == all[0].Last {
		return all[0].First, true
	}
	return 0, false
}

// cutByObjects returns a point that has at least one of the points before it, and one at or after it.
func cutByObjects(points []uint64, part float64, survey load.Survey) uint64 {
	wanted := 0.0
	for _, point := range points {
		wanted += part * survey[point].Objects
	}
	i := 1
	for wanted -= survey[points[0]].Objects; i < len(points)-1 && survey[points[i]].Objects <= wanted; i++ {
		wanted -= survey[points[i]].Objects
	}
	return load.RoundestAfter(points[i-1], points[i])
}

// cutByHash returns a point that has some of the ranges on each side. It is a round one, so that slots stay whole for
// as long as they can.
func cutByHash(ranges shard.Set, part float64) uint64 {
	all, wanted := ranges.Ranges(), part*ranges.Fraction()
	for i, r := range all {
		size := shard.NewSet(r).Fraction()
		switch {
		case size < wanted && i < len(all)-1:
			wanted -= size
		case i > 0 && (wanted < size/4 || r.First == r.Last):
			return r.First
		case i < len(all)-1 && (wanted > size*3/4 || r.First == r.Last):
			return all[i+1].First
		default:
			at := func(fraction float64) uint64 { return uint64(min(fraction, 0.9) * float64(r.Last-r.First)) }
			low := r.First + at(wanted/size*3/4)
			return load.RoundestAfter(low, max(low+1, r.First+at(wanted/size*5/4)))
		}
	}
	return 0
}
