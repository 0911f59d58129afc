package objectcache

import (
	"math/rand/v2"
	"testing"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

func TestGainsMatchAModel(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	var g gains
	var model [16]epoch
	for step := range 500 {
		first := rng.Uint64N(16)
		last := first + rng.Uint64N(16-first)
		in := epoch(step + rng.IntN(5)) // A catch-up may end after a later one.
		g = g.with(shard.NewSet(shard.Range{First: first, Last: last}), in)
		for point := range model {
			if uint64(point) >= first && uint64(point) <= last {
				model[point] = max(model[point], in)
			}
			if got := g.at(uint64(point)); got != model[point] || len(g) > len(model)+1 {
				t.Fatalf("step %d: point %d has the epoch %d, want %d; %d entries", step, point, got, model[point], len(g))
			}
		}
	}
}
