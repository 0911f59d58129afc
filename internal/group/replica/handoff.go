package replica

import (
	"errors"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// hadMemory is for how many Lease durations a replica asks to get back a share that it lost.
const hadMemory = 20

// neighbourWait is how long the objects that cannot leave before some work has ended pause for that.
const neighbourWait = time.Second

// obey applies an order. Orders come from both watches, so this one may be older than the previous one.
func (r *Replica) obey(order leases.Order) {
	s := r.session
	// Only an order from the same plan or a later one changes the target. If there is no plan, we keep what we have.
	if order.Plan != 0 && order.Plan >= s.plan {
		if order.Refused {
			r.refuse(errors.New(order.Standby))
			return
		}
		if order.Standby != "" && order.Standby != s.standby {
			r.noteStandby(order.Standby)
		}
		if order.Share.IsEmpty() {
			r.rememberShare(s.holdings.Target())
		}
		s.plan, s.standby, s.kept = order.Plan, order.Standby, order.Keep.Intersect(r.promised())
		r.offer(order.Share.Union(s.kept), order.Kills)
	} else if s.plan == 0 && !order.Prepare.IsEmpty() {
		s.preparing = true
		r.offer(order.Prepare.Set, order.Kills)
	}
	r.stopWork(order.Give.Difference(s.holdings.Target()).Difference(s.admitter.Busy()), r.now.Add(r.DrainTimeout))
	s.holdings.Cleared(order.Clear.Set, order.AsOf)
	r.noteWaiting(order.WaitsFor)
}

// promised returns the ranges that the replica claims and has yet to start on.
func (r *Replica) promised() shard.Set {
	h := &r.session.holdings
	return h.ToClaim(r.room.Trying()).Difference(h.Active()).Difference(h.Leaving())
}

// offer gives the Intake a share. A replica that is stopping takes only what it has promised.
func (r *Replica) offer(share shard.Set, kills int) {
	h := &r.session.holdings
	if r.stopping() {
		share = share.Intersect(r.promised())
	}
	r.room.Offer(share, h.Active(), kills)
	h.SetTarget(r.room.Taken())
}

func (r *Replica) rememberShare(share shard.Set) {
	if !share.IsEmpty() && !r.now.Before(r.hadTill) {
		r.had, r.hadTill = share, r.now.Add(hadMemory*r.LeaseDuration)
	}
}

// stopWork stops admitting work in the ranges. Work that is still in flight at cancelAt is cancelled then.
func (r *Replica) stopWork(ranges shard.Set, cancelAt time.Time) {
	s := r.session
	ranges = ranges.Intersect(s.holdings.Active())
	if !ranges.IsEmpty() {
		s.admitter.Close(ranges)
		s.holdings.Drain(ranges, cancelAt)
	}
}

// release advances the ranges that the replica is giving up: it cancels overdue work and releases what is idle.
func (r *Replica) release() {
	s := r.session
	if r.stopping() {
		// Even if no successor is ready, stop starting work before the deadline, so that work in flight can finish.
		if lastCall := r.leaveBy.Add(-r.ShutdownTimeout / 4); r.now.Before(lastCall) {
			r.offer(r.room.Offered(), 0)
			r.wakeAt(lastCall)
		} else {
			r.offer(shard.None(), 0)
			r.stopWork(s.holdings.Active(), r.leaveBy)
		}
		r.wakeAt(r.leaveBy)
		if !r.now.Before(r.leaveBy) {
			s.holdings.Hurry(r.now)
		}
	}
	s.admitter.Cancel(s.holdings.Overdue(r.now), ownership.ErrDrainTimeout)
	r.releaseIdle()
	r.resumeNeighbours()
}

// resumeNeighbours goes back to work on the objects that long work keeps from leaving. The order to give them up is
// repeated, and is obeyed once that work has ended or has been cancelled.
func (r *Replica) resumeNeighbours() {
	s := r.session
	if r.stopping() || s.holdings.Draining().IsEmpty() || s.admitter.Expired() {
		return
	}
	waited := s.holdings.Overdue(r.now.Add(r.DrainTimeout - neighbourWait))
	if resumed := r.open(s.holdings.Resume(s.admitter.Neighbours().Intersect(waited))); !resumed.IsEmpty() {
		r.host.Resumed(resumed)
	}
}

// releaseIdle lets go of each draining range as its last work ends.
func (r *Replica) releaseIdle() {
	s := r.session
	if s.holdings.Draining().IsEmpty() {
		return
	}
	if idle := s.holdings.Release(s.admitter.Busy()); !idle.IsEmpty() {
		r.noteReleased(idle)
		s.admitter.Cancel(idle, ownership.ErrReleased)
		r.host.Lost(idle, func() { s.holdings.Released(idle) })
	}
}

// acquire advances the ranges that the replica is gaining: it has the cache sync them and catch up, and starts work.
func (r *Replica) acquire() {
	s, h := r.session, &r.session.holdings
	if s.plan == 0 && !s.preparing {
		return
	}
	h.Warmed(s.warming.collect(h.ToWarm()))
	r.takeIn()
	if cached := h.ToCache(); !cached.Equal(r.cached) {
		if !cached.Covers(r.cached) {
			r.room.Shrunk(r.room.use)
		}
		r.cached = cached
		r.host.SetRanges(cached)
	}
	r.meetNeed()
	s.warming.collect(h.ToWarm()) // This ends the call for a step that has been broken off.
	r.startCall(&s.warming, WaitForSync, h.ToWarm())

	if !s.catching.collect(h.ToCatchUp()).IsEmpty() {
		r.startWork(h.CaughtUp())
	}
	if ranges := h.ToCatchUp(); r.startCall(&s.catching, CatchUp, ranges) {
		h.BeginCatchUp(ranges)
	}
	wanted := r.room.Offered().Difference(r.room.NoRoom())
	if s.standby != "" || !wanted.IsEmpty() && h.Claimed().Covers(wanted) {
		s.synced = true
	}
}

func (r *Replica) startWork(claims []ownership.Claim) {
	if gained := r.open(claims); !gained.IsEmpty() {
		r.noteGained(gained)
		r.host.Gained(gained, r.now.Sub(claims[0].SentAt))
	}
}

func (r *Replica) open(claims []ownership.Claim) (opened shard.Set) {
	for _, claim := range claims {
		r.session.admitter.Open(claim.Ranges, claim.Revision)
		opened = opened.Union(claim.Ranges)
	}
	return opened
}

// cacheCall tracks the asynchronous calls of one kind, such as WaitForSync. Only one runs at a time.
type cacheCall struct {
	ranges    shard.Set
	cancel    func() // nil if none is running
	succeeded bool
	retryAt   time.Time
	// since is when the cache was first asked for what is still outstanding, or zero. err is the error of the last
	// attempt since then.
	since time.Time
	err   error
}

func (c *cacheCall) stop() {
	if c.cancel != nil {
		c.cancel()
	}
	c.cancel = nil
}

// collect returns the ranges of a call that has succeeded, as far as they are still wanted. It cancels a running call
// if some of its ranges are no longer wanted.
func (c *cacheCall) collect(wanted shard.Set) (done shard.Set) {
	if c.succeeded {
		done = c.ranges.Intersect(wanted)
	}
	if c.succeeded || wanted.IsEmpty() {
		c.stop()
		*c = cacheCall{}
	} else if !wanted.Covers(c.ranges) {
		c.stop()
	}
	return done
}

// startCall reports whether it has started a call.
func (r *Replica) startCall(c *cacheCall, call Call, ranges shard.Set) bool {
	if c.cancel != nil || ranges.IsEmpty() {
		return false
	}
	if r.now.Before(c.retryAt) {
		r.wakeAt(c.retryAt)
		return false
	}
	if c.since.IsZero() {
		c.since = r.now
	}
	c.ranges = ranges
	c.cancel = r.host.Call(call, ranges, func(err error) {
		c.cancel, c.succeeded, c.err = nil, err == nil, err
		if err != nil {
			r.logger.Error(err, "The cache is not ready; trying again")
			c.retryAt = r.host.Now().Add(r.RenewPeriod)
		}
	})
	return true
}
