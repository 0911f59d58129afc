package assignment

import (
	"math"
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// While a group gathers, no share grows beyond gatherShare times what it was when all were there.
const gatherShare = 1.75

func countHolders(plan leases.Plan) (n int) {
	for _, share := range plan.Members {
		if !share.Slots.IsEmpty() || share.Standby == NoKeys || share.Standby == isFull {
			n++
		}
	}
	return n
}

// size returns how many holders the group should have soon. Nothing tells a planner whether replicas that have stopped
// will be replaced. So it keeps the former size for a while after the first has gone, and after each that arrives.
// Those that crashed have been waited for already, until they expired.
func (p *planning) size(holders int) int {
	size, before := p.previous.Size, countHolders(p.previous)
	for name, share := range p.Planned() {
		if !p.Present[name] && !p.Ended[name] && !share.Slots.IsEmpty() && !p.afterOutage {
			size, before = size-1, before-1
		}
	}
	if !p.HasPlan() { // Those of a new group that are still starting are on their way too.
		size, before = len(slices.DeleteFunc(slices.Clone(p.seats), func(s *seat) bool { return s.is(leases.Stopping) })), 0
	}
	if holders > before || holders < size && before >= size {
		p.Memory.GatherFor = 2 * p.LeaseDuration / 3
	}
	switch {
	case holders == 0:
	case holders >= size || p.Memory.GatherFor == 0 || p.Hasty:
		size, p.Memory.GatherFor = holders, 0
	}
	p.gathering = holders > 0 && holders < size-1
	return size
}

func (s *seat) isBounded() bool {
	return s.peer != nil && (s.peer.Record.MaxShare > 0 || s.peer.Record.Full)
}

// bound sets the most load that each bin may have.
func (p *planning) bound(seats []*seat, bins []*bin) {
	loads := p.loads()
	total, heaviest, isGuess := loads.of(shard.All()), 0.0, false
	for _, piece := range loads {
		isGuess = isGuess || piece.guessed
		if piece.oneKey {
			heaviest = max(heaviest, piece.load)
		}
	}
	for i, b := range bins {
		b.most, b.shareLoad = math.Inf(1), loads.of(b.share)
		if p.gathering {
			b.most = max(gatherShare*total/float64(p.expected), b.shareLoad, heaviest)
		}
		if peer := seats[i].peer; peer != nil && peer.Record.MaxShare > 0 {
			b.most = min(b.most, peer.Record.MaxShare*total)
		}
		if isGuess { // That is no ground for taking anything away.
			b.most = max(b.most, b.shareLoad)
		}
	}
}

// exceedsBound allows for noise in the load.
func (b *bin) exceedsBound() bool { return b.shareLoad > full*b.most }

// limitWeights lowers the weights of the bins that cannot take their part of a load, so that the others share the rest
// evenly. If none can, it changes nothing.
func limitWeights(bins []*bin, total float64) {
	bound := func(b *bin) float64 {
		if b.full {
			return b.shareLoad
		}
		return b.limit()
	}
	byBound := slices.SortedStableFunc(slices.Values(bins), func(x, y *bin) int {
		return compareRatios(bound(x), x.weight, bound(y), y.weight)
	})
	weights := weightOf(bins)
	for i, b := range byBound {
		if level := total / weights; bound(b) >= level*b.weight {
			for _, small := range byBound[:i] {
				small.weight = max(bound(small)/level, math.SmallestNonzeroFloat32)
			}
			return
		}
		total, weights = total-bound(b), weights-b.weight
	}
}

// tryTooLarge gives a key value that others have found too large to a member with no share, and nothing else for now.
// It will not fit anywhere if it does not fit there. tryTooLarge returns the other bins, and the space for them.
func (p *planning) tryTooLarge(bins []*bin, space shard.Set) (others []*bin, rest shard.Set) {
	var declined shard.Set
	for _, b := range bins {
		if !b.full {
			declined = declined.Union(b.noRoom)
		}
	}
	if declined.IsEmpty() {
		return bins, space
	}
	untried := declined.Intersect(space).Difference(sharesOf(bins))
	for _, b := range bins {
		if key := untried.Difference(b.noRoom).Ranges(); b.share.IsEmpty() && len(key) > 0 && len(bins) > 1 {
			b.share = shard.NewSet(key[0])
			return slices.DeleteFunc(slices.Clone(bins), func(other *bin) bool { return other == b }), space.Difference(b.share)
		}
	}
	return bins, space
}

// shortage returns the ranges that have no worker for want of room. One stays in it while a member tries it, so that an
// alert does not start over at each try. While the group gathers, what is not placed is only waiting.
func (p *planning) shortage(unplaced shard.Set) shard.Set {
	shortage := p.previous.Shortage.Ranges.Set
	if !p.gathering {
		shortage = shortage.Union(unplaced)
	}
	if shortage.IsEmpty() {
		return shortage
	}
	var worked []shard.Range
	for _, peer := range p.Members {
		worked = append(worked, peer.Record.Claims.Difference(peer.Record.Idle.Set).Ranges()...)
	}
	return shortage.Difference(shard.NewSet(worked...))
}

// isShort reports whether another member would give work to some objects that have none. That is not so for a key value
// that a member with room to spare has declined.
func (p *planning) isShort() bool {
	shortage := p.previous.Shortage.Ranges.Set
	for _, s := range p.seats {
		if shortage.IsEmpty() {
			break
		}
		if s.peer != nil && s.holds() {
			shortage = shortage.Difference(s.Slots.Set)
			if !s.peer.Record.Full {
				shortage = shortage.Difference(s.peer.Record.NoRoom.Set)
			}
		}
	}
	return !shortage.IsEmpty()
}
