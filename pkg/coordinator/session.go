package coordinator

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/leases"
	"github.com/kubeshard/kubeshard/internal/ownership"
	"github.com/kubeshard/kubeshard/internal/slots"
)

// session is the life of one Lease. A replica that loses its Lease starts a new session
// under a new name, so no old claim can come back to life. One goroutine runs it.
type session struct {
	*Coordinator
	holdings
	planner
	view     *view
	gate     *ownership.Gate
	lease    ownLease
	replaces string

	admitted     bool
	wasPlanned   bool
	cached       *slots.Set // what the cache was last given
	missingSince map[string]time.Time

	attemptedAt time.Time // of the last write
	failed      bool
	leaveBy     time.Time // zero until the replica is told to stop
}

func newSession(c *Coordinator, group *view, replaces string) *session {
	return &session{
		Coordinator: c, view: group, gate: ownership.NewGate(c.wake), replaces: replaces,
		planner: planner{tried: map[string]time.Time{}},
		lease:   ownLease{client: c.client, group: c.options.Group, name: c.options.Group + "." + strings.ToLower(rand.Text()[:10])},
	}
}

func (s *session) leaving() bool { return !s.leaveBy.IsZero() }

// run returns when no work is in flight any more.
func (s *session) run(ctx context.Context, stop <-chan struct{}) error {
	ctx, cancel := context.WithCancel(ctx)
	s.Coordinator.gate.Store(s.gate)
	defer func() {
		cancel()
		s.calls.Wait()
		s.ready.Store(false)
		s.metrics.owned.Set(0)
		s.gate.Expire()
		for s.release(ctx, s.active); !s.draining.Empty(); s.release(ctx, slots.Set{}) {
			<-s.wakeUp
		}
	}()
	for {
		next, err := s.step(ctx)
		if errors.Is(err, ErrIncompatible) {
			s.request(ctx, func(ctx context.Context) error { return s.client.Delete(ctx, s.lease.name, metav1.DeleteOptions{}) })
		}
		if err != nil || s.lease.record.State == leases.Left || s.leaving() && s.lease.stored == nil {
			return err
		}
		timer := time.NewTimer(time.Until(next))
		select {
		case <-stop:
			stop, s.leaveBy = nil, time.Now().Add(s.options.Timings.ShutdownTimeout)
		case <-s.wakeUp:
		case <-timer.C:
		}
		timer.Stop()
	}
}

// request runs a call that the next step will repeat if it fails.
func (s *session) request(ctx context.Context, call func(context.Context) error) {
	ctx, cancel := context.WithTimeout(ctx, s.options.Timings.RenewDeadline/3)
	defer cancel()
	if err := call(ctx); err != nil && !errors.Is(err, ErrLeaseLost) {
		klog.FromContext(ctx).Error(err, "A request for the group's Leases failed; trying again")
	}
}

// step does all that can be done now, and returns when to look again at the latest.
func (s *session) step(ctx context.Context) (next time.Time, err error) {
	if s.gate.Expired() {
		return next, fmt.Errorf("%w: there was no renewal for %v", ErrLeaseLost, s.options.Timings.RenewDeadline)
	}
	var c *census
	group := s.view.snapshot()
	if echo, ok := s.lease.echo(group); ok {
		c = s.takeCensus(group, echo)
		s.metrics.unowned.Set(c.unowned(time.Now().Add(-s.options.Timings.RenewDeadline)))
		// Until the plan has named us, a replica that disagrees may yet turn out to be the older.
		if !s.admitted || !s.wasPlanned {
			if s.admitted, err = s.admission(c); err != nil {
				return next, err
			}
			_, s.wasPlanned = c.planned()[s.lease.name]
		}
	}
	if !s.admitted {
		s.release(ctx, slots.Set{})
	} else {
		s.follow(ctx, c)
	}
	s.metrics.owned.Set(s.active.Fraction())

	if s.admitted && c != nil && s.isPlanner(c) {
		s.request(ctx, func(ctx context.Context) error { return s.plan(ctx, c) })
	}
	if s.isBlind(group) {
		return time.Now().Add(s.options.Timings.RenewPeriod), nil
	}
	if !time.Now().Before(s.writeDue(c)) {
		err = s.write(ctx)
	}
	if next = s.writeDue(c); s.leaving() && s.leaveBy.After(time.Now()) && s.leaveBy.Before(next) {
		next = s.leaveBy
	}
	return next, err
}

