package keyspace

import (
	"fmt"
	"math"
	"strings"
)

// Limits of a selector.
const (
	MaxRanges = 256
	MaxBytes  = 32 << 10
)

// Where a watch proves that it is sharded. Both hold the canonical selector.
const (
	ProofHeader     = "X-Kubernetes-Shard-Selector"
	ProofAnnotation = "k8s.io/shard-selector"
)

// MaxHeaderBytes is the longest selector that a watch repeats in ProofHeader, and that the library sends. By default
// nginx takes 4 KiB for all the headers of a response, and 8 KiB for a request's URL, in which a selector is escaped.
const MaxHeaderBytes = 3000

// MovesParameter, with the value "true", asks a watch for a MODIFIED event when an object moves into or out of the
// shard.
const MovesParameter = "shardMoves"

// endOfSpace is 2^64, the only bound that does not fit a uint64.
const endOfSpace = "0x10000000000000000"

// Selector is a parsed shard selector.
type Selector struct {
	KeyAndHash
	// Ranges are in the order of the text, and may overlap.
	Ranges []Range
}

// Bounds spells the range as a selector does: the start is included and the end is not.
func (r Range) Bounds() (start, end string) {
	start = fmt.Sprintf("0x%016x", r.First)
	if r.Last == math.MaxUint64 {
		return start, endOfSpace
	}
	return start, fmt.Sprintf("0x%016x", r.Last+1)
}

// String returns the canonical text, which clients compare byte for byte.
func (s Selector) String() string {
	key, hash := s.Key.String(), ""
	if s.Hash != FNV1a {
		hash = ", '" + s.Hash.String() + "'"
	}
	parts := make([]string, len(s.Ranges))
	for i, r := range s.Ranges {
		start, end := r.Bounds()
		parts[i] = "shardRange(" + key + ", '" + start + "', '" + end + "'" + hash + ")"
	}
	return strings.Join(parts, " || ")
}
