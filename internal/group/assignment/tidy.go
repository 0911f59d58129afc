package assignment

import (
	"cmp"
	"slices"
)

// A member should have no more than maxRuns ranges, since each lengthens its selector. The group should have few more
// than three for each member, for the sake of the plan's size.
const maxRuns, runsForEach, spareRuns = 40, 3, 256

// A run is the neighbouring pieces of one bin, by their indexes.
type run struct {
	first, last int
	load        float64
}

// tidy merges the lightest ranges into their neighbours while there are too many for a plan, or for a selector.
func (k *packing) tidy() {
	var runs []run
	count := map[*bin]int{}
	for i, p := range k.pieces {
		if i == 0 || p.bin != k.pieces[i-1].bin {
			runs = append(runs, run{first: i})
			count[p.bin]++
		}
		runs[len(runs)-1].last = i
		runs[len(runs)-1].load += p.load
	}
	excess := len(runs) - runsForEach*len(k.bins) - spareRuns
	if k.bySlot {
		excess = 0 // There are not enough slots to fill a plan.
	}
	slices.SortStableFunc(runs, func(x, y run) int { return cmp.Compare(x.load, y.load) })
	for _, r := range runs {
		from := k.pieces[r.first].bin
		if from == nil || excess <= 0 && count[from] <= maxRuns || !k.canSpare(from, r.load) {
			continue
		}
		for _, to := range k.neighbours(r.first, r.last) {
			if to != from && to.noRoom.IsEmpty() && to.load+r.load <= min(overloaded*k.level*to.weight, to.limit()) {
				for _, p := range k.pieces[r.first : r.last+1] {
					k.give(p, to)
				}
				excess--
				count[from]--
				break
			}
		}
	}
}

func (k *packing) canSpare(b *bin, load float64) bool {
	return load < b.load/4 && (!k.bySlot || b.load-load >= (1-tolerance)*k.level*b.weight)
}
