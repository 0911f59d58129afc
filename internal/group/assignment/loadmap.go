package assignment

import (
	"cmp"
	"slices"
	"sort"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// emptySpace is a small extra load, as a fraction of the total, that is spread evenly over the hash space, so that
// ranges with no objects are divided too.
const emptySpace = 0.002

// A piece is a range with its load.
type piece struct {
	shard.Range
	load   float64
	oneKey bool
	// guessed is set if nothing is known of the range.
	guessed bool
}

func width(r shard.Range) float64 { return (float64(r.Last-r.First) + 1) / (1 << 64) }

// part returns some of a piece, with its load in proportion.
func (p piece) part(first, last uint64) piece {
	r := shard.Range{First: first, Last: last}
	return piece{Range: r, load: p.load * width(r) / width(p.Range), oneKey: p.oneKey}
}

// loadMap is pieces, in order.
type loadMap []piece

// newLoadMap joins summaries. Where they overlap, the earlier one counts. Ranges that none covers are assumed to have
// the average density of the rest.
func newLoadMap(summaries []leases.Load) loadMap {
	var m loadMap
	var total, span float64
	unknown := shard.All()
	for _, summary := range summaries {
		for _, p := range piecesOf(summary).within(summary.Of.Intersect(unknown)) {
			m, total, span = append(m, p), total+p.load, span+width(p.Range)
		}
		if len(summary.Pieces) > 0 {
			unknown = unknown.Difference(summary.Of.Set)
		}
	}
	density := 1.0
	if total > 0 {
		density = total / span
	}
	for _, r := range shard.All().Difference(m.ranges()).Ranges() {
		m = append(m, piece{Range: r, load: min(density*width(r), max(total, 1)), guessed: true})
	}
	for i := range m {
		m[i].load += emptySpace * max(total, 1) * width(m[i].Range)
	}
	slices.SortFunc(m, func(a, b piece) int { return cmp.Compare(a.First, b.First) })
	return m
}

func piecesOf(summary leases.Load) (pieces loadMap) {
	rest := summary.Pieces
	for _, r := range summary.Of.Ranges() {
		for ; len(rest) > 0 && rest[0].First <= r.Last; rest = rest[1:] {
			p := piece{
				Range:  shard.Range{First: max(rest[0].First, r.First), Last: r.Last},
				load:   rest[0].Load,
				oneKey: rest[0].OneKey,
			}
			if len(rest) > 1 && rest[1].First <= r.Last && rest[1].First > p.First {
				p.Last = rest[1].First - 1
			}
			pieces = append(pieces, p)
		}
	}
	return pieces
}

// within returns the pieces that lie in a set. A piece that lies partly in it is cut, with its load in proportion.
func (m loadMap) within(set shard.Set) (pieces []piece) {
	for _, r := range set.Ranges() {
		for i := sort.Search(len(m), func(i int) bool {
			return m[i].Last >= r.First
		}); i < len(m) && m[i].First <= r.Last; i++ {
			pieces = append(pieces, m[i].part(max(m[i].First, r.First), min(m[i].Last, r.Last)))
		}
	}
	return pieces
}

func (m loadMap) ranges() shard.Set {
	ranges := make([]shard.Range, len(m))
	for i, p := range m {
		ranges[i] = p.Range
	}
	return shard.NewSet(ranges...)
}

// of returns the load in a set.
func (m loadMap) of(set shard.Set) (total float64) {
	for _, p := range m.within(set) {
		total += p.load
	}
	return total
}

// planResolution bounds the load that a plan stores, at twice as many pieces.
const planResolution = 256

// summary joins neighbouring light pieces, for the plan. It leaves out the load of emptySpace, and is empty if any
// load is a guess.
func (m loadMap) summary() (pieces leases.Pieces) {
	if slices.ContainsFunc(m, func(p piece) bool { return p.guessed }) {
		return nil
	}
	total := m.of(shard.All()) / (1 + emptySpace)
	for _, p := range m {
		load := max(0, p.load-emptySpace*total*width(p.Range))
		if last := len(pieces) - 1; last >= 0 && pieces[last].Load+load <= total/planResolution {
			pieces[last].Load, pieces[last].OneKey = pieces[last].Load+load, false
		} else {
			pieces = append(pieces, leases.Piece{First: p.First, Load: load, OneKey: p.oneKey})
		}
	}
	return pieces
}
