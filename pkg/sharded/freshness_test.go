package sharded

import (
	"math/rand/v2"
	"testing"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// The model keeps one epoch for each eighth of the hash space.
func TestFreshnessMatchesAModel(t *testing.T) {
	rng, eighths := rand.New(rand.NewPCG(1, 2)), shard.All().Split(8)
	var f freshness
	model := map[int]epoch{}
	for step := range 2000 {
		asOf, forget, ranges := epoch(step/10+rng.IntN(3)), rng.IntN(4) == 0, shard.None()
		for i, eighth := range eighths {
			switch chosen := rng.IntN(3) > 0; {
			case chosen && !forget:
				model[i] = max(model[i], asOf)
				fallthrough
			case chosen:
				ranges = ranges.Union(eighth)
			case forget:
				delete(model, i)
			}
		}
		if forget {
			f = f.within(ranges)
		} else {
			f = f.with(ranges, asOf)
		}
		everywhere := true
		for i, eighth := range eighths {
			fresh, cached := model[i]
			want := cached && fresh >= asOf
			everywhere = everywhere && want
			if got := f.covers(at(eighth.Ranges()[0].Last), asOf); got != want {
				t.Fatalf("step %d: eighth %d is fresh as of %d: got %v", step, i, asOf, got)
			}
		}
		if f.covers(anywhere, asOf) != everywhere || len(f) > len(eighths) {
			t.Fatalf("step %d: %v is not %v", step, f, model)
		}
	}
}
