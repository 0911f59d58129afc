package shard

import (
	"fmt"
	"math/big"
	"slices"
	"strings"

	"github.com/kubeshard/kubeshard/internal/keyspace"
)

// Range is the points from First to Last, both included.
type Range struct{ First, Last uint64 }

// Set is an immutable set of points. The zero value is empty.
type Set struct{ ranges keyspace.Set }

// None returns the empty set: a replica that owns nothing.
func None() Set { return Set{} }

// All returns the whole hash space.
func All() Set { return Set{keyspace.Set{keyspace.Whole}} }

// Of divides the hash space into count equal shards, and returns the one at index. Indexes start at zero.
func Of(index, count int) (Set, error) {
	if count < 1 {
		return Set{}, fmt.Errorf("the number of shards must be at least 1, not %d", count)
	}
	if index < 0 || index >= count {
		return Set{}, fmt.Errorf("there is no shard %d of %d: shards count from 0 to %d", index, count, count-1)
	}
	return Set{keyspace.Set{keyspace.Shard(uint64(index), uint64(count))}}, nil
}

// NewSet returns the union of the ranges. A range with First > Last holds no point.
func NewSet(ranges ...Range) Set {
	valid := make([]keyspace.Range, 0, len(ranges))
	for _, r := range ranges {
		if r.First <= r.Last {
			valid = append(valid, keyspace.Range(r))
		}
	}
	return Set{keyspace.NewSet(valid...)}
}

// Ranges returns the fewest ranges that make up the set, in ascending order.
func (s Set) Ranges() []Range {
	ranges := make([]Range, len(s.ranges))
	for i, r := range s.ranges {
		ranges[i] = Range(r)
	}
	return ranges
}

// IsEmpty reports whether the set holds no point.
func (s Set) IsEmpty() bool { return len(s.ranges) == 0 }

// Equal reports whether both sets hold the same points.
func (s Set) Equal(other Set) bool { return slices.Equal(s.ranges, other.ranges) }

// Contains reports whether the set holds the point.
func (s Set) Contains(point uint64) bool { return s.ranges.Contains(point) }

// Covers reports whether the set holds every point of other.
func (s Set) Covers(other Set) bool { return other.Difference(s).IsEmpty() }

// Fraction returns the set's share of the hash space, from 0 to 1.
func (s Set) Fraction() float64 { return s.ranges.Fraction() }

// Union returns the points that are in either set.
func (s Set) Union(other Set) Set { return Set{s.ranges.Union(other.ranges)} }

// Intersect returns the points that are in both sets.
func (s Set) Intersect(other Set) Set { return Set{s.ranges.Intersect(other.ranges)} }

// Difference returns the points of s that are not in other.
func (s Set) Difference(other Set) Set { return Set{s.ranges.Difference(other.ranges)} }

// Split cuts the set into n parts of equal size, in ascending order. It returns none if n < 1.
// All().Split(n)[i] is the same as Of(i, n).
func (s Set) Split(n int) []Set {
	size := func(r keyspace.Range) *big.Int {
		width := new(big.Int).SetUint64(r.Last - r.First)
		return width.Add(width, big.NewInt(1))
	}
	total, taken := new(big.Int), new(big.Int)
	for _, r := range s.ranges {
		total.Add(total, size(r))
	}
	parts, rest := make([]Set, max(n, 0)), slices.Clone(s.ranges)
	for i := range parts {
		end := new(big.Int).Mul(total, big.NewInt(int64(i+1)))
		for end.Div(end, big.NewInt(int64(n))); taken.Cmp(end) < 0; {
			piece := rest[0]
			if missing := new(big.Int).Sub(end, taken); missing.Cmp(size(piece)) < 0 {
				piece.Last = piece.First + missing.Uint64() - 1
				rest[0].First = piece.Last + 1
			} else {
				rest = rest[1:]
			}
			parts[i].ranges = append(parts[i].ranges, piece)
			taken.Add(taken, size(piece))
		}
	}
	return parts
}

// String describes the set for people.
func (s Set) String() string {
	if s.IsEmpty() {
		return "none"
	}
	parts := make([]string, len(s.ranges))
	for i, r := range s.ranges {
		start, end := r.Bounds()
		parts[i] = "[" + start + ", " + end + ")"
	}
	return strings.Join(parts, " ")
}
