package coordinator

import (
	"context"
	"runtime"

	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// These methods of the host let a replica find out how much it can hold.

func (h *host) Memory() memory.Use { return memory.Read() }

func (h *host) Reserve(part float64) {
	memory.Reserve(part)
	_ = memory.Adopt() // An error has been logged at the start.
}

func (h *host) collect(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, h.options.Timings.SyncTimeout)
	defer cancel()
	// If either wait fails, the replica has too high a reading.
	if h.guards.AwaitHandovers(ctx) == nil {
		_ = h.options.Cache.WaitForSync(ctx, shard.None())
	}
	runtime.GC()
}

// Survey counts only namespaces. The values of other keys are many and small, so parts of the hash space do as well.
func (h *host) Survey(extent load.Extent, done func(load.Survey)) {
	h.running.Go(func() {
		survey := load.Survey{}
		switch adapter := h.guards.Host(); {
		case h.options.Key != shard.Namespace:
		case extent == load.Owned:
			for _, store := range h.guards.Cached() {
				for obj, point := range store.In(h.Owned()) {
					survey.Add(point, obj.GetNamespace())
				}
			}
		case adapter != nil:
			ctx, cancel := context.WithTimeout(h.ctx, h.options.Timings.SyncTimeout)
			defer cancel()
			if err := adapter.CountObjects(ctx, extent == load.Reconciled, survey.Add); err != nil && h.ctx.Err() == nil {
				klog.FromContext(ctx).Error(err, "Cannot count all objects, so shares may be uneven for a while")
			}
		}
		h.post(h.ctx, func() { done(survey) })
	})
}
