package ownership

import (
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Holdings is where each range stands on its way through one replica, under one Lease. It does no I/O and
// reads no clock.
//
//	target → warm → claimed → exclusive → active → draining
type Holdings struct {
	target    shard.Set // the plan gives it to us
	warm      shard.Set // the cache holds it
	claims    []Claim   // our Lease has listed it without a break
	exclusive shard.Set // nobody else claimed it, at some moment since
	active    shard.Set // the cache has caught up since that moment, and work is admitted
	drains    []drain   // no more work is admitted, and some is in flight

	// catchingUp has been exclusive ever since the present catch-up began.
	catchingUp shard.Set
}

// Claim is ranges that one write added to our Lease. Its revision is their fencing token.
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

// Active returns the ranges that admit work.
func (h *Holdings) Active() shard.Set { return h.active }

// Draining returns the ranges that admit no more work, and have not been released.
func (h *Holdings) Draining() (draining shard.Set) {
	for _, d := range h.drains {
		draining = draining.Union(d.ranges)
	}
	return draining
}

// Claimed returns what our Lease is known to list.
func (h *Holdings) Claimed() shard.Set {
	var ranges []shard.Range
	for _, c := range h.claims {
		ranges = append(ranges, c.Ranges.Ranges()...)
	}
	return shard.NewSet(ranges...)
}

// ToCache returns what the cache must hold.
func (h *Holdings) ToCache() shard.Set { return h.target.Union(h.active).Union(h.Draining()) }

// ToWarm returns the part of the target that the cache is not known to hold.
func (h *Holdings) ToWarm() shard.Set { return h.target.Difference(h.warm) }

// ToClaim returns what our Lease should list.
func (h *Holdings) ToClaim() shard.Set {
	return h.warm.Intersect(h.target).Union(h.active).Union(h.Draining())
}

// ToCatchUp returns the ranges that wait only for the cache.
func (h *Holdings) ToCatchUp() shard.Set {
	return h.exclusive.Intersect(h.warm).Intersect(h.target).Difference(h.active).Difference(h.Draining())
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

// Sending forgets all claims but these, before a write that may drop them even if it seems to fail.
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

// Cleared notes that nobody else claimed some ranges while our Lease was at a revision.
// That says nothing of a claim that was made, or made again, after it.
func (h *Holdings) Cleared(ranges shard.Set, asOf uint64) {
	for _, c := range h.claims {
		if c.Revision <= asOf {
			h.exclusive = h.exclusive.Union(c.Ranges.Intersect(ranges))
		}
	}
}

// BeginCatchUp notes that the cache is asked to catch up on some ranges of ToCatchUp.
func (h *Holdings) BeginCatchUp(ranges shard.Set) { h.catchingUp = ranges }

// CaughtUp makes the ranges of the catch-up active, as far as they are still ours to start on. It returns their claims.
func (h *Holdings) CaughtUp() (gained []Claim) {
	ready := h.catchingUp.Intersect(h.ToCatchUp())
	h.active, h.catchingUp = h.active.Union(ready), shard.None()
	for _, c := range h.claims {
		c.Ranges = c.Ranges.Intersect(ready)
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

// Hurry makes all work in draining ranges overdue by then.
func (h *Holdings) Hurry(cancelAt time.Time) {
	for i, d := range h.drains {
		if cancelAt.Before(d.cancelAt) {
			h.drains[i].cancelAt = cancelAt
		}
	}
}

// Overdue returns the draining ranges whose work was due to be cancelled by then.
func (h *Holdings) Overdue(by time.Time) (overdue shard.Set) {
	for _, d := range h.drains {
		if !by.Before(d.cancelAt) {
			overdue = overdue.Union(d.ranges)
		}
	}
	return overdue
}

// Release lets go of the draining ranges that are not busy, and returns them.
func (h *Holdings) Release(busy shard.Set) shard.Set {
	idle := h.Draining().Difference(busy)
	for i := range h.drains {
		h.drains[i].ranges = h.drains[i].ranges.Intersect(busy)
	}
	h.drains = slices.DeleteFunc(h.drains, func(d drain) bool { return d.ranges.IsEmpty() })
	h.forgetUncached()
	return idle
}
