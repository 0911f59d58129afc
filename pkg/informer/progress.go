package informer

import (
	"context"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// progress knows when the store has taken everything from the informer's queue.
// It counts changes on their way in, and again as a handler, which runs after the store.
type progress struct {
	pending atomic.Int64
	empty   chan struct{}
}

func newProgress() *progress { return &progress{empty: make(chan struct{}, 1)} }

// isResync is the informer's own test. It does not tell every handler of those updates, so neither side counts them.
func isResync(before, after metav1.Object) bool {
	return before != nil && after != nil && before.GetResourceVersion() == after.GetResourceVersion()
}

func (p *progress) sent(before, after runtime.Object) {
	beforeMeta, _ := before.(metav1.Object)
	afterMeta, _ := after.(metav1.Object)
	if !isResync(beforeMeta, afterMeta) {
		p.pending.Add(1)
	}
}

func (p *progress) stored() {
	if p.pending.Add(-1) == 0 {
		select {
		case p.empty <- struct{}{}:
		default:
		}
	}
}

func (p *progress) flush(ctx context.Context) error {
	for p.pending.Load() > 0 {
		select {
		case <-p.empty:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (p *progress) OnAdd(any, bool) { p.stored() }
func (p *progress) OnDelete(any)    { p.stored() }
func (p *progress) OnUpdate(before, after any) {
	if !isResync(before.(metav1.Object), after.(metav1.Object)) {
		p.stored()
	}
}
