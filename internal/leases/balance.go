package leases

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// DrainAnnotation, on a member's Lease and with any value, asks the planner to give that member nothing.
const DrainAnnotation = "kubeshard.io/drain"

// Balance is what a member that balances by load says of itself.
type Balance struct {
	Weight float64 `json:"weight"`
	Pool   string  `json:"pool,omitempty"`
	Pins   []Pin   `json:"pins,omitempty"`
	Load   Load    `json:"load,omitzero"`
}

// Pin gives some keys to a pool.
type Pin struct {
	Pool   string `json:"pool"`
	Points Ranges `json:"points"`
	// Wait leaves the keys without a worker while the pool is empty.
	Wait bool `json:"wait,omitempty"`
}

// Load is a member's summary of what it works on. Its unit is one cached object.
type Load struct {
	// Of is the ranges that were measured, and Pieces divides them.
	Of      Ranges `json:"of"`
	Pieces  Pieces `json:"pieces"`
	Objects int    `json:"objects"`
	// Least is the smallest total of the last few measurements, less their noise. It is zero until there have been enough
	// of these very ranges, and while the member is Absorbing: working off the objects that it has gained.
	Least     float64 `json:"least,omitempty"`
	Absorbing bool    `json:"absorbing,omitempty"`
	// Heaviest is the key with the most load.
	Heaviest string `json:"heaviest,omitempty"`
}

// IsZero lets JSON leave it out.
func (l Load) IsZero() bool { return l.Of.IsEmpty() }

// Total returns the sum of the pieces, and the largest that is one key.
func (l Load) Total() (total, largestKey float64) {
	for _, p := range l.Pieces {
		total += p.Load
		if p.OneKey {
			largestKey = max(largestKey, p.Load)
		}
	}
	return total, largestKey
}

// A Piece reaches from its first point to the next piece, or to the end of its range.
type Piece struct {
	First uint64
	Load  float64
	// OneKey is set if it cannot be split.
	OneKey bool
}

// Pieces are in order. Each is stored as its first point, "=" or for one key "!", and its load: "0=12.5,8a!300".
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
