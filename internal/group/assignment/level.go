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
// start from the claims, because the plan was lost during a handoff.
func isUneven(bins []*bin) bool {
	const slot = 1.0 / slots.Count
	mean := 1 / float64(len(bins))
	return slices.ContainsFunc(bins, func(b *bin) bool {
		share := b.share.Fraction()
		return share < leastEven*mean-slot || share > mostEven*mean+slot
	})
}

func compareRatios(a, ofA, b, ofB float64) int { return cmp.Compare(a/ofA, b/ofB) }

func byFill(x, y *bin) int { return cmp.Compare(x.fill(), y.fill()) }

// levelOut moves pieces from the fullest bin to the emptiest while either is beyond the tolerance. It is for loads that
// are known exactly. Measured ones must first stay too high for a while.
func (k *packing) levelOut() {
	for {
		from, to := slices.MaxFunc(k.bins, byFill), slices.MinFunc(k.bins, byFill)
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
