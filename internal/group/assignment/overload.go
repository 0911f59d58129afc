package assignment

import (
	"math"
	"slices"
)

// minExcess is the least load that is worth a handoff.
const minExcess = 2

// levelOf returns the load for each unit of weight at which the members would be even. keys holds the loads of single
// key values. One that exceeds even the largest member's fair load needs that member to itself, so both are left out.
func levelOf(total float64, keys, weights []float64) float64 {
	slices.Sort(keys)
	slices.Sort(weights)
	capacity := 0.0
	for _, weight := range weights {
		capacity += weight
	}
	for len(keys) > 0 && len(weights) > 1 && keys[len(keys)-1] > total/capacity*weights[len(weights)-1] {
		total, capacity = total-keys[len(keys)-1], capacity-weights[len(weights)-1]
		keys, weights = keys[:len(keys)-1], weights[:len(weights)-1]
	}
	return max(total/capacity, math.SmallestNonzeroFloat32)
}

// markOverloaded sets sheds on each member that has stayed overloaded and has load that can be moved. It reports
// whether there is such a member, and another that could take the load.
func markOverloaded(bins []*bin) bool {
	var total float64
	var keys, weights []float64
	for _, b := range bins {
		if !b.summary.Of.Equal(b.share) {
			return false // The member has not measured its present share, so the summaries are incomplete.
		}
		load, largestKey := b.summary.Total()
		total, keys = total+load, append(keys, largestKey)
		b.settled = !b.summary.Absorbing
	}
	limitWeights(bins, total)
	for _, b := range bins {
		weights = append(weights, b.weight)
	}
	level, largestWeight := levelOf(total, keys, weights), slices.Max(weights)
	for _, b := range bins {
		load, key := b.summary.Total()
		steady, fair := min(load, b.summary.Least), level*b.weight
		canShed := steady-key > (overloaded-1)*fair || key > hot*fair && load > key || b.weight < largestWeight
		b.sheds = steady > overloaded*fair+minExcess && canShed
	}
	return slices.ContainsFunc(bins, func(b *bin) bool { return b.sheds }) &&
		slices.ContainsFunc(bins, func(b *bin) bool { return b.settled && !b.sheds && !b.full })
}
