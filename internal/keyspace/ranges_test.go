package keyspace

import (
	"math"
	"math/big"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestShardBounds(t *testing.T) {
	for _, n := range []uint64{1, 2, 3, 7, 1000, 1024} {
		var all []Range
		for i := range n {
			r := Shard(i, n)
			want := new(big.Int).Lsh(new(big.Int).SetUint64(i), 64)
			want.Div(want, new(big.Int).SetUint64(n))
			if r.First != want.Uint64() {
				t.Fatalf("shard %d of %d starts at %x, want %x", i, n, r.First, want)
			}
			if i > 0 && all[i-1].Last+1 != r.First {
				t.Fatalf("shard %d of %d does not follow the one before", i, n)
			}
			all = append(all, r)
		}
		if set := NewSet(all...); !slices.Equal(set, Set{Whole}) || set.Fraction() != 1 {
			t.Errorf("%d shards cover %v", n, set)
		}
	}
}

// The points lie at both ends of the hash space, where arithmetic overflows.
func TestSetsAgreeWithPoints(t *testing.T) {
	var points []uint64
	for i := range uint64(8) {
		points = append(points, i, math.MaxUint64-i)
	}
	rng := rand.New(rand.NewPCG(1, 1))
	random := func() (ranges []Range) {
		for range rng.IntN(4) {
			a, b := points[rng.IntN(len(points))], points[rng.IntN(len(points))]
			ranges = append(ranges, Range{min(a, b), max(a, b)})
		}
		return ranges
	}
	in := func(ranges []Range, p uint64) bool {
		return slices.ContainsFunc(ranges, func(r Range) bool { return r.First <= p && p <= r.Last })
	}
	for range 5000 {
		ra, rb := random(), random()
		a, b := NewSet(ra...), NewSet(rb...)
		results := [3]Set{a.Union(b), a.Intersect(b), a.Difference(b)}
		for i, set := range results {
			if !slices.Equal(set, NewSet(set...)) {
				t.Fatalf("operation %d on %v and %v is not in normal form: %v", i, a, b, set)
			}
			for _, p := range points {
				x, y := in(ra, p), in(rb, p)
				if want := [3]bool{x || y, x && y, x && !y}[i]; set.Contains(p) != want {
					t.Fatalf("operation %d on %v and %v: contains %d = %v", i, a, b, p, !want)
				}
			}
		}
	}
}
