// Package shrink has a map that gives memory back. Go's own keeps the size that it once had, and a replica's maps are
// largest just before a handoff empties them.
package shrink

import (
	"iter"
	"maps"
)

// Map is not safe for concurrent use. Its zero value is empty.
type Map[K comparable, V any] struct {
	entries map[K]V
	peak    int
}

// Get returns a key's value.
func (m *Map[K, V]) Get(key K) (value V, found bool) {
	value, found = m.entries[key]
	return value, found
}

// Set adds or replaces an entry.
func (m *Map[K, V]) Set(key K, value V) {
	if m.entries == nil {
		m.entries = map[K]V{}
	}
	m.entries[key] = value
	m.peak = max(m.peak, len(m.entries))
}

// Delete removes an entry. It may be called while ranging over All, for the key that was just yielded.
func (m *Map[K, V]) Delete(key K) {
	delete(m.entries, key)
	if IsDue(len(m.entries), m.peak) {
		smaller := make(map[K]V, len(m.entries))
		maps.Copy(smaller, m.entries)
		m.entries, m.peak = smaller, len(smaller)
	}
}

// Len returns the number of entries.
func (m *Map[K, V]) Len() int { return len(m.entries) }

// All yields the entries in no order.
func (m *Map[K, V]) All() iter.Seq2[K, V] { return maps.All(m.entries) }

// IsDue reports whether a map is worth building again. The cost is then constant for each deletion.
func IsDue(size, peak int) bool { return peak > 64 && size < peak/3 }
