// Package slots divides the hash space into equal ranges, called slots. Format 1 of the Leases stores shares and claims
// as sets of slots.
package slots

import (
	"fmt"
	"iter"
	"math"
	"math/bits"
	"strconv"
	"strings"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// Count is the number of slots. It gives each of 256 replicas 16, so a replica that has one slot more than the
	// others is still within a tenth of the mean.
	Count = 1 << (64 - Shift)
	// Shift is how far a point is shifted to the right to get its slot.
	Shift = 52
)

// Of returns the slot of a point.
func Of(point uint64) int { return int(point >> Shift) }

// Set is a set of slots. It is a value: it can be copied and compared.
type Set [Count / 64]uint64

// Every returns the set of all slots.
func Every() (s Set) {
	for i := range s {
		s[i] = math.MaxUint64
	}
	return s
}

// Add puts a slot in the set.
func (s *Set) Add(slot int) { s[slot/64] |= 1 << (slot % 64) }

// Has reports whether the slot is in the set.
func (s *Set) Has(slot int) bool { return s[slot/64]&(1<<(slot%64)) != 0 }

// Empty reports whether the set has no slot.
func (s Set) Empty() bool { return s == Set{} }

// Len returns the number of slots.
func (s Set) Len() (n int) {
	for _, word := range s {
		n += bits.OnesCount64(word)
	}
	return n
}

// Fraction returns the set's share of the hash space.
func (s Set) Fraction() float64 { return float64(s.Len()) / Count }

// Or returns the union.
func (s Set) Or(other Set) Set {
	for i := range s {
		s[i] |= other[i]
	}
	return s
}

// And returns the intersection.
func (s Set) And(other Set) Set { return s.Minus(s.Minus(other)) }

// Minus returns the difference.
func (s Set) Minus(other Set) Set {
	for i := range s {
		s[i] &^= other[i]
	}
	return s
}

// All yields the slots in order.
func (s Set) All() iter.Seq[int] {
	return func(yield func(int) bool) {
		for i, word := range s {
			for ; word != 0; word &= word - 1 {
				if !yield(i*64 + bits.TrailingZeros64(word)) {
					return
				}
			}
		}
	}
}

// A Run is the consecutive slots from First to Last, both included.
type Run struct{ First, Last int }

// Len returns the number of slots.
func (r Run) Len() int { return r.Last - r.First + 1 }

// Range returns the points of the run.
func (r Run) Range() shard.Range {
	return shard.Range{First: uint64(r.First) << Shift, Last: uint64(r.Last)<<Shift | (1<<Shift - 1)}
}

// AddRun puts the slots of a run in the set.
func (s *Set) AddRun(r Run) {
	for word := r.First / 64; word <= r.Last/64; word++ {
		from, to := max(r.First-word*64, 0), min(r.Last-word*64, 63)
		s[word] |= math.MaxUint64 >> (63 - to + from) << from
	}
}

// Runs returns the fewest runs that make up the set, in order.
func (s Set) Runs() (runs []Run) {
	for i, word := range s {
		for word != 0 {
			from := bits.TrailingZeros64(word)
			length := bits.TrailingZeros64(^(word >> from))
			word &^= 1<<(from+length) - 1
			r := Run{i*64 + from, i*64 + from + length - 1}
			if n := len(runs); n > 0 && runs[n-1].Last == r.First-1 {
				runs[n-1].Last = r.Last
			} else {
				runs = append(runs, r)
			}
		}
	}
	return runs
}

// Ranges returns the points of the set.
func (s Set) Ranges() shard.Set {
	var ranges []shard.Range
	for _, r := range s.Runs() {
		ranges = append(ranges, r.Range())
	}
	return shard.NewSet(ranges...)
}

// Touching returns the slots that hold any of the points.
func Touching(points shard.Set) (s Set) {
	for _, r := range points.Ranges() {
		s.AddRun(Run{Of(r.First), Of(r.Last)})
	}
	return s
}

// MarshalText writes runs of slots, as in "0-15,40-40".
func (s Set) MarshalText() ([]byte, error) {
	var parts []string
	for _, r := range s.Runs() {
		parts = append(parts, strconv.Itoa(r.First)+"-"+strconv.Itoa(r.Last))
	}
	return []byte(strings.Join(parts, ",")), nil
}

// UnmarshalText reads what MarshalText writes.
func (s *Set) UnmarshalText(text []byte) error {
	*s = Set{}
	next := 0
	for part := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ',' }) {
		from, to, _ := strings.Cut(part, "-")
		first, firstErr := strconv.Atoi(from)
		last, lastErr := strconv.Atoi(to)
		if firstErr != nil || lastErr != nil || first < next || last < first || last >= Count {
			return fmt.Errorf("%.40q is not an ascending run of slots below %d", part, Count)
		}
		s.AddRun(Run{first, last})
		next = last + 1
	}
	return nil
}