// isBlind reports whether our writes have long stopped coming back on the watch. Such a replica
// can neither plan nor hand anything over, so it lets its Lease run out until the watch recovers.
func (s *session) isBlind(group snapshot) bool {
	if group.changedAt.After(s.unseenSince) {
		s.unseenSince = time.Time{}
	}
	return !s.unseenSince.IsZero() && time.Since(s.unseenSince) > s.options.Timings.LeaseDuration
}

// follow moves our holdings towards the plan. c is nil if the view lacks our own Lease.
func (s *session) follow(ctx context.Context, c *census) {
	var share leases.Share
	var planned, alone bool
	var give slots.Set
	if c != nil {
		share, planned = c.planned()[s.lease.name]
		give, alone = c.wanted, true
		for name, p := range c.members {
			alone = alone && (name == s.lease.name || p.record.State == leases.Leaving)
		}
	}
	// Without a plan we keep what we work on, and start on nothing.
	if planned {
		s.target = share.Slots
	}
	if s.leaving() {
		s.target = slots.Set{}
		overdue := !time.Now().Before(s.leaveBy)
		if alone || overdue {
			give = s.active
		}
		if overdue {
			s.gate.Close(s.active)
			s.gate.Cancel(s.gate.Busy(), ErrDrainTimeout)
		}
	}
	s.release(ctx, give)
	if !planned {
		return // The cache keeps the ranges of a lost Lease, which are likely to come back.
	}
	s.warmUp(ctx)
	s.acquire(ctx, c)
	if !s.leaving() && s.target.Minus(s.claimed).Empty() {
		s.ready.Store(true)
	}
}

func (s *session) record() leases.Member {
	record := leases.Member{
		Identity: s.options.Identity, Key: s.options.Key, Hash: s.options.Hash, Resources: s.options.Resources, Replaces: s.replaces,
		Duration: metav1.Duration{Duration: s.options.Timings.LeaseDuration}, Claims: s.wantedClaims(),
	}
	if s.leaving() {
		if record.State = leases.Leaving; record.Claims.Empty() {
			record.State = leases.Left
		}
	}
	return record
}

// writeDue returns when our Lease must next be written.
func (s *session) writeDue(c *census) time.Time {
	period, record := s.options.Timings.RenewPeriod, s.record()
	switch {
	case s.failed:
		return s.attemptedAt.Add(period / 4)
	case record.Claims != s.lease.record.Claims || record.State != s.lease.record.State:
		return s.attemptedAt
	case c != nil && c.nextExpiry.After(s.attemptedAt) && c.nextExpiry.Before(s.attemptedAt.Add(period)):
		return c.nextExpiry // Seeing this write come back proves that the silence lasted.
	default:
		return s.attemptedAt.Add(period)
	}
}

// write fails only if the Lease is lost.
func (s *session) write(ctx context.Context) (lost error) {
	record := s.record()
	s.keepClaims(record.Claims)
	s.attemptedAt = time.Now()
	s.request(ctx, func(ctx context.Context) error {
		w, err := s.lease.write(ctx, record)
		if s.failed = err != nil; err == nil {
			s.gate.Extend(w.sentAt.Add(s.options.Timings.RenewDeadline))
			s.confirmClaims(record.Claims, w)
			s.unseenSince = cmp.Or(s.unseenSince, w.sentAt)
			s.wake() // The view may show the write already.
		} else if errors.Is(err, ErrLeaseLost) {
			lost = err
		}
		return err
	})
	return lost
}
