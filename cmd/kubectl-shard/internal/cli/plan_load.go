package cli

import (
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/assignment"
)

// The preview of balancing keeps at most maxHistogram counts, and is made for at most maxBalancedShards.
const maxHistogram, maxBalancedShards = 1 << 16, 1024

type balancedPlan struct {
	Objects []int `json:"objects"`
	// Largest is the largest share over the mean.
	Largest float64 `json:"largest"`
}

// histogram counts objects by point. When there are too many points, it joins neighbours.
type histogram struct {
	counts map[uint64]float64
	shift  int
}

func (h *histogram) add(point uint64) {
	h.counts[point>>h.shift<<h.shift]++
	for len(h.counts) > maxHistogram {
		fine := h.counts
		h.counts, h.shift = map[uint64]float64{}, h.shift+2
		for point, count := range fine {
			h.counts[point>>h.shift<<h.shift] += count
		}
	}
}

func (h *histogram) balance(shards int) *balancedPlan {
	if len(h.counts) == 0 || shards > maxBalancedShards {
		return nil
	}
	plan, total := &balancedPlan{}, 0
	for _, load := range assignment.Preview(h.counts, shards) {
		plan.Objects, total = append(plan.Objects, int(load)), total+int(load)
	}
	plan.Largest = float64(slices.Max(plan.Objects)*shards) / float64(total)
	return plan
}
