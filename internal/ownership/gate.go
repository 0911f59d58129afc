// Package ownership follows a range's life in one replica, and admits work on it.
package ownership

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kubeshard/kubeshard/internal/slots"
)

// Causes of the cancellation of work.
var (
	ErrLeaseLost    = errors.New("the replica's Lease was lost")
	ErrDrainTimeout = errors.New("the work was holding up a handoff")
	ErrReleased     = errors.New("the object was handed to another replica")
)

// Gate admits work under one Lease. Once that Lease has run out the gate never opens again,
// even if a late renewal succeeds: another replica may have taken over in between.
type Gate struct {
	// wake is called when the Lease runs out, and when work ends in a slot that is closed.
	wake func()

	mu       sync.Mutex
	open     slots.Set
	tokens   [slots.Count]uint64
	work     map[*work]struct{}
	tenures  map[tenureKey]*work
	deadline time.Time // zero until the first renewal
	timer    *time.Timer
	expired  bool
}

// NewGate returns a gate that admits nothing yet.
func NewGate(wake func()) *Gate {
	return &Gate{wake: wake, work: map[*work]struct{}{}, tenures: map[tenureKey]*work{}}
}

// Begin starts work at a point, if it is open. The slot is busy until done is called.
func (g *Gate) Begin(ctx context.Context, point uint64) (_ context.Context, done func(), owned bool) {
	w := g.newWork(ctx, slots.Of(point)) // before the lock, as ctx may be other work
	g.mu.Lock()
	owned = g.validLocked() && g.open.Has(w.slot)
	if owned {
		w.token = g.tokens[w.slot]
		g.work[w] = struct{}{}
	}
	g.mu.Unlock()
	if !owned {
		w.cancel(nil)
		return ctx, func() {}, false
	}
	return w, func() {
		w.cancel(nil)
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.work, w)
		if !g.open.Has(w.slot) {
			g.wake()
		}
	}, true
}

// Owns reports whether Begin would succeed now.
func (g *Gate) Owns(point uint64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.validLocked() && g.open.Has(slots.Of(point))
}

func (g *Gate) validLocked() bool { return !g.expired && time.Now().Before(g.deadline) }

// Valid reports whether the Lease holds, and cancels all work if it has just run out.
func (g *Gate) Valid() bool {
	g.mu.Lock()
	valid, running := g.validLocked(), !g.expired && !g.deadline.IsZero()
	g.mu.Unlock()
	if running && !valid {
		g.Expire()
	}
	return valid
}

// Expire closes the gate for good, and cancels all work.
func (g *Gate) Expire() {
	g.mu.Lock()
	g.expired, g.open = true, slots.Set{}
	if g.timer != nil {
		g.timer.Stop()
	}
	g.mu.Unlock()
	g.Cancel(slots.Every(), ErrLeaseLost)
	g.wake()
}

// Expired reports whether the gate is closed for good.
func (g *Gate) Expired() bool {
	g.Valid()
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.expired
}

// Extend moves the deadline, unless it has passed.
func (g *Gate) Extend(deadline time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.deadline.IsZero():
		g.timer = time.AfterFunc(time.Until(deadline), func() { g.Valid() })
	case g.validLocked():
		g.timer.Reset(time.Until(deadline))
	default:
		return
	}
	g.deadline = deadline
}

// Open admits work in the slots, each with its fencing token.
func (g *Gate) Open(set slots.Set, tokenOf func(slot int) uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.expired {
		return
	}
	g.open = g.open.Or(set)
	for slot := range set.All() {
		g.tokens[slot] = tokenOf(slot)
	}
}

// Close admits no more work in the slots.
func (g *Gate) Close(set slots.Set) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.open = g.open.Minus(set)
}

// Opened returns the slots that admit work.
func (g *Gate) Opened() slots.Set {
	g.Valid()
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.open
}

// Busy returns the slots with work in flight.
func (g *Gate) Busy() (set slots.Set) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for w := range g.work {
		set.Add(w.slot)
	}
	return set
}

// Cancel ends the contexts of all work and all tenures in the slots.
func (g *Gate) Cancel(set slots.Set, cause error) {
	if set.Empty() {
		return
	}
	var doomed []*work
	g.mu.Lock()
	for w := range g.work {
		if set.Has(w.slot) {
			doomed = append(doomed, w)
		}
	}
	for key, w := range g.tenures {
		if set.Has(w.slot) {
			doomed = append(doomed, w)
			delete(g.tenures, key)
		}
	}
	g.mu.Unlock()
	for _, w := range doomed {
		w.cancel(cause)
	}
}
