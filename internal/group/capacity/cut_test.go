package capacity

import (
	"math/rand/v2"
	"testing"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A search for what does not fit ends only if each cut leaves something on both sides.
func TestCutsLeadToOneKeyValue(t *testing.T) {
	for seed := range uint64(500) {
		random, survey := rand.New(rand.NewPCG(seed, 0)), load.Survey{}
		var ranges []shard.Range
		for range 1 + random.IntN(5) {
			first := random.Uint64() >> random.IntN(64)
			ranges = append(ranges, shard.Range{First: first, Last: first + ^first>>random.IntN(65)})
			for range random.IntN(3) * int(seed%2) {
				survey.Add(first+random.Uint64N(4), "namespace")
			}
		}
		set := shard.NewSet(ranges...)
		for cuts := 0; ; cuts++ {
			if _, isOne := onlyKey(set, survey); isOne {
				break
			}
			part := firstPart(set, []float64{0.5, 0.75, 1.0 / 32}[cuts%3], survey)
			if part.IsEmpty() || part.Equal(set) || cuts > 400 {
				t.Fatalf("seed %d: cut %d of %v gives %v", seed, cuts, set, part)
			}
			set = []shard.Set{part, set.Difference(part)}[random.IntN(2)]
		}
	}
}

func TestCutsFollowObjectsAndKeepSlotsWhole(t *testing.T) {
	survey := load.Survey{}
	for point := range uint64(100) {
		survey.Add(1<<40+point, "namespace")
	}
	if got := len(survey.Points(firstPart(shard.All(), 0.5, survey))); got != 50 {
		t.Errorf("the first half has %d of 100 namespaces that lie side by side", got)
	}
	third := shard.NewSet(shard.Range{First: 1365 << 52, Last: 2731<<52 - 1})
	half := firstPart(third, 0.5, nil)
	ratio := half.Fraction() / third.Fraction()
	if ratio < 0.37 || ratio > 0.63 || !(leases.Ranges{Set: half}).IsWholeSlots() {
		t.Errorf("half of %v is %v", third, half)
	}
}
