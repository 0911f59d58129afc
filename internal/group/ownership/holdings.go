package ownership

import (
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Holdings is the state of each range in one replica, under one Lease. It does no I/O and reads no clock. A range goes
// through these states:
//
//	target → warm → claimed → exclusive → active → draining → releasing
type Holdings struct {
	target    shard.Set // the plan gives it to us
	warm      shard.Set // the cache holds it
	claims    []Claim   // our Lease has listed it without a break
	exclusive shard.Set // at some moment since we claimed it, nobody else did
	active    shard.Set // the cache has caught up since that moment, and work is admitted
	drains    []drain   // no more work is admitted, and some is in flight
	releasing shard.Set // all work has ended, and the program is being told

	// catchingUp is the ranges of the running catch-up that have stayed cached and exclusive ever since it began.
	catchingUp shard.Set
}

// Claim is the ranges that one write added to our Lease. The revision of that write is their fencing token.
type Claim struct {
	Ranges   shard.Set
	Revision uint64
	SentAt   time.Time
}

type drain struct {
	ranges   shard.Set
	cancelAt time.Time
}

// Target returns what the plan gives us.
func (h *Holdings) Target() shard.Set { return h.target }

// Warm returns the ranges that the cache holds in full.
func (h *Holdings) Warm() shard.Set { return h.warm }

// Active returns the ranges that admit work.
func (h *Holdings) Active() shard.Set { return h.active }

// Draining returns the ranges that admit no more work, and may have some in flight.
func (h *Holdings) Draining() (draining shard.Set) {
	for _, d := range h.drains {
		draining = draining.Union(d.ranges)
	}
	return draining
}

// Leaving returns the ranges that are draining or releasing.
func (h *Holdings) Leaving() shard.Set { return h.Draining().Union(h.releasing) }

// Claimed returns what our Lease is known to list.
func (h *Holdings) Claimed() shard.Set {
	var ranges []shard.Range
	for _, c := range h.claims {
		ranges = append(ranges, c.Ranges.Ranges()...)
	}
	return shard.NewSet(ranges...)
}

// ToCache returns what the cache must hold.
func (h *Holdings) ToCache() shard.Set { return h.target.Union(h.active).Union(h.Leaving()) }

// ToWarm returns the part of the target that the cache is not known to hold.
func (h *Holdings) ToWarm() shard.Set { return h.target.Difference(h.warm) }

// ToClaim returns what our Lease should list, given the part of the target that may yet prove too large.
func (h *Holdings) ToClaim(untried shard.Set) shard.Set {
	return h.warm.Intersect(h.target).Difference(untried).Union(h.active).Union(h.Leaving())
}

// ToCatchUp returns the ranges that will become active as soon as the cache has caught up on them.
func (h *Holdings) ToCatchUp() shard.Set {
	return h.exclusive.Intersect(h.warm).Intersect(h.target).Difference(h.active).Difference(h.Leaving())
}

// SetTarget applies the plan.
func (h *Holdings) SetTarget(target shard.Set) {
	h.target = target
	h.forgetUncached()
}

func (h *Holdings) forgetUncached() {
	h.warm = h.warm.Intersect(h.ToCache())
	h.catchingUp = h.catchingUp.Intersect(h.warm)
}

// Warmed notes that the cache holds some ranges.
func (h *Holdings) Warmed(ranges shard.Set) { h.warm = h.warm.Union(ranges.Intersect(h.target)) }

// Sending is called before a write of our Lease that lists these claims. It forgets all other claims at once, because
// the write may take effect even if it seems to fail.
func (h *Holdings) Sending(claims shard.Set) {
	for i := range h.claims {
		h.claims[i].Ranges = h.claims[i].Ranges.Intersect(claims)
	}
	h.claims = slices.DeleteFunc(h.claims, func(c Claim) bool { return c.Ranges.IsEmpty() })
	h.exclusive, h.catchingUp = h.exclusive.Intersect(claims), h.catchingUp.Intersect(claims)
}

// Stored notes a write that is known to have taken effect.
func (h *Holdings) Stored(write Claim) {
	write.Ranges = write.Ranges.Difference(h.Claimed())
	if !write.Ranges.IsEmpty() {
		h.claims = append(h.claims, write)
	}
}

// Cleared notes that nobody else claimed the ranges at some moment when our Lease was at the revision asOf. It does not
// apply to a claim that we made, or dropped and made again, after that revision.
func (h *Holdings) Cleared(ranges shard.Set, asOf uint64) {
	for _, c := range h.claims {
		if c.Revision <= asOf {
			h.exclusive = h.exclusive.Union(c.Ranges.Intersect(ranges))
		}
	}
}

// BeginCatchUp notes that the cache is asked to catch up on some ranges of ToCatchUp.
func (h *Holdings) BeginCatchUp(ranges shard.Set) { h.catchingUp = ranges }

// CaughtUp is called when the catch-up has succeeded. It activates those of its ranges that we are still entitled to
// start on, and returns their claims.
func (h *Holdings) CaughtUp() []Claim {
	ready := h.catchingUp.Intersect(h.ToCatchUp())
	h.catchingUp = shard.None()
	return h.activate(ready)
}

// Resume activates some draining ranges again, and returns their claims. Those have held throughout.
func (h *Holdings) Resume(ranges shard.Set) []Claim {
	ranges = ranges.Intersect(h.Draining())
	h.keepDraining(h.Draining().Difference(ranges))
	return h.activate(ranges)
}

func (h *Holdings) activate(ranges shard.Set) (gained []Claim) {
	h.active = h.active.Union(ranges)
	for _, c := range h.claims {
		c.Ranges = c.Ranges.Intersect(ranges)
		if !c.Ranges.IsEmpty() {
			gained = append(gained, c)
		}
	}
	return gained
}

// Drain stops admitting work in some active ranges. Work that is in flight is overdue from cancelAt on.
func (h *Holdings) Drain(ranges shard.Set, cancelAt time.Time) {
	h.active = h.active.Difference(ranges)
	h.drains = append(h.drains, drain{ranges, cancelAt})
}

// Hurry brings the deadline of every draining range forward to cancelAt, if it was later.
func (h *Holdings) Hurry(cancelAt time.Time) {
	for i, d := range h.drains {
		if cancelAt.Before(d.cancelAt) {
			h.drains[i].cancelAt = cancelAt
		}
	}
}

// Overdue returns the draining ranges whose deadline is no later than the given time.
func (h *Holdings) Overdue(by time.Time) (overdue shard.Set) {
	for _, d := range h.drains {
		if !by.Before(d.cancelAt) {
			overdue = overdue.Union(d.ranges)
		}
	}
	return overdue
}

// Release starts to let go of the draining ranges that are not busy, and returns them.
func (h *Holdings) Release(busy shard.Set) shard.Set {
	idle := h.Draining().Difference(busy)
	h.keepDraining(busy)
	h.releasing = h.releasing.Union(idle)
	return idle
}

func (h *Holdings) keepDraining(ranges shard.Set) {
	for i := range h.drains {
		h.drains[i].ranges = h.drains[i].ranges.Intersect(ranges)
	}
	h.drains = slices.DeleteFunc(h.drains, func(d drain) bool { return d.ranges.IsEmpty() })
}

// Released lets go of ranges that Release returned.
func (h *Holdings) Released(ranges shard.Set) {
	h.releasing = h.releasing.Difference(ranges)
	h.forgetUncached()
}
