// Package slots divides the hash line into the equal pieces that replicas own, and assigns them.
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
	// Count gives each of 256 replicas 16 slots, so that one more is within a tenth of the mean.
	Count = 1 << (64 - shift)
	shift = 52
)

// Of returns the slot of a point.
func Of(point uint64) int { return int(point >> shift) }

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

// Fraction returns the set's share of the line.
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

// A run is the slots from first to last.
type run struct{ first, last int }

func (r run) len() int { return r.last - r.first + 1 }

func (s Set) runs() (runs []run) {
	for slot := range s.All() {
		if n := len(runs); n > 0 && runs[n-1].last == slot-1 {
			runs[n-1].last = slot
		} else {
			runs = append(runs, run{slot, slot})
		}
	}
	return runs
}

// Ranges returns the points of the set.
func (s Set) Ranges() shard.Set {
	var ranges []shard.Range
	for _, r := range s.runs() {
		ranges = append(ranges, shard.Range{First: uint64(r.first) << shift, Last: uint64(r.last)<<shift | (1<<shift - 1)})
	}
	return shard.NewSet(ranges...)
}

// MarshalText writes runs of slots, as in "0-15,40-40".
func (s Set) MarshalText() ([]byte, error) {
	var parts []string
	for _, r := range s.runs() {
		parts = append(parts, strconv.Itoa(r.first)+"-"+strconv.Itoa(r.last))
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
		for next = first; next <= last; next++ {
			s.Add(next)
		}
	}
	return nil
}
