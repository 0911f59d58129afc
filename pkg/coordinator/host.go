package coordinator

import (
	"context"
	"fmt"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// host is the replica.Host of a real process: the API server, the system's clock and the program.
type host struct {
	link
	*recorder
	// lastHook is closed when the program's hooks have returned from all that they have been told so far.
	lastHook chan struct{}
	// told is what tellAdapter was last given.
	told replica.Status
}

func (h *host) Duties() []string           { return h.guards.Duties() }
func (h *host) Scopes() map[string]string  { return h.guards.Scopes() }
func (h *host) HasMail() bool              { return h.mail.box.HasMail() }
func (h *host) Balance() *leases.Balance   { return h.balance.Load() }
func (h *host) Report() leases.Report      { return *h.report.Load() }
func (h *host) SetRanges(ranges shard.Set) { h.guards.SetRanges(ranges) }

func (h *host) UseAdmitter(admitter *ownership.Admitter) {
	if h.options.Key == shard.Namespace {
		admitter.TenureForEachPoint() // With FNV1a, many namespaces share a slot.
	}
	h.admitter.Store(admitter)
}

func (h *host) Gained(ranges shard.Set, waited time.Duration) {
	h.metrics.handoff.Observe(waited.Seconds())
	go h.guards.Gained(ranges)()
	awaitTurn, endTurn := h.nextTurn()
	go func() {
		defer endTurn()
		awaitTurn()
		h.options.OnGain(ranges)
	}()
}

func (h *host) Resumed(ranges shard.Set) { go h.guards.Gained(ranges)() }

func (h *host) Lost(ranges shard.Set, done func()) {
	if bystanders := h.admitter.Load().TakeBystanders(); !bystanders.IsEmpty() {
		h.Resumed(bystanders)
	}
	awaitTurn, endTurn := h.nextTurn()
	go func() {
		defer endTurn()
		release := h.guards.Lost(ranges)
		awaitTurn()
		release()
		h.options.OnLoss(ranges)
		h.post(h.ctx, done)
	}()
}

// nextTurn lets the program's hooks run one at a time and in order, beside the loop that renews the Lease.
func (h *host) nextTurn() (await, end func()) {
	previous, own := h.lastHook, make(chan struct{})
	h.lastHook = own
	return func() {
		if previous != nil {
			<-previous
		}
	}, func() { close(own) }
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
		case replica.Collect:
			h.collect(ctx)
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
	err := h.options.Check(ctx)
	if err == nil {
		err = h.guards.Check()
	}
	// A program that has not started is most often waiting for an informer, and cannot tell why that has not synced.
	if adapter := h.guards.Host(); err != nil && adapter != nil {
		if failures := adapter.Failures(); failures != nil {
			return fmt.Errorf("%w: %w", err, failures)
		}
	}
	return err
}
