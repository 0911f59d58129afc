package assignment

import (
	"cmp"
	"math"
	"slices"

	"github.com/kubeshard/kubeshard/internal/leases"
	"github.com/kubeshard/kubeshard/internal/load"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// These are in times the level: the load for each unit of weight at which all would be even.
const (
	// A member sheds load once it has stayed above overloaded. None is filled beyond full, which leaves room for noise.
	overloaded, full = 1.08, 1.03
	// A piece with several keys is halved until it is below fine. One key above heavy is placed before all else.
	fine, heavy = 1.0 / 40, 1.0 / 16
	// A key above hot gets a member to itself.
	hot = 1.1
)

// moveBudget is the part of the load that one round may move for the sake of balance. One key may exceed it.
const moveBudget = 0.25

// maxPieces bounds how finely load is cut for the sake of a member with a small weight.
const maxPieces = 20000

// A bin is one member of a pool.
type bin struct {
	weight  float64
	share   shard.Set
	summary leases.Load
	// sheds is set for one that is to give up what it has above the level. A settled one may be given what others shed.
	sheds, settled bool

	load, heavyLoad float64
	pieces          []*placed
}

func (b *bin) fill() float64 { return b.load / b.weight }

type placed struct {
	piece
	bin *bin // nil while it is free
}

type packing struct {
	bins   []*bin
	pieces []*placed // in order
	level  float64
	// unit is the level of a member of average weight.
	unit float64
	// grain is the most load in a piece that can be split.
	grain  float64
	budget float64
}

// byLoad changes the bins' shares, so that they divide a space. It moves little more than it must, and keeps
// ranges whole where it can.
func byLoad(bins []*bin, space shard.Set, loads loadMap) {
	k := &packing{bins: bins}
	k.cut(space, loads)
	for _, b := range bins {
		if b.sheds {
			k.shed(b)
		}
	}
	k.freeForNewcomers()
	k.placeHeavy()
	k.placeLight()
	k.tidy()
	ranges := map[*bin][]shard.Range{}
	for _, p := range k.pieces {
		ranges[p.bin] = append(ranges[p.bin], p.Range)
	}
	for _, b := range bins {
		b.share = shard.NewSet(ranges[b]...)
	}
}

// cut makes the pieces, and finds the level.
func (k *packing) cut(space shard.Set, loads loadMap) {
	var coarse []placed
	var held []shard.Range
	var keys, weights []float64
	var total, capacity float64
	for _, b := range k.bins {
		for _, p := range loads.within(b.share) {
			coarse = append(coarse, placed{p, b})
		}
		held, weights, capacity = append(held, b.share.Ranges()...), append(weights, b.weight), capacity+b.weight
	}
	for _, p := range loads.within(space.Difference(shard.NewSet(held...))) {
		coarse = append(coarse, placed{piece: p})
	}
	for _, p := range coarse {
		total += p.load
		if p.oneKey {
			keys = append(keys, p.load)
		}
	}
	k.level, k.budget = levelOf(total, keys, weights), moveBudget*total
	k.unit = k.level * capacity / float64(len(k.bins))
	k.grain = min(fine*k.unit, max(k.level*slices.Min(weights)/2, total/maxPieces))
	slices.SortFunc(coarse, func(a, b placed) int { return cmp.Compare(a.First, b.First) })
	for _, p := range coarse {
		k.add(p.piece, p.bin)
	}
}

// add halves a piece on the guess that its keys are spread evenly. If they are not, the next summaries will tell.
func (k *packing) add(p piece, to *bin) {
	if p.oneKey || p.load <= k.grain || p.First == p.Last {
		k.pieces = append(k.pieces, &placed{piece: p})
		k.give(k.pieces[len(k.pieces)-1], to)
		return
	}
	quarter := (p.Last - p.First) / 4
	middle := load.RoundestAfter(p.First+quarter, p.Last-quarter)
	for _, half := range []shard.Range{{First: p.First, Last: middle - 1}, {First: middle, Last: p.Last}} {
		k.add(piece{Range: half, load: p.load * width(half) / width(p.Range)}, to)
	}
}

func (k *packing) isHeavy(p *placed) bool { return p.load > heavy*k.unit }

// give moves a piece. A nil bin frees it.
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

// sheddingOrder has a bin's light pieces first, from the end of its lightest range on, and then its heavy
// ones, the lightest first.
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

// freeDownTo frees a bin's pieces that are lighter than a limit, until its load is about a goal. It returns
// the load freed.
func (k *packing) freeDownTo(b *bin, goal, limit float64) (freed float64) {
	order := k.sheddingOrder(b)
	// The heavy pieces that must go are chosen first, so that no light one goes in vain.
	kept := 0.0
	for _, p := range slices.Backward(order) {
		switch {
		case !k.isHeavy(p):
		case p.load < limit && kept > 0 && kept+p.load > max(goal, full*k.level*b.weight):
			k.give(p, nil)
			freed += p.load
		default:
			kept += p.load
		}
	}
	for _, p := range order {
		if p.bin == b && !k.isHeavy(p) && p.load < limit && b.load-p.load/2 > goal && len(b.pieces) > 1 {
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
	// A key that is too much for a small member goes to a larger one.
	largest := slices.MaxFunc(k.bins, func(x, y *bin) int { return cmp.Compare(x.weight, y.weight) }).weight
	for _, p := range slices.Clone(b.pieces) {
		if b.weight < largest && k.isHeavy(p) && p.load > overloaded*k.level*b.weight {
			k.give(p, nil)
			k.budget -= p.load
		}
	}
	k.budget -= k.freeDownTo(b, max(k.level*b.weight, b.load-k.budget), math.Inf(1))
}

// freeForNewcomers takes from the fullest members what the free pieces lack for those with no share.
func (k *packing) freeForNewcomers() {
	lacking := 0.0
	for _, b := range k.bins {
		if b.share.IsEmpty() {
			lacking += k.level * b.weight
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
		// In a large group each has next to nothing to spare, so a few give a little more.
		goal := min(k.level*b.weight, b.load-(full-1)*k.level*b.weight)
		lacking -= k.freeDownTo(b, max(goal, b.load-lacking), math.Inf(1))
	}
}

// receivers returns the bins that may be given pieces.
func (k *packing) receivers() []*bin {
	settled := slices.DeleteFunc(slices.Clone(k.bins), func(b *bin) bool { return !b.settled })
	if len(settled) == 0 {
		return k.bins
	}
	return settled
}

// placeHeavy places the heaviest free piece, where it displaces the least, until none is left. What it
// displaces is lighter, so that ends.
func (k *packing) placeHeavy() {
	heavies := slices.DeleteFunc(slices.Clone(k.pieces), func(p *placed) bool { return !k.isHeavy(p) })
	slices.SortStableFunc(heavies, func(x, y *placed) int { return cmp.Compare(y.load, x.load) })
	receivers := k.receivers()
	for _, p := range heavies {
		if p.bin != nil {
			continue
		}
		// excess is by how much the piece, and what is too heavy to make way for it, would overfill a bin.
		excess := func(b *bin) float64 {
			fixed := p.load
			for i := 0; b.heavyLoad >= p.load && i < len(b.pieces); i++ {
				if b.pieces[i].load >= p.load {
					fixed += b.pieces[i].load
				}
			}
			return max(fixed/b.weight, full*k.level)
		}
		to := slices.MinFunc(receivers, func(x, y *bin) int {
			return cmp.Or(cmp.Compare(excess(x), excess(y)), cmp.Compare((x.load+p.load)/x.weight, (y.load+p.load)/y.weight))
		})
		k.give(p, to)
		if to.fill() > full*k.level {
			k.freeDownTo(to, k.level*to.weight, p.load)
		}
	}
}

// placeLight goes along the hash space, and fills one bin after another.
func (k *packing) placeLight() {
	receivers := k.receivers()
	var current *bin
	for i, p := range k.pieces {
		if p.bin != nil {
			current = nil
			continue
		}
		hasRoom := func(b *bin) bool { return b != nil && b.load+p.load/2 <= k.level*b.weight }
		if !hasRoom(current) {
			current = slices.MinFunc(receivers, func(x, y *bin) int {
				return cmp.Compare((x.load+p.load)/x.weight, (y.load+p.load)/y.weight)
			})
			// A neighbour that is about as good makes no new range.
			for _, neighbour := range k.neighbours(i, i) {
				if neighbour.settled && hasRoom(neighbour) && neighbour.fill() < current.fill()+(full-1)*k.level {
					current = neighbour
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

// tidy merges the lightest ranges into their neighbours while there are too many for a plan, or for a selector.
func (k *packing) tidy() {
	type run struct {
		first, last int
		load        float64
	}
	var runs []run
	for i, p := range k.pieces {
		if i == 0 || p.bin != k.pieces[i-1].bin {
			runs = append(runs, run{first: i})
		}
		runs[len(runs)-1].last = i
		runs[len(runs)-1].load += p.load
	}
	excess := len(runs) - min(32*len(k.bins), 3*len(k.bins)+256)
	slices.SortStableFunc(runs, func(x, y run) int { return cmp.Compare(x.load, y.load) })
	for _, r := range runs {
		from := k.pieces[r.first].bin
		for _, to := range k.neighbours(r.first, r.last) {
			if excess > 0 && to != from && to.load+r.load <= overloaded*k.level*to.weight && r.load < from.load/4 {
				for _, p := range k.pieces[r.first : r.last+1] {
					k.give(p, to)
				}
				excess--
				break
			}
		}
	}
}
