// Package keyspace defines how an object is placed in the 64-bit hash space, and
// the text of the selectors that name parts of that line.
//
// The API server and the client library compile these same files, so they cannot
// disagree about which shard holds an object.
package keyspace

import "github.com/cespare/xxhash/v2"

// Hash is a hash function.
type Hash uint8

const (
	// FNV1a is the default of the wire format. It spreads UIDs well, but gives
	// strings that differ only near their end almost the same high bits.
	FNV1a Hash = iota
	// XXH64 is XXH64 with seed 0.
	XXH64
)

// Hashes returns every hash function.
func Hashes() []Hash { return []Hash{FNV1a, XXH64} }

// String returns the name of the hash in a selector.
func (h Hash) String() string {
	if h == XXH64 {
		return "xxh64"
	}
	return "fnv1a"
}

// Sum hashes s.
func (h Hash) Sum(s string) uint64 {
	if h == XXH64 {
		return xxhash.Sum64String(s)
	}
	return fnv1a(fnvOffset, s)
}

// sumPath hashes "namespace/name", or name alone, without building the string.
func (h Hash) sumPath(namespace, name string) uint64 {
	switch {
	case namespace == "":
		return h.Sum(name)
	case h == XXH64:
		var buffer [320]byte // holds the longest namespace and DNS name
		return xxhash.Sum64(append(append(append(buffer[:0], namespace...), '/'), name...))
	default:
		return fnv1a(fnv1a(fnv1a(fnvOffset, namespace), "/"), name)
	}
}

const fnvOffset, fnvPrime = 0xcbf29ce484222325, 0x100000001b3

// fnv1a continues a hash. hash/fnv would need a copy of each string.
func fnv1a(sum uint64, s string) uint64 {
	for i := range len(s) {
		sum = (sum ^ uint64(s[i])) * fnvPrime
	}
	return sum
}
