package load

import (
	"cmp"
	"maps"
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A Survey counts the objects of each namespace, by its point. It is empty where objects are not divided by namespace,
// or cannot be counted.
type Survey map[uint64]Namespace

// Extent says which objects a Survey counts.
type Extent int

// Owned is those that the replica works on, from its cache. The others are of all shards, and cost a list of metadata:
// of the types that are Reconciled, or of all that are Sharded.
const (
	Owned Extent = iota
	Reconciled
	Sharded
)

// Namespace is an entry of a Survey.
type Namespace struct {
	Name    string
	Objects float64
}

// Add counts one object.
func (s Survey) Add(point uint64, namespace string) {
	s[point] = Namespace{Name: namespace, Objects: s[point].Objects + 1}
}

// Points returns those of the namespaces in some ranges, in order.
func (s Survey) Points(in shard.Set) []uint64 {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s)), func(point uint64) bool { return !in.Contains(point) })
}

// Names returns the namespaces in some ranges, the largest first.
func (s Survey) Names(in shard.Set) (names []string) {
	points := s.Points(in)
	slices.SortStableFunc(points, func(a, b uint64) int { return cmp.Compare(s[b].Objects, s[a].Objects) })
	for _, point := range points {
		names = append(names, s[point].Name)
	}
	return names
}

// Census returns the load of the whole hash space, or zero if nothing was counted.
func (s Survey) Census() leases.Load {
	if len(s) == 0 {
		return leases.Load{}
	}
	objects := make(map[uint64]float64, len(s))
	for point, namespace := range s {
		objects[point] = namespace.Objects
	}
	return Census(objects)
}
