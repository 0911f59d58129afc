package leases

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// DrainAnnotation, on a member's Lease and with any value, asks the planner to give that member no share.
const DrainAnnotation = "kubeshard.io/drain"

// Balance is what a member publishes so that the planner can divide the hash space by load.
type Balance struct {
	Weight float64 `json:"weight"`
	Pool   string  `json:"pool,omitempty"`
	Pins   []Pin   `json:"pins,omitempty"`
	Load   Load    `json:"load,omitzero"`
}

// Pin reserves the points of some key values for a pool, which is a named subset of the members.
type Pin struct {
	Pool   string `json:"pool"`
	Points Ranges `json:"points"`
	// Wait leaves the points without a worker while the pool is empty. Otherwise they go to the members in no pool.
	Wait bool `json:"wait,omitempty"`
}

// Load is a member's summary of the load in the ranges that it works on. A load of 1 equals one cached object.
type Load struct {
	// Of is the ranges that were measured. Pieces divides them, and gives the load of each part.
	Of      Ranges `json:"of"`
	Pieces  Pieces `json:"pieces"`
	Objects int    `json:"objects"`
	// Least is a cautious estimate of the sustained load: the smallest total of the last few measurements, reduced by
	// their usual noise. It is zero until exactly these ranges have been measured often enough. It is also zero while
	// the member is Absorbing, that is, still working through the objects that it enqueued when it gained ranges.
	Least     float64 `json:"least,omitempty"`
	Absorbing bool    `json:"absorbing,omitempty"`
	// Heaviest is the key value with the most load.
	Heaviest string `json:"heaviest,omitempty"`
}

// IsZero lets JSON omit a summary that covers no ranges.
func (l Load) IsZero() bool { return l.Of.IsEmpty() }

// Total returns the load of all pieces together, and that of the heaviest piece that holds a single key value.
func (l Load) Total() (total, largestKey float64) {
	for _, p := range l.Pieces {
		total += p.Load
		if p.OneKey {
			largestKey = max(largestKey, p.Load)
		}
	}
	return total, largestKey
}

// A Piece is a part of a measured range, with its load. It reaches from First to the start of the next piece, or to the
// end of the range.
type Piece struct {
	First uint64
	Load  float64
	// OneKey is set if all the load comes from one key value, so that splitting the piece would not divide it.
	OneKey bool
}

// Pieces are in ascending order. Each is stored as its first point, a separator and its load, as in "0=12.5,8a!300".
// The separator is "!" if OneKey is set, and "=" otherwise.
type Pieces []Piece

// MarshalText implements encoding.TextMarshaler.
func (pieces Pieces) MarshalText() (text []byte, err error) {
	for i, p := range pieces {
		if i > 0 {
			text = append(text, ',')
		}
		separator := byte('=')
		if p.OneKey {
			separator = '!'
		}
		text = strconv.AppendFloat(append(append(text, fraction(p.First)...), separator), p.Load, 'g', 4, 64)
	}
	return text, nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (pieces *Pieces) UnmarshalText(text []byte) error {
	*pieces = nil
	for part := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ',' }) {
		i := strings.IndexAny(part, "=!")
		first, ok := parseFraction(part[:max(i, 0)])
		load, err := strconv.ParseFloat(part[i+1:], 64)
		isNext := len(*pieces) == 0 || first > (*pieces)[len(*pieces)-1].First
		if !ok || err != nil || !isNext || !(load >= 0 && load < math.MaxFloat32) {
			return fmt.Errorf("%.40q is not the next piece", part)
		}
		*pieces = append(*pieces, Piece{First: first, Load: load, OneKey: part[i] == '!'})
	}
	return nil
}
