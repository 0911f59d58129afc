package informer

import (
	"context"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/relay"
)

// progress is an event handler that waits for the feed's markers. Handlers run after the store is
// updated, so when a marker arrives here, the store has taken everything that was sent before it.
type progress struct {
	latest  atomic.Uint64
	arrived chan struct{}
}

func newProgress() *progress { return &progress{arrived: make(chan struct{}, 1)} }

func (p *progress) await(ctx context.Context, marker uint64) error {
	for p.latest.Load() < marker {
		select {
		case <-p.arrived:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (p *progress) OnAdd(any, bool)   {}
func (p *progress) OnUpdate(any, any) {}

func (p *progress) OnDelete(obj any) {
	accessor, ok := obj.(metav1.Object)
	if !ok || relay.RemovalOf(accessor) != relay.Marker {
		return
	}
	p.latest.Store(uint64(accessor.GetGeneration()))
	select {
	case p.arrived <- struct{}{}:
	default:
	}
}
