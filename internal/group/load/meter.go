// Package load turns a replica's measurements into the bounded summary that the planner balances by. It does no I/O.
package load

import (
	"cmp"
	"maps"
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// BusyWorker is the load of one worker that is never idle. The load of one cached object is 1.
	BusyWorker = 10000
	// SamplesInLease is how often in a Lease duration a replica measures.
	SamplesInLease = 3
	// steadySamples is for how many samples in a row an overload must last before the planner acts on it.
	steadySamples = 4
	// jitterSamples is how many changes between consecutive samples are kept to estimate how noisy the load is.
	jitterSamples = 12
	// smoothing is the weight of the latest sample in the moving average of a point's load.
	smoothing = 0.4
	// resolution bounds a summary's size: it has at most 2 × resolution pieces, and one more for each range.
	resolution, censusResolution = 32, 4096
	// backlogHorizon turns queued work into a rate: it counts as the workers needed to finish it in this time.
	backlogHorizon = time.Minute
)

// Sample is one measurement of all that a replica owns.
type Sample struct {
	// Load is by point.
	Load    map[uint64]float64
	Objects int
	// Absorbing is set while the replica is still working through the objects that it enqueued when it gained ranges.
	// That work is not in Load.
	Absorbing bool
}

// AddWork adds the time spent working during a period, and an estimate for the requests that are still queued. Without
// the estimate, a replica whose workers are all busy would not show how far behind it is, nor at which points. pieces
// is the number of units of work that finished in the period.
func (s *Sample) AddWork(spent map[uint64]time.Duration, pieces int, period time.Duration, waiting map[uint64]int) {
	var total time.Duration
	for point, d := range spent {
		s.Load[point] += BusyWorker * d.Seconds() / period.Seconds()
		total += d
	}
	for point, n := range waiting {
		s.Load[point] += BusyWorker * float64(n) * total.Seconds() / float64(max(pieces, 1)) / backlogHorizon.Seconds()
	}
}

// Meter smooths samples. Its zero value has seen none.
type Meter struct {
	owned    shard.Set
	smoothed map[uint64]float64
	totals   []float64 // the total loads of the last samples of the same owned ranges
	changes  []float64 // the differences between consecutive totals, as fractions of the total
}

// Observe returns the summary after a sample, and the point with the most load.
func (m *Meter) Observe(sample Sample, owned shard.Set) (summary leases.Load, heaviest uint64) {
	next, total := make(map[uint64]float64, len(sample.Load)), 0.0
	for point, before := range m.smoothed {
		if before > 0.01 && owned.Contains(point) {
			next[point] = (1 - smoothing) * before
		}
	}
	for _, point := range slices.Sorted(maps.Keys(sample.Load)) {
		load := sample.Load[point]
		if !owned.Contains(point) || !(load > 0 && load < math.MaxInt64) {
			continue
		}
		total += load
		if m.owned.Contains(point) {
			load *= smoothing
		}
		next[point] += load
	}
	if !owned.Equal(m.owned) || sample.Absorbing {
		m.totals = nil
	}
	m.owned, m.smoothed = owned, next
	if n := len(m.totals); n > 0 && total > 0 {
		m.changes = append(m.changes[max(0, len(m.changes)-jitterSamples+1):], math.Abs(total-m.totals[n-1])/total)
	}
	m.totals = append(m.totals[max(0, len(m.totals)-steadySamples+1):], total)

	summary = leases.Load{Of: leases.Ranges{Set: owned}, Objects: sample.Objects, Absorbing: sample.Absorbing}
	summary.Pieces, heaviest = Summarize(next, owned)
	if len(m.totals) >= steadySamples {
		summary.Least = max(math.Round(slices.Min(m.totals)*(1-m.jitter())), 1)
	}
	return summary, heaviest
}

// jitter estimates the noise in the total load, as a fraction of it. It is the third largest recent change, since the
// two largest may be real changes in load.
func (m *Meter) jitter() float64 {
	const steps, most = 2, 0.25
	if len(m.changes) <= steps {
		return 0
	}
	return min(slices.Sorted(slices.Values(m.changes))[len(m.changes)-1-steps], most)
}

// Summarize cuts ranges into pieces of about equal load, with the cuts between the loaded points. A heavy point gets a
// piece to itself. It also returns the point with the most load.
func Summarize(loads map[uint64]float64, of shard.Set) (pieces leases.Pieces, heaviest uint64) {
	return summarize(loads, of, resolution)
}

// Census returns the load of the whole hash space, given the number of objects at each point. No Lease has to hold it,
// so it is fine enough to divide among many members.
func Census(objects map[uint64]float64) leases.Load {
	pieces, _ := summarize(objects, shard.All(), censusResolution)
	return leases.Load{Of: leases.Ranges{Set: shard.All()}, Pieces: pieces}
}

func summarize(loads map[uint64]float64, of shard.Set, resolution float64) (pieces leases.Pieces, heaviest uint64) {
	points := slices.DeleteFunc(slices.Sorted(maps.Keys(loads)), func(point uint64) bool { return !of.Contains(point) })
	total := 0.0
	for _, point := range points {
		total += loads[point]
	}
	if len(points) > 0 {
		heaviest = slices.MaxFunc(points, func(a, b uint64) int { return cmp.Compare(loads[a], loads[b]) })
	}
	for _, r := range of.Ranges() {
		piece, keys := leases.Piece{First: r.First}, 0
		for previous := r.First; len(points) > 0 && points[0] <= r.Last; points = points[1:] {
			point := points[0]
			if keys > 0 && piece.Load+loads[point] > total/resolution {
				pieces = append(pieces, piece)
				piece, keys = leases.Piece{First: RoundestAfter(previous, point)}, 0
			}
			keys++
			piece.Load, piece.OneKey, previous = piece.Load+loads[point], keys == 1, point
		}
		pieces = append(pieces, piece)
	}
	return pieces, heaviest
}

// RoundestAfter returns the point in (low, high] with the most trailing zeros. It is short to store, and
// often begins a slot.
func RoundestAfter(low, high uint64) uint64 {
	differing := bits.Len64(low^high) - 1
	return high >> differing << differing
}
