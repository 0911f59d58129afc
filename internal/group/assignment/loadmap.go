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
}

func width(r shard.Range) float64 { return (float64(r.Last-r.First) + 1) / (1 << 64) }

// loadMap divides the whole hash space into pieces, in order.
type loadMap []piece

// newLoadMap joins the members' summaries. Of two pieces that overlap it keeps the one that starts first, or on a tie
// the one from the earlier summary. Ranges that no summary covers are assumed to have the average density of the rest.
func newLoadMap(summaries []leases.Load) loadMap {
	var measured []piece
	for _, summary := range summaries {
		measured = append(measured, piecesOf(summary)...)
	}
	// Two summaries overlap only for a moment after a handoff.
	slices.SortStableFunc(measured, func(a, b piece) int { return cmp.Compare(a.First, b.First) })
	var m loadMap
	var covered []shard.Range
	var total, span float64
	for _, p := range measured {
		if len(m) == 0 || p.First > m[len(m)-1].Last {
			m, covered = append(m, p), append(covered, p.Range)
			total, span = total+p.load, span+width(p.Range)
		}
	}
	density := 1.0
	if total > 0 {
		density = total / span
	}
	for _, r := range shard.All().Difference(shard.NewSet(covered...)).Ranges() {
		m = append(m, piece{Range: r, load: min(density*width(r), max(total, 1))})
	}
	for i := range m {
		m[i].load += emptySpace * max(total, 1) * width(m[i].Range)
	}
	slices.SortFunc(m, func(a, b piece) int { return cmp.Compare(a.First, b.First) })
	return m
}

func piecesOf(summary leases.Load) (pieces []piece) {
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
			part := shard.Range{First: max(m[i].First, r.First), Last: min(m[i].Last, r.Last)}
			pieces = append(pieces, piece{Range: part, load: m[i].load * width(part) / width(m[i].Range), oneKey: m[i].oneKey})
		}
	}
	return pieces
}
