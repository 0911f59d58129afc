package demo

import (
	"fmt"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A delivery is one version of a pod, or its deletion.
type delivery struct {
	uid             types.UID
	resourceVersion string
}

// A delete first marks the pod, at a version that its response does not tell.
const terminating, deleted = "terminating", "deleted"

func versionOf(pod *corev1.Pod) delivery {
	if pod.DeletionTimestamp != nil {
		return delivery{pod.UID, terminating}
	}
	return delivery{pod.UID, pod.ResourceVersion}
}

func deletionOf(pod *corev1.Pod) delivery { return delivery{pod.UID, deleted} }

// ledger compares what the writers were told with what the shards received.
type ledger struct {
	mu       sync.Mutex
	parts    []shard.Set // as first divided
	moved    shard.Set
	movedTo  int
	written  map[delivery]bool
	latest   map[types.UID]delivery // One writer at a time changes each pod.
	received map[delivery][]int     // the shards
}

func newLedger(parts []shard.Set) *ledger {
	return &ledger{
		parts:    parts,
		written:  map[delivery]bool{},
		latest:   map[types.UID]delivery{},
		received: map[delivery][]int{},
	}
}

func (l *ledger) wrote(d delivery) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.written[d], l.latest[d.uid] = true, d
}

func (l *ledger) receive(index int, d delivery) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.received[d] = append(l.received[d], index)
}

func (l *ledger) move(ranges shard.Set, to int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.moved, l.movedTo = ranges, to
}

// owners returns the shard that had a pod at first, and the one that has it now.
func (l *ledger) owners(uid types.UID) (first, last int) {
	point := keyspace.FNV1a.Sum(string(uid))
	first = slices.IndexFunc(l.parts, func(part shard.Set) bool { return part.Contains(point) })
	if l.moved.Contains(point) {
		return first, l.movedTo
	}
	return first, first
}

// check returns the number of writes. held lists what each shard's cache holds.
//
// A pod that stays must reach its shard once for each write. One that moves may reach each of its two
// owners once, and the new owner starts from the version that it finds.
func (l *ledger) check(held [][]delivery) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	faults := map[string]int{}
	for d := range l.written {
		if first, last := l.owners(d.uid); first == last && len(l.received[d]) == 0 {
			faults["lost"]++
		}
	}
	for d, shards := range l.received {
		first, last := l.owners(d.uid)
		for i, index := range shards {
			switch {
			case !l.written[d]:
				faults["never written"]++
			case index != first && index != last:
				faults["misrouted"]++
			case slices.Contains(shards[:i], index):
				faults["repeated"]++
			}
		}
	}
	cached := map[delivery]bool{}
	for index, versions := range held {
		for _, d := range versions {
			if _, last := l.owners(d.uid); index != last || l.latest[d.uid] != d {
				faults["wrongly cached"]++
			}
			cached[d] = true
		}
	}
	for _, d := range l.latest {
		if d.resourceVersion != deleted && !cached[d] {
			faults["not cached"]++
		}
	}
	if len(faults) > 0 {
		return len(l.written), fmt.Errorf("verification of %d writes failed: %v", len(l.written), faults)
	}
	return len(l.written), nil
}
