package coordinator

import (
	"context"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// holdings is where each slot stands on its way through this replica:
//
//	target → warm → claimed → exclusive → active → draining
type holdings struct {
	target    slots.Set // the plan gives it to us
	warm      slots.Set // the cache holds it
	claimed   slots.Set // our Lease has listed it without a break since claims[slot]
	exclusive slots.Set // nobody else claimed it at or after that write
	active    slots.Set // the cache has caught up, and work is admitted
	draining  slots.Set // no more work is admitted, and some is in flight

	claims    [slots.Count]write
	drainedBy [slots.Count]time.Time

	warming, catchingUp *cacheCall
	calls               sync.WaitGroup
}

// wantedClaims is what our Lease should list.
func (h *holdings) wantedClaims() slots.Set {
	return h.warm.And(h.target).Or(h.active).Or(h.draining)
}

// keepClaims forgets all others, before a write that may drop them even if it seems to fail.
func (h *holdings) keepClaims(claims slots.Set) {
	h.claimed, h.exclusive = h.claimed.And(claims), h.exclusive.And(claims)
	if h.catchingUp != nil {
		h.catchingUp.slots = h.catchingUp.slots.And(claims)
	}
}

func (h *holdings) confirmClaims(claims slots.Set, w write) {
	for slot := range claims.Minus(h.claimed).All() {
		h.claims[slot] = w
	}
	h.claimed = claims
}

// cacheCall is a wait for the cache, beside the loop that renews.
type cacheCall struct {
	slots  slots.Set
	cancel context.CancelFunc
	result chan error
}

func (s *session) callCache(ctx context.Context, set slots.Set, call func(context.Context, shard.Set) error) *cacheCall {
	ctx, cancel := context.WithCancel(ctx)
	c := &cacheCall{slots: set, cancel: cancel, result: make(chan error, 1)}
	s.calls.Go(func() {
		defer cancel()
		err := call(ctx, set.Ranges())
		if err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "The cache is not ready; trying again")
			select {
			case <-ctx.Done():
			case <-time.After(s.options.Timings.RenewPeriod):
			}
		}
		c.result <- err
		s.wake()
	})
	return c
}

// collect returns the slots of a call that has succeeded. It forgets a call that has ended, or that is for other slots than the wanted.
func collect(call **cacheCall, wanted slots.Set) (done slots.Set) {
	c := *call
	if c == nil {
		return done
	}
	select {
	case err := <-c.result:
		if err == nil {
			done = c.slots.And(wanted)
		}
	default:
		if c.slots.Minus(wanted).Empty() && !c.slots.Empty() {
			return done
		}
	}
	c.cancel()
	*call = nil
	return done
}

// release stops work on the slots, and lets go of each as its last work ends.
func (s *session) release(ctx context.Context, set slots.Set) {
	now := time.Now()
	set = set.And(s.active)
	s.gate.Close(set)
	s.active, s.draining = s.active.Minus(set), s.draining.Or(set)
	var overdue slots.Set
	for slot := range s.draining.All() {
		if set.Has(slot) {
			s.drainedBy[slot] = now.Add(s.options.Timings.DrainTimeout)
		} else if !now.Before(s.drainedBy[slot]) {
			overdue.Add(slot)
		}
	}
	s.gate.Cancel(overdue, ErrDrainTimeout)
	if idle := s.draining.Minus(s.gate.Busy()); !idle.Empty() {
		s.draining = s.draining.Minus(idle)
		klog.FromContext(ctx).V(1).Info("Released ranges", "share", idle.Fraction(), "owned", s.active.Fraction())
		s.gate.Cancel(idle, ErrReleased)
		s.guards.Lost(idle.Ranges())
		s.options.OnLoss(idle.Ranges())
	}
}

// warmUp gives the cache its ranges, and notes which are synced.
func (s *session) warmUp(ctx context.Context) {
	cached := s.target.Or(s.active).Or(s.draining)
	s.warm = s.warm.Or(collect(&s.warming, s.target)).And(cached)
	if s.cached == nil || *s.cached != cached {
		s.cached = &cached
		s.guards.SetRanges(cached.Ranges())
	}
	if cold := s.target.Minus(s.warm); s.warming == nil && !cold.Empty() {
		s.warming = s.callCache(ctx, cold, s.options.Cache.WaitForSync)
	}
}

// acquire starts work on claimed slots that nobody else has, once the cache shows their last owner's writes.
func (s *session) acquire(ctx context.Context, c *census) {
	waiting := s.claimed.And(s.target).Minus(s.active).Minus(s.draining)
	if !c.unknown {
		for slot := range waiting.Minus(c.claimed).All() {
			if s.claims[slot].revision <= c.echo.revision {
				s.exclusive.Add(slot)
			}
		}
	}
	waiting = waiting.And(s.exclusive)
	if gained := collect(&s.catchingUp, waiting); !gained.Empty() {
		first := time.Now()
		s.gate.Open(gained, func(slot int) uint64 {
			if s.claims[slot].sentAt.Before(first) {
				first = s.claims[slot].sentAt
			}
			return s.claims[slot].revision
		})
		s.active, waiting = s.active.Or(gained), waiting.Minus(gained)
		s.metrics.handoff.Observe(time.Since(first).Seconds())
		klog.FromContext(ctx).Info("Gained ranges", "share", gained.Fraction(), "owned", s.active.Fraction())
		s.guards.Gained(gained.Ranges())
		s.options.OnGain(gained.Ranges())
	}
	if s.catchingUp == nil && !waiting.Empty() {
		s.catchingUp = s.callCache(ctx, waiting, s.options.Cache.CatchUp)
	}
}
