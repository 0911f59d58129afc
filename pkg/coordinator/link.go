package coordinator

import (
	"context"
	"math/rand/v2"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/internal/group/replica"
)

// link connects one loop to the group's Leases, and to the system's clock.
type link struct {
	*Coordinator
	*loop
	ownership.SystemClock
	// ctx lasts until the loop has ended.
	ctx context.Context
}

func (h *link) Random() uint64 { return rand.Uint64() }

func (h *link) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, replica.Timings(h.options.Timings).RequestTimeout())
}

func (h *link) Send(verb replica.Verb, lease *coordinationv1.Lease, done func(*coordinationv1.Lease, error)) {
	h.running.Go(func() {
		ctx, cancel := h.withTimeout(h.ctx)
		defer cancel()
		result, err := h.request(ctx, verb, lease.DeepCopy()) // An encoder may write to its object.
		h.post(h.ctx, func() { done(result, err) })
	})
}

func (h *link) request(
	ctx context.Context, verb replica.Verb, lease *coordinationv1.Lease,
) (*coordinationv1.Lease, error) {
	switch verb {
	case replica.Create:
		return h.client.Create(ctx, lease, metav1.CreateOptions{})
	case replica.Update:
		// One empty entry clears the managed fields, which would otherwise be sent with each renewal to each watcher.
		lease.ManagedFields = []metav1.ManagedFieldsEntry{{}}
		return h.client.Update(ctx, lease, metav1.UpdateOptions{})
	case replica.Delete:
		unchanged := &metav1.Preconditions{UID: &lease.UID, ResourceVersion: &lease.ResourceVersion}
		return nil, h.client.Delete(ctx, lease.Name, metav1.DeleteOptions{Preconditions: unchanged})
	default:
		return h.client.Get(ctx, lease.Name, metav1.GetOptions{})
	}
}
