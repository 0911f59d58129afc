package demo

import (
	"fmt"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// A delivery is one version of a pod, or its deletion.
type delivery struct {
	uid             types.UID
	resourceVersion string // empty for a deletion
}

func versionOf(pod *corev1.Pod) delivery {
	if pod.DeletionTimestamp != nil {
		// A delete first marks the pod, at a version that its response does not tell.
		return delivery{pod.UID, "terminating"}
	}
	return delivery{pod.UID, pod.ResourceVersion}
}

func deletionOf(pod *corev1.Pod) delivery { return delivery{uid: pod.UID} }

// ledger compares what the writers were told with what the shards received.
type ledger struct {
	mu       sync.Mutex
	written  map[delivery]bool
	received map[delivery]int
}

func newLedger() *ledger {
	return &ledger{written: map[delivery]bool{}, received: map[delivery]int{}}
}

func (l *ledger) wrote(d delivery) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.written[d] = true
}

func (l *ledger) receive(d delivery) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.received[d]++
}

// check returns the number of writes, and fails unless each was received exactly once.
func (l *ledger) check() (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var lost, repeated, unknown int
	for d := range l.written {
		if l.received[d] == 0 {
			lost++
		}
	}
	for d, times := range l.received {
		if !l.written[d] {
			unknown++
		} else if times > 1 {
			repeated++
		}
	}
	if lost+repeated+unknown > 0 {
		return len(l.written), fmt.Errorf("of %d writes, %d were lost and %d arrived more than once; %d deliveries match no write", len(l.written), lost, repeated, unknown)
	}
	return len(l.written), nil
}
