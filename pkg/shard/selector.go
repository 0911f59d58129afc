package shard

import (
	"errors"
	"fmt"

	"github.com/kubeshard/kubeshard/internal/keyspace"
)

// ErrEmpty is the error of Selector.Text for an empty set. The syntax cannot express "no objects", and an empty
// selector would select all of them.
var ErrEmpty = errors.New("an empty set of ranges has no selector")

// Selector is a shard, as ListOptions.ShardSelector asks for it.
type Selector struct {
	Key    Key
	Hash   Hash
	Ranges Set
}

// Parse reads selector text. It merges ranges that overlap or touch.
func Parse(text string) (Selector, error) {
	parsed, err := keyspace.Parse(text)
	if err != nil {
		return Selector{}, fmt.Errorf("invalid shard selector: %w", err)
	}
	return Selector{
		Key:    Key(parsed.Key.String()),
		Hash:   Hash(parsed.Hash.String()),
		Ranges: Set{keyspace.NewSet(parsed.Ranges...)},
	}, nil
}

// Text returns the selector in the canonical form, which a server echoes as its proof.
func (s Selector) Text() (string, error) {
	keyAndHash, err := parseKeyAndHash(s.Key, s.Hash)
	if err != nil {
		return "", fmt.Errorf("invalid shard selector: %w", err)
	}
	if s.Ranges.IsEmpty() {
		return "", ErrEmpty
	}
	text := keyspace.Selector{KeyAndHash: keyAndHash, Ranges: s.Ranges.ranges}.String()
	if len(s.Ranges.ranges) > keyspace.MaxRanges || len(text) > keyspace.MaxBytes {
		return "", fmt.Errorf("a selector holds at most %d ranges and %d bytes, and this one has %d and %d",
			keyspace.MaxRanges, keyspace.MaxBytes, len(s.Ranges.ranges), len(text))
	}
	return text, nil
}
