package keyspace

import (
	"cmp"
	"math"
	"math/bits"
	"slices"
)

// Range is a part of the hash space. Both ends are included, so that the whole hash space fits.
type Range struct{ First, Last uint64 }

// Whole is the entire line.
var Whole = Range{Last: math.MaxUint64}

// Shard returns the i-th of n equal parts of the hash space, for i < n.
func Shard(i, n uint64) Range {
	start := func(i uint64) uint64 {
		quotient, _ := bits.Div64(i, 0, n)
		return quotient
	}
	if i == n-1 {
		return Range{First: start(i), Last: math.MaxUint64}
	}
	return Range{First: start(i), Last: start(i+1) - 1}
}

// Set is a set of points: ranges in ascending order that neither overlap nor touch.
// No method changes its receiver.
type Set []Range

// NewSet returns the union of the ranges.
func NewSet(ranges ...Range) Set {
	if len(ranges) == 0 {
		return nil
	}
	sorted := slices.Clone(ranges)
	slices.SortFunc(sorted, func(a, b Range) int { return cmp.Compare(a.First, b.First) })
	set := Set(sorted[:0:len(sorted)])
	for _, r := range sorted {
		if n := len(set); n > 0 && (r.First <= set[n-1].Last || r.First-1 == set[n-1].Last) {
			set[n-1].Last = max(set[n-1].Last, r.Last)
		} else {
			set = append(set, r)
		}
	}
	return set
}

// Contains reports whether point is in the set.
func (s Set) Contains(point uint64) bool {
	i, _ := slices.BinarySearchFunc(s, point, func(r Range, point uint64) int { return cmp.Compare(r.Last, point) })
	return i < len(s) && s[i].First <= point
}

// Fraction returns the share of the hash space that the set covers.
func (s Set) Fraction() float64 {
	var points float64
	for _, r := range s {
		points += float64(r.Last-r.First) + 1
	}
	return points / (1 << 64)
}

// Union returns the points that are in either set.
func (s Set) Union(other Set) Set {
	if len(other) == 0 {
		return s
	}
	return NewSet(slices.Concat(s, other)...)
}

// Intersect returns the points that are in both sets.
func (s Set) Intersect(other Set) Set {
	var both Set
	for len(s) > 0 && len(other) > 0 {
		if first, last := max(s[0].First, other[0].First), min(s[0].Last, other[0].Last); first <= last {
			both = append(both, Range{First: first, Last: last})
		}
		if s[0].Last < other[0].Last {
			s = s[1:]
		} else {
			other = other[1:]
		}
	}
	return both
}

// Difference returns the points of s that are not in other.
func (s Set) Difference(other Set) Set {
	if len(s) == 0 || len(other) == 0 {
		return s
	}
	var gaps Set
	next := uint64(0)
	for _, r := range other {
		if r.First > next {
			gaps = append(gaps, Range{First: next, Last: r.First - 1})
		}
		next = r.Last + 1
	}
	if next != 0 {
		gaps = append(gaps, Range{First: next, Last: math.MaxUint64})
	}
	return s.Intersect(gaps)
}
