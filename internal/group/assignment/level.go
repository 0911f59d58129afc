package assignment

import (
	"cmp"
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/slots"
)

// tolerance is how far a share of slots may be from the mean, as a fraction of it. The slack lets most members keep
// their shares when one joins or leaves.
const tolerance = 0.08

// No packing leaves a share of slots beyond these multiples of the mean, by more than one slot.
const leastEven, mostEven = 0.85, 1.1

// isUneven reports whether shares of slots need packing although the members have not changed. That happens when they
// start from the claims, because the plan was lost during a handoff. A bin's bound lowers what is due to it, as it does
// in the packing.
func isUneven(bins []*bin, total float64) bool {
	const slot = 1.0 / slots.Count
	limited := make([]*bin, len(bins))
	for i, b := range bins {
		limited[i] = new(*b)
	}
	limitWeights(limited, total)
	weights := weightOf(limited)
	return slices.ContainsFunc(limited, func(b *bin) bool {
		share, due := b.share.Fraction(), b.weight/weights
		return share < leastEven*due-slot || share > mostEven*due+slot
	})
}

func weightOf(bins []*bin) (sum float64) {
	for _, b := range bins {
		sum += b.weight
	}
	return sum
}

func compareRatios(a, ofA, b, ofB float64) int { return cmp.Compare(a/ofA, b/ofB) }

func byFill(x, y *bin) int { return cmp.Compare(x.fill(), y.fill()) }

// levelOut moves pieces from the fullest bin to the emptiest while either is beyond the tolerance. It is for loads that
// are known exactly. Measured ones must first stay too high for a while.
func (k *packing) levelOut() {
	open := slices.DeleteFunc(slices.Clone(k.bins), func(b *bin) bool { return b.full })
	for len(open) > 0 {
		from, to := slices.MaxFunc(k.bins, byFill), slices.MinFunc(open, byFill)
		if from.fill() <= (1+tolerance)*k.level && to.fill() >= (1-tolerance)*k.level || byFill(from, to) == 0 {
			return
		}
		moved := false
		for _, p := range k.sheddingOrder(from) {
			isEven := moved && (from.fill() <= k.level || to.fill() >= k.level)
			if isEven || !to.takes(p) || (to.load+1.5*p.load)/to.weight > from.fill() {
				break
			}
			k.give(p, to)
			moved = true
		}
		if !moved {
			return
		}
	}
}
