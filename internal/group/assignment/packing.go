package assignment

import (
	"cmp"
	"math"
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/group/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// These are multiples of the level, which is the load for each unit of weight that every member would have if the load
// were spread evenly.
const (
	// A member gives up load once it has stayed above overloaded. Placement aims to fill none beyond full, which leaves
	// room for noise.
	overloaded, full = 1.08, 1.03
	// A piece with several key values is halved until its load is below fine. A piece above heavy, which cannot be
	// split, is placed before all others.
	fine, heavy = 1.0 / 40, 1.0 / 16
	// A key value above hot gets a member to itself.
	hot = 1.1
)

// moveBudget is the fraction of the total load that one round may move to relieve overloaded members. Moving a single
// heavy key value may exceed it.
const moveBudget = 0.25

// leastGain is the part of a heavy piece's load by which moving it must relieve a member. Otherwise noise would decide
// where it goes, and key values that do not divide evenly would be passed around for ever.
const leastGain = 0.25

// maxPieces bounds how finely load is cut for the sake of a member with a small weight.
const maxPieces = 20000

// A bin is one member of a pool, seen as a container for load in a bin-packing problem.
type bin struct {
	weight  float64
	share   shard.Set
	summary leases.Load
	// sheds is set if the member is to give up its load above the level. settled is set if it may receive what others
	// give up.
	sheds, settled bool
	// noRoom and full are as in the member's Lease. most bounds its load, unless it is zero, and shareLoad is the load
	// of the share that it started from.
	noRoom          shard.Set
	full            bool
	most, shareLoad float64

	load, heavyLoad float64
	pieces          []*placed
}

func (b *bin) fill() float64 { return b.load / b.weight }

func (b *bin) limit() float64 { return cmp.Or(b.most, math.Inf(1)) }

// takes reports whether a piece may be added to the bin. A piece is either all in noRoom or not at all.
func (b *bin) takes(p *placed) bool {
	const rounding = 1 + 1e-9
	return b.load+p.load <= rounding*b.limit() && !b.noRoom.Contains(p.First)
}

type placed struct {
	piece
	bin *bin // nil while it is free
}

func anyPiece(*placed) bool { return true }

// packing is the working state of pack.
type packing struct {
	bins   []*bin
	pieces []*placed // in order
	// bySlot is set if every slot has the same load, and none is to be split.
	bySlot bool
	level  float64
	// unit is the even load of a member of average weight.
	unit float64
	// grain is the load above which a piece is split, if it can be.
	grain  float64
	budget float64
}

// pack changes the bins' shares so that together they cover as much of the space as they have room for, with loads in
// proportion to their weights. It moves little more than it must, and keeps ranges whole where it can.
func pack(bins []*bin, space shard.Set, loads loadMap, bySlot bool) {
	k := &packing{bins: bins, bySlot: bySlot}
	k.cut(space, loads)
	for _, b := range bins {
		if b.sheds {
			k.shed(b)
		}
		if b.exceedsBound() {
			k.freeAbove(b)
		}
	}
	k.freeForNewcomers()
	k.placeHeavy()
	k.placeLight()
	if bySlot {
		k.levelOut()
	}
	k.tidy()
	ranges := map[*bin][]shard.Range{}
	for _, p := range k.pieces {
		ranges[p.bin] = append(ranges[p.bin], p.Range)
	}
	for _, b := range bins {
		b.share = shard.NewSet(ranges[b]...)
	}
}

// cut divides the space into pieces that are small enough to move, and computes the level.
func (k *packing) cut(space shard.Set, loads loadMap) {
	var coarse []placed
	var edges []uint64
	var keys, weights []float64
	var total float64
	for _, b := range k.bins {
		for _, p := range loads.within(b.share) {
			coarse = append(coarse, placed{p, b})
		}
		for _, r := range b.noRoom.Ranges() {
			edges = append(edges, r.First, r.Last+1)
		}
	}
	for _, p := range loads.within(space.Difference(sharesOf(k.bins))) {
		coarse = append(coarse, placed{piece: p})
	}
	for _, p := range coarse {
		total += p.load
		if p.oneKey {
			keys = append(keys, p.load)
		}
	}
	limitWeights(k.bins, total)
	for _, b := range k.bins {
		weights = append(weights, b.weight)
	}
	k.level, k.budget = levelOf(total, keys, weights), moveBudget*total
	k.unit = k.level * weightOf(k.bins) / float64(len(k.bins))
	k.grain = min(fine*k.unit, max(k.level*slices.Min(weights)/2, total/maxPieces))
	for _, b := range k.bins {
		k.grain = min(k.grain, max(fine*b.limit(), total/maxPieces))
	}
	slices.SortFunc(coarse, func(a, b placed) int { return cmp.Compare(a.First, b.First) })
	slices.Sort(edges)
	for _, p := range coarse {
		for i, _ := slices.BinarySearch(edges, p.First); i < len(edges) && edges[i] <= p.Last; i++ {
			if edges[i] > p.First {
				k.add(p.part(p.First, edges[i]-1), p.bin)
				p.piece = p.part(edges[i], p.Last)
			}
		}
		k.add(p.piece, p.bin)
	}
}

// add appends a piece, first halving it until it is small enough. It assumes that the load is spread evenly within the
// piece. If it is not, the members' next summaries will show that.
func (k *packing) add(p piece, to *bin) {
	if p.oneKey || p.load <= k.grain || p.First == p.Last || k.bySlot && slots.Of(p.First) == slots.Of(p.Last) {
		k.pieces = append(k.pieces, &placed{piece: p})
		k.give(k.pieces[len(k.pieces)-1], to)
		return
	}
	quarter := (p.Last - p.First) / 4
	middle := load.RoundestAfter(p.First+quarter, p.Last-quarter)
	k.add(p.part(p.First, middle-1), to)
	k.add(p.part(middle, p.Last), to)
}

func (k *packing) isHeavy(p *placed) bool { return !k.bySlot && p.load > heavy*k.unit }

// give moves a piece to a bin, or leaves it unassigned if the bin is nil.
func (k *packing) give(p *placed, to *bin) {
	heavyLoad := 0.0
	if k.isHeavy(p) {
		heavyLoad = p.load
	}
	if from := p.bin; from != nil {
		from.load, from.heavyLoad = from.load-p.load, from.heavyLoad-heavyLoad
		from.pieces = slices.DeleteFunc(from.pieces, func(other *placed) bool { return other == p })
	}
	p.bin = to
	if to != nil {
		to.load, to.heavyLoad, to.pieces = to.load+p.load, to.heavyLoad+heavyLoad, append(to.pieces, p)
	}
}

// sheddingOrder returns a bin's pieces in the order in which it should give them up. Light pieces come first, starting
// at the end of the bin's lightest range, so that ranges are not fragmented. Heavy pieces follow, lightest first.
func (k *packing) sheddingOrder(b *bin) []*placed {
	slices.SortFunc(b.pieces, func(x, y *placed) int { return cmp.Compare(y.First, x.First) })
	rangeLoad := make(map[*placed]float64, len(b.pieces))
	for start := 0; start < len(b.pieces); {
		end, sum := start+1, b.pieces[start].load
		for ; end < len(b.pieces) && b.pieces[end].Last+1 == b.pieces[end-1].First; end++ {
			sum += b.pieces[end].load
		}
		for _, p := range b.pieces[start:end] {
			rangeLoad[p] = sum
		}
		start = end
	}
	return slices.SortedStableFunc(slices.Values(b.pieces), func(x, y *placed) int {
		if k.isHeavy(x) || k.isHeavy(y) {
			return cmp.Compare(x.load, y.load)
		}
		return cmp.Compare(rangeLoad[x], rangeLoad[y])
	})
}

// freeDownTo takes pieces away from a bin until its load is about goal, and returns the load that it took. Of the
// heavy pieces, it takes only those that may move.
func (k *packing) freeDownTo(b *bin, goal float64, mayMove func(*placed) bool) (freed float64) {
	order := k.sheddingOrder(b)
	// Choose the heavy pieces that must go first, since that may make it unnecessary to move any light ones.
	kept := 0.0
	for _, p := range slices.Backward(order) {
		switch {
		case !k.isHeavy(p):
		case kept > 0 && kept+p.load > max(goal, full*k.level*b.weight) && mayMove(p):
			k.give(p, nil)
			freed += p.load
		default:
			kept += p.load
		}
	}
	for _, p := range order {
		if p.bin == b && !k.isHeavy(p) && b.load-p.load/2 > goal && len(b.pieces) > 1 {
			k.give(p, nil)
			freed += p.load
		}
	}
	return freed
}

func (k *packing) shed(b *bin) {
	if k.budget <= 0 {
		return
	}
	steady := min(b.load, b.summary.Least) / b.weight
	relieves := func(p *placed) bool {
		return slices.ContainsFunc(k.receivers(p), func(to *bin) bool {
			return to != b && (k.loadWith(p, to)+leastGain*p.load)/to.weight <= steady
		})
	}
	// A key value that alone overloads a member of small weight is freed, so that a larger member can take it.
	largest := slices.MaxFunc(k.bins, func(x, y *bin) int { return cmp.Compare(x.weight, y.weight) }).weight
	for _, p := range slices.Clone(b.pieces) {
		if b.weight < largest && k.isHeavy(p) && p.load > overloaded*k.level*b.weight && relieves(p) {
			k.give(p, nil)
			k.budget -= p.load
		}
	}
	k.budget -= k.freeDownTo(b, max(k.level*b.weight, b.load-k.budget), relieves)
}

// freeAbove takes pieces away from a bin until it is within its bound, first those that exceed that alone.
func (k *packing) freeAbove(b *bin) {
	order := k.sheddingOrder(b)
	for _, p := range order {
		if p.load > b.most {
			k.give(p, nil)
		}
	}
	for _, p := range order {
		if b.load > b.most {
			k.give(p, nil)
		}
	}
}

// freeForNewcomers takes load from the fullest members until the unassigned pieces are enough to fill the members that
// have no share.
func (k *packing) freeForNewcomers() {
	lacking := 0.0
	for _, b := range k.bins {
		if b.share.IsEmpty() && !b.full {
			lacking += min(k.level*b.weight, b.limit())
		}
	}
	for _, p := range k.pieces {
		if p.bin == nil {
			lacking -= p.load
		}
	}
	for _, b := range slices.SortedStableFunc(slices.Values(k.bins), func(x, y *bin) int {
		return cmp.Compare(y.fill(), x.fill())
	}) {
		if lacking <= k.grain {
			return
		}
		// In a large group each member is barely above the level. Taking a little more from each means that fewer are
		// affected.
		goal := min(k.level*b.weight, b.load-(full-1)*k.level*b.weight)
		lacking -= k.freeDownTo(b, max(goal, b.load-lacking), anyPiece)
	}
}

// receivers returns the bins that may be given a piece. One that is not settled is a last resort.
func (k *packing) receivers(p *placed) []*bin {
	able := slices.DeleteFunc(slices.Clone(k.bins), func(b *bin) bool { return !b.takes(p) })
	if !slices.ContainsFunc(able, func(b *bin) bool { return b.settled }) {
		return able
	}
	return slices.DeleteFunc(able, func(b *bin) bool { return !b.settled })
}

// displaces reports whether it is worth moving another piece to make room for a heavy one.
func (k *packing) displaces(p, other *placed) bool {
	return !k.isHeavy(other) || other.load < (1-leastGain)*p.load
}

// loadWith returns the least load that a bin would have with a heavy piece, after making room for it.
func (k *packing) loadWith(p *placed, b *bin) float64 {
	load := p.load
	for i := 0; b.heavyLoad >= (1-leastGain)*p.load && i < len(b.pieces); i++ {
		if !k.displaces(p, b.pieces[i]) {
			load += b.pieces[i].load
		}
	}
	return load
}

// placeHeavy assigns the unassigned heavy pieces, heaviest first, each to the bin that it overfills least. Lighter
// pieces may be taken out of that bin to make room, and are placed later.
func (k *packing) placeHeavy() {
	heavies := slices.DeleteFunc(slices.Clone(k.pieces), func(p *placed) bool { return !k.isHeavy(p) })
	slices.SortStableFunc(heavies, func(x, y *placed) int { return cmp.Compare(y.load, x.load) })
	for _, p := range heavies {
		if p.bin != nil {
			continue
		}
		receivers := k.receivers(p)
		if len(receivers) == 0 {
			continue
		}
		// All values up to full count as equal.
		excess := func(b *bin) float64 { return max(k.loadWith(p, b)/b.weight, full*k.level) }
		to := slices.MinFunc(receivers, func(x, y *bin) int {
			return cmp.Or(cmp.Compare(excess(x), excess(y)), cmp.Compare((x.load+p.load)/x.weight, (y.load+p.load)/y.weight))
		})
		k.give(p, to)
		if to.fill() > full*k.level {
			k.freeDownTo(to, k.level*to.weight, func(other *placed) bool { return k.displaces(p, other) })
		}
	}
}

// placeLight assigns the remaining pieces in the order of the hash space, filling one bin after another.
func (k *packing) placeLight() {
	var current *bin
	for i, p := range k.pieces {
		if p.bin != nil || k.isHeavy(p) {
			current = nil
			continue
		}
		hasRoom := func(b *bin) bool { return b != nil && b.load+p.load/2 <= k.level*b.weight && b.takes(p) }
		if !hasRoom(current) {
			receivers := k.receivers(p)
			if len(receivers) == 0 {
				continue
			}
			current = slices.MinFunc(receivers, func(x, y *bin) int {
				return cmp.Compare((x.load+p.load)/x.weight, (y.load+p.load)/y.weight)
			})
			// Prefer the owner of an adjacent piece if it is about as empty, since that adds no range. A slot may go to
			// one that stays within the tolerance, once no bin is below that.
			isLoose := k.bySlot && current.fill() >= (1-tolerance)*k.level
			for _, b := range k.neighbours(i, i) {
				if b.settled && hasRoom(b) && b.fill() < current.fill()+(full-1)*k.level ||
					isLoose && b.takes(p) && b.load+p.load <= (1+tolerance)*k.level*b.weight {
					current = b
				}
			}
		}
		k.give(p, current)
	}
}

// neighbours returns the bins whose pieces touch a run of pieces.
func (k *packing) neighbours(first, last int) (bins []*bin) {
	if first > 0 && k.pieces[first-1].bin != nil && k.pieces[first-1].Last+1 == k.pieces[first].First {
		bins = append(bins, k.pieces[first-1].bin)
	}
	if last+1 < len(k.pieces) && k.pieces[last+1].bin != nil && k.pieces[last].Last+1 == k.pieces[last+1].First {
		bins = append(bins, k.pieces[last+1].bin)
	}
	return bins
}
