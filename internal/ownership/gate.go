// Package ownership tracks the state of each range in one replica, and decides whether work on an object may start.
package ownership

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/kubeshard/kubeshard/internal/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Causes of the cancellation of work.
var (
	ErrLeaseLost    = errors.New("the replica's Lease was lost")
	ErrDrainTimeout = errors.New("the work was holding up a handoff")
	ErrReleased     = errors.New("the object was handed to another replica")
)

// Clock is a monotonic clock.
type Clock interface {
	Now() time.Time
	AfterFunc(time.Duration, func()) (stop func() bool)
}

// SystemClock is the process's own.
type SystemClock struct{}

// Now implements Clock.
func (SystemClock) Now() time.Time { return time.Now() }

// AfterFunc implements Clock.
func (SystemClock) AfterFunc(d time.Duration, f func()) func() bool { return time.AfterFunc(d, f).Stop }

// Gate decides whether work may start at a point, and tracks the work in flight. It has nothing to do with feature
// gates. A point is open while new work may start there, and closed otherwise.
//
// A Gate belongs to one Lease. Once that Lease has expired the Gate never opens again, even if a late renewal succeeds:
// another replica may have taken over in between.
type Gate struct {
	clock Clock
	// wake is called when the Lease runs out, and when work ends at a point that is closed.
	wake func()

	mu        sync.Mutex
	open      shard.Set
	grants    []grant // the ranges of open, in order
	work      map[*work]struct{}
	tenures   map[tenureKey]*work
	deadline  time.Time // zero until the first renewal
	stopTimer func() bool
	expired   bool
	// usage is nil unless work is being measured.
	usage *Usage
	// tenureShift says which points share a tenure (see Tenure): those that are equal after this shift to the right.
	tenureShift int
}

// grant is an open range with its fencing token.
type grant struct {
	shard.Range
	token uint64
}

// NewGate returns a Gate that admits nothing yet.
func NewGate(clock Clock, wake func()) *Gate {
	return &Gate{
		clock: clock, wake: wake, stopTimer: func() bool { return false },
		work: map[*work]struct{}{}, tenures: map[tenureKey]*work{}, tenureShift: slots.Shift,
	}
}

// Begin starts work at a point, if it is open. The point is busy until done is called.
func (g *Gate) Begin(ctx context.Context, point uint64) (_ context.Context, done func(), owned bool) {
	w := g.newWork(ctx, point) // Not under mu: if ctx is itself a work context, its Done method takes mu.
	g.mu.Lock()
	owned = g.validLocked() && g.open.Contains(point)
	if owned {
		i, _ := slices.BinarySearchFunc(g.grants, point, func(g grant, point uint64) int {
			return cmp.Compare(g.Last, point)
		})
		w.token = g.grants[i].token
		g.work[w] = struct{}{}
		if g.usage != nil && ctx.Value(unmeasuredKey{}) == nil {
			w.measuredFrom = g.clock.Now()
		}
	}
	g.mu.Unlock()
	if !owned {
		w.cancel(nil)
		return ctx, func() {}, false
	}
	return w, func() { g.end(w) }, true
}

func (g *Gate) end(w *work) {
	w.cancel(nil)
	g.mu.Lock()
	delete(g.work, w)
	g.measureLocked(w, true)
	if !g.open.Contains(w.point) {
		g.wake()
	}
	interrupts := w.interrupts
	w.interrupts = nil
	g.mu.Unlock()
	for _, interrupt := range interrupts {
		interrupt(nil)
	}
}

// interruptLater calls interrupt when the work ends or its point is closed, which may be now.
func (g *Gate) interruptLater(w *work, interrupt context.CancelCauseFunc) {
	g.mu.Lock()
	_, inFlight := g.work[w]
	open := g.open.Contains(w.point)
	if inFlight && open {
		w.interrupts = append(w.interrupts, interrupt)
	}
	g.mu.Unlock()
	if !open {
		interrupt(ErrReleased)
	} else if !inFlight {
		interrupt(nil)
	}
}

// Owns reports whether Begin would succeed now.
func (g *Gate) Owns(point uint64) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.validLocked() && g.open.Contains(point)
}

func (g *Gate) validLocked() bool { return !g.expired && g.clock.Now().Before(g.deadline) }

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

// Expire closes the Gate for good, and cancels all work.
func (g *Gate) Expire() {
	g.mu.Lock()
	g.expired, g.open, g.grants = true, shard.None(), nil
	g.stopTimer()
	g.mu.Unlock()
	g.Cancel(shard.All(), ErrLeaseLost)
	g.wake()
}

// Expired reports whether the Gate is closed for good.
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
	if g.expired || !g.deadline.IsZero() && !g.validLocked() {
		return
	}
	g.stopTimer()
	g.deadline = deadline
	g.stopTimer = g.clock.AfterFunc(deadline.Sub(g.clock.Now()), func() { g.Valid() })
}

// Open starts admitting work in the ranges, which must be closed now, and gives that work the fencing token.
func (g *Gate) Open(set shard.Set, token uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.expired {
		return
	}
	g.open = g.open.Union(set)
	for _, r := range set.Ranges() {
		g.grants = append(g.grants, grant{r, token})
	}
	slices.SortFunc(g.grants, func(a, b grant) int { return cmp.Compare(a.First, b.First) })
}

// Close stops admitting work in the ranges. Work in flight goes on, but its contexts from UntilHandoff end.
func (g *Gate) Close(set shard.Set) {
	g.mu.Lock()
	g.open = g.open.Difference(set)
	var kept []grant
	for _, old := range g.grants {
		for _, r := range shard.NewSet(old.Range).Intersect(g.open).Ranges() {
			kept = append(kept, grant{r, old.token})
		}
	}
	g.grants = kept
	var interrupts []context.CancelCauseFunc
	for w := range g.work {
		if set.Contains(w.point) {
			interrupts = append(interrupts, w.interrupts...)
		}
	}
	g.mu.Unlock()
	for _, interrupt := range interrupts {
		interrupt(ErrReleased)
	}
}

// Opened returns the ranges that admit work.
func (g *Gate) Opened() shard.Set {
	g.Valid()
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.open
}

// Busy returns the slots in which work is in flight at a point that is closed.
func (g *Gate) Busy() shard.Set {
	g.mu.Lock()
	defer g.mu.Unlock()
	var busy slots.Set
	for w := range g.work {
		if !g.open.Contains(w.point) {
			busy.Add(slots.Of(w.point))
		}
	}
	return busy.Ranges()
}

// Cancel ends the contexts of all work and all tenures in the ranges. A tenure may cover a whole slot, so this can also
// end tenures outside them; see Bystanders.
func (g *Gate) Cancel(set shard.Set, cause error) {
	if set.IsEmpty() {
		return
	}
	var doomed []*work
	g.mu.Lock()
	for w := range g.work {
		if set.Contains(w.point) {
			doomed = append(doomed, w)
		}
	}
	touched := set
	if g.tenureShift > 0 {
		touched = slots.Touching(set).Ranges()
	}
	for key, w := range g.tenures {
		if touched.Contains(w.point) {
			doomed = append(doomed, w)
			delete(g.tenures, key)
		}
	}
	g.mu.Unlock()
	for _, w := range doomed {
		w.cancel(cause)
	}
}
