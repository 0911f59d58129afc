package assignment

import (
	"maps"
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// previewRounds is more rounds of balancing than a steady load needs to settle.
const previewRounds = 12

// Preview simulates n replicas of equal weight that balance by load, given a steady load at each point. It returns each
// replica's load once nothing more moves.
func Preview(loads map[uint64]float64, n int) []float64 {
	points, totals := slices.Sorted(maps.Keys(loads)), make([]float64, n)
	var bins []*bin
	for range n {
		bins = append(bins, &bin{weight: 1, settled: true})
	}
	pack(bins, shard.All(), newLoadMap([]leases.Load{load.Census(loads)}), false)
	for round := 1; ; round++ {
		var summaries []leases.Load
		for i, b := range bins {
			own := map[uint64]float64{}
			totals[i] = 0
			for _, r := range b.share.Ranges() {
				for j, _ := slices.BinarySearch(points, r.First); j < len(points) && points[j] <= r.Last; j++ {
					own[points[j]] = loads[points[j]]
					totals[i] += loads[points[j]]
				}
			}
			summary := leases.Load{Of: leases.Ranges{Set: b.share}, Least: max(totals[i], 1)}
			summary.Pieces, _ = load.Summarize(own, b.share)
			bins[i], summaries = &bin{weight: 1, share: b.share, summary: summary}, append(summaries, summary)
		}
		if round == previewRounds || !markOverloaded(bins) {
			return totals
		}
		pack(bins, shard.All(), newLoadMap(summaries), false)
	}
}
