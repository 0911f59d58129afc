package coordinator

import (
	"errors"

	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// These methods of the host do something only if the Cache is an adapter's, which knows the program's types and
// watches.

func (h *host) Watches() []string {
	if adapter := h.guards.Host(); adapter != nil {
		return adapter.Watches()
	}
	return nil
}

// tellAdapter passes on what the group knows of unheard events.
func (h *host) tellAdapter(status replica.Status) {
	adapter := h.guards.Host()
	if adapter == nil {
		return
	}
	if !status.Unwatched.Equal(h.told.Unwatched) {
		adapter.SetUnwatched(status.Unwatched)
	}
	if status.Recovered != h.told.Recovered && !status.Owned.IsEmpty() {
		go adapter.Recover(h.ctx, status.Owned)
	}
	h.told = status
}

func (h *host) Census() leases.Load { return h.census }

// StartCensus counts only namespaces. They differ in size, and FNV-1a puts those with similar names side by side, so a
// first plan by hash would give one replica nearly everything.
func (h *host) StartCensus() {
	adapter := h.guards.Host()
	isReady := h.told.NotReady == nil || errors.Is(h.told.NotReady, replica.ErrNotJoined)
	countsObjects := h.options.Balancing != nil && h.options.Balancing.Measure == nil
	if adapter == nil || h.counting || !isReady || !countsObjects || h.options.Key != shard.Namespace {
		return
	}
	h.counting = true
	h.running.Go(func() {
		objects, err := adapter.CountObjects(h.ctx)
		if err == nil {
			census := load.Census(objects)
			h.post(h.ctx, func() { h.census = census })
		} else if h.ctx.Err() == nil {
			klog.FromContext(h.ctx).Error(err, "Cannot count the objects, so the first shares may be uneven")
		}
	})
}
