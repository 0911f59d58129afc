package assignment

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/kubeshard/kubeshard/internal/group/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// byHash divides all slots among members that start from these shares.
func byHash(current []slots.Set) (next []slots.Set) {
	var bins []*bin
	for _, set := range current {
		bins = append(bins, &bin{weight: 1, share: set.Ranges(), settled: true})
	}
	pack(bins, shard.All(), newLoadMap(nil), true)
	for _, b := range bins {
		next = append(next, slots.Touching(b.share))
	}
	return next
}

// extremes holds the worst values of a simulation.
type extremes struct {
	largest, smallest, moved float64
	runs                     int
}

// change applies one join (leaver < 0) or leave.
func (e *extremes) change(t *testing.T, sets []slots.Set, leaver int) []slots.Set {
	least := float64(slots.Count) / float64(len(sets)+1)
	if leaver < 0 {
		sets = append(sets, slots.Set{})
	} else {
		least = float64(sets[leaver].Len())
		sets = slices.Delete(sets, leaver, leaver+1)
	}
	next := byHash(sets)
	var all slots.Set
	moved, total, mean := 0, 0, float64(slots.Count)/float64(len(next))
	for i, set := range next {
		all, total, moved = all.Or(set), total+set.Len(), moved+set.Minus(sets[i]).Len()
		e.largest, e.smallest, e.runs = max(e.largest, float64(set.Len())/mean), min(e.smallest,
			float64(set.Len())/mean), max(e.runs, len(set.Runs()))
	}
	if all.Len() != slots.Count || total != slots.Count {
		t.Fatalf("%d members hold %d slots, %d of them distinct", len(next), total, all.Len())
	}
	e.moved = max(e.moved, float64(moved)/least)
	return next
}

func TestAssignmentThroughJoinsAndLeaves(t *testing.T) {
	worst := extremes{smallest: math.Inf(1)}
	changes := 1000
	if testing.Short() {
		changes = 50
	}
	// Each walk heads for each of its sizes in turn, straying one step in four.
	for seed, sizes := range [][]int{{256, 1}, {256, 256}, {70, 50}, {128, 20}, {12, 2}} {
		rng, sets, leg := rand.New(rand.NewPCG(uint64(seed), 1)), byHash([]slots.Set{{}}), 0
		for range changes {
			if len(sets) == sizes[leg%2] {
				leg++
			}
			grow := len(sets) < sizes[leg%2] != (rng.IntN(4) == 0)
			if len(sets) == 1 || grow && len(sets) < 256 {
				sets = worst.change(t, sets, -1)
			} else {
				sets = worst.change(t, sets, rng.IntN(len(sets)))
			}
		}
	}
	t.Logf("%+v", worst)
	if worst.largest > 1.1 || worst.smallest < 0.85 || worst.moved > 1.5 || worst.runs > 64 {
		t.Error("the limits are shares from 0.85 to 1.1 of the mean, 1.5 times the least movement, and 64 runs")
	}
}

func TestRollingRestartMovesOneShareAtATime(t *testing.T) {
	for _, n := range []int{1, 3, 20, 100} {
		worst, sets := extremes{}, byHash(make([]slots.Set, n))
		for range n {
			sets = worst.change(t, worst.change(t, sets, -1), 0)
		}
		if worst.moved > 1.5 || worst.runs > 64 {
			t.Errorf("%d replicas: %+v", n, worst)
		}
		// Without a surge, the newcomer takes the leaver's place and nobody else is disturbed much.
		replaced := append([]slots.Set{{}}, sets[1:]...)
		if got := byHash(replaced)[0]; got.And(sets[0]).Len() < min(sets[0].Len(), slots.Count/n) {
			t.Errorf("%d replicas: the newcomer got %d of the leaver's %d slots", n, got.And(sets[0]).Len(), sets[0].Len())
		}
	}
}

func TestMoreMembersThanSlots(t *testing.T) {
	total := 0
	for _, set := range byHash(make([]slots.Set, slots.Count+5)) {
		total += set.Len()
	}
	if total != slots.Count {
		t.Errorf("%d slots are assigned", total)
	}
}

func TestBoundedMemberWithASinglePointGetsAPlan(t *testing.T) {
	only := &bin{weight: 1, settled: true, most: 0.3, share: shard.NewSet(shard.Range{First: 1 << 63, Last: 1 << 63})}
	pack([]*bin{only}, shard.All(), newLoadMap(nil), true)
	if got := only.share.Fraction(); got < 0.27 || got > 0.3 {
		t.Errorf("it has %v", got)
	}
}
