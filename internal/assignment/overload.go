package assignment

import (
	"math"
	"slices"
)

// minExcess is the least load that is worth a handoff.
const minExcess = 2

// levelOf leaves out each key that is too heavy to share a member, with the largest member that is left.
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

// markOverloaded reports whether any member has stayed overloaded and has something to give up, while another
// could take it.
func markOverloaded(bins []*bin) bool {
	var total float64
	var keys, weights []float64
	for _, b := range bins {
		if !b.summary.Of.Equal(b.share) {
			return false // Some load is on its way, and is in no summary.
		}
		load, largestKey := b.summary.Total()
		total, keys, weights = total+load, append(keys, largestKey), append(weights, b.weight)
		b.settled = !b.summary.Absorbing
	}
	level, largestWeight := levelOf(total, keys, weights), slices.Max(weights)
	for _, b := range bins {
		load, key := b.summary.Total()
		steady, fair := min(load, b.summary.Least), level*b.weight
		canShed := steady-key > (overloaded-1)*fair || key > hot*fair && load > key || b.weight < largestWeight
		b.sheds = steady > overloaded*fair+minExcess && canShed
	}
	return slices.ContainsFunc(bins, func(b *bin) bool { return b.sheds }) &&
		slices.ContainsFunc(bins, func(b *bin) bool { return b.settled && !b.sheds })
}
