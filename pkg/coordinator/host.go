package coordinator

import (
	"context"
	"math/rand/v2"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// host is the replica.Host of a real process: the API server, the system's clock and the program.
type host struct {
	*Coordinator
	*loop
	*recorder
	ownership.SystemClock
	// ctx lasts until the replica has ended.
	ctx context.Context
}

func (h *host) Random() uint64             { return rand.Uint64() }
func (h *host) Duties() []string           { return h.guards.Duties() }
func (h *host) HasMail() bool              { return h.guards.HasMail() }
func (h *host) Balance() *leases.Balance   { return h.balance.Load() }
func (h *host) Report() leases.Report      { return *h.report.Load() }
func (h *host) SetRanges(ranges shard.Set) { h.guards.SetRanges(ranges) }

func (h *host) UseAdmitter(admitter *ownership.Admitter) {
	if h.options.Balancing != nil && h.options.Key == shard.Namespace {
		admitter.TenureForEachPoint() // With FNV1a, namespaces of different replicas often share a slot.
	}
	h.admitter.Store(admitter)
}

func (h *host) Gained(ranges shard.Set, waited time.Duration) {
	h.metrics.handoff.Observe(waited.Seconds())
	h.guards.Gained(ranges)
	h.options.OnGain(ranges)
}

func (h *host) Lost(ranges shard.Set) {
	h.guards.Lost(ranges)
	h.options.OnLoss(ranges)
	if bystanders := h.admitter.Load().Bystanders(ranges); !bystanders.IsEmpty() {
		h.guards.Gained(bystanders)
	}
}

func (h *host) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, replica.Timings(h.options.Timings).RequestTimeout())
}

func (h *host) Send(verb replica.Verb, lease *coordinationv1.Lease, done func(*coordinationv1.Lease, error)) {
	h.running.Go(func() {
		ctx, cancel := h.withTimeout(h.ctx)
		defer cancel()
		result, err := h.request(ctx, verb, lease.DeepCopy()) // An encoder may write to its object.
		h.post(h.ctx, func() { done(result, err) })
	})
}

func (h *host) request(
	ctx context.Context, verb replica.Verb, lease *coordinationv1.Lease,
) (*coordinationv1.Lease, error) {
	switch verb {
	case replica.Create:
		return h.client.Create(ctx, lease, metav1.CreateOptions{})
	case replica.Update:
		return h.client.Update(ctx, lease, metav1.UpdateOptions{})
	case replica.Delete:
		unchanged := &metav1.Preconditions{UID: &lease.UID, ResourceVersion: &lease.ResourceVersion}
		return nil, h.client.Delete(ctx, lease.Name, metav1.DeleteOptions{Preconditions: unchanged})
	default:
		return h.client.Get(ctx, lease.Name, metav1.GetOptions{})
	}
}

func (h *host) Call(call replica.Call, ranges shard.Set, done func(error)) (cancel func()) {
	ctx, cancel := context.WithCancel(h.ctx)
	h.running.Go(func() {
		var err error
		switch call {
		case replica.WaitForSync:
			err = h.options.Cache.WaitForSync(ctx, ranges)
		case replica.CatchUp:
			err = h.options.Cache.CatchUp(ctx, ranges)
		default:
			err = h.check(ctx)
		}
		h.post(ctx, func() {
			cancel()
			if err == nil && (call == replica.WaitForSync || call == replica.CatchUp) {
				h.guards.Synced(ranges)
			}
			done(err)
		})
	})
	return cancel
}

// check fails if the program could not work now.
func (h *host) check(ctx context.Context) error {
	ctx, cancel := h.withTimeout(ctx)
	defer cancel()
	if cache, canCheck := h.options.Cache.(interface{ Check(context.Context) error }); canCheck {
		if err := cache.Check(ctx); err != nil {
			return err
		}
	}
	if err := h.options.Check(ctx); err != nil {
		return err
	}
	return h.guards.Check()
}
