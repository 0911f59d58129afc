// Package ownership tracks the state of each range in one replica, and decides whether work on an object may start.
package ownership

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/slots"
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

// Admitter decides whether work may start at a point, and tracks the work in flight. A point is open while new work
// may start there, and closed otherwise.
//
// An Admitter belongs to one Lease. Once that Lease has expired nothing opens again, even if a late renewal succeeds:
// another replica may have taken over in between.
type Admitter struct {
	clock Clock
	// wake is called when the Lease runs out, and when work ends at a point that is closed.
	wake func()

	// lost ends when the Admitter expires.
	lost     context.Context
	noteLost context.CancelFunc

	// mu guards the fields below. No other lock of ours is taken under it.
	mu     sync.Mutex
	open   shard.Set
	grants []grant // the ranges of open, in order
	work   map[*work]struct{}
	// tenures is by the Done channel of the family's parent.
	tenures    map[<-chan struct{}]*family
	bystanders shard.Set
	deadline   time.Time // zero until the first renewal
	stopTimer  func() bool
	expired    bool
	// usage is nil unless work is being measured.
	usage *Usage
	// tenureShift says which points share a span: those that are equal after this shift to the right.
	tenureShift int
}

// grant is an open range with its fencing token.
type grant struct {
	shard.Range
	token uint64
}

// NewAdmitter returns an Admitter that admits nothing yet.
func NewAdmitter(clock Clock, wake func()) *Admitter {
	a := &Admitter{
		clock: clock, wake: wake, stopTimer: func() bool { return false },
		work: map[*work]struct{}{}, tenures: map[<-chan struct{}]*family{}, tenureShift: slots.Shift,
	}
	a.lost, a.noteLost = context.WithCancel(context.Background())
	return a
}

// Begin starts work at a point, if it is open. The point is busy until done is called.
func (a *Admitter) Begin(ctx context.Context, point uint64) (_ context.Context, done func(), owned bool) {
	w := a.newWork(ctx, point) // Not under mu: if ctx is itself a work context, its Done method takes mu.
	a.mu.Lock()
	owned = a.validLocked() && a.open.Contains(point)
	if owned {
		i, _ := slices.BinarySearchFunc(a.grants, point, func(g grant, point uint64) int {
			return cmp.Compare(g.Last, point)
		})
		w.token = a.grants[i].token
		a.work[w] = struct{}{}
		if a.usage != nil && ctx.Value(unmeasuredKey{}) == nil {
			w.measuredFrom = a.clock.Now()
		}
	}
	a.mu.Unlock()
	if !owned {
		w.cancel(nil)
		return ctx, func() {}, false
	}
	return w, func() { a.end(w) }, true
}

func (a *Admitter) end(w *work) {
	w.cancel(nil)
	a.mu.Lock()
	delete(a.work, w)
	a.measureLocked(w, true)
	if !a.open.Contains(w.point) {
		a.wake()
	}
	interrupts := w.interrupts
	w.interrupts = nil
	a.mu.Unlock()
	for _, interrupt := range interrupts {
		interrupt(nil)
	}
}

// interruptLater calls interrupt when the work ends or its point is closed, which may be now.
func (a *Admitter) interruptLater(w *work, interrupt context.CancelCauseFunc) {
	a.mu.Lock()
	_, inFlight := a.work[w]
	open := a.open.Contains(w.point)
	if inFlight && open {
		w.interrupts = append(w.interrupts, interrupt)
	}
	a.mu.Unlock()
	if !open {
		interrupt(ErrReleased)
	} else if !inFlight {
		interrupt(nil)
	}
}

// Owns reports whether Begin would succeed now.
func (a *Admitter) Owns(point uint64) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.validLocked() && a.open.Contains(point)
}

func (a *Admitter) validLocked() bool { return !a.expired && a.clock.Now().Before(a.deadline) }

// Valid reports whether the Lease holds, and cancels all work if it has just run out.
func (a *Admitter) Valid() bool {
	a.mu.Lock()
	valid, running := a.validLocked(), !a.expired && !a.deadline.IsZero()
	a.mu.Unlock()
	if running && !valid {
		a.Expire()
	}
	return valid
}

// Expire closes the Admitter for good, and cancels all work.
func (a *Admitter) Expire() {
	a.mu.Lock()
	a.expired, a.open, a.grants = true, shard.None(), nil
	a.stopTimer()
	families := slices.Collect(maps.Values(a.tenures))
	a.mu.Unlock()
	a.Cancel(shard.All(), ErrLeaseLost)
	for _, f := range families {
		f.end()
	}
	a.noteLost()
	a.wake()
}

// Lost returns a context that ends when the Admitter expires.
func (a *Admitter) Lost() context.Context { return a.lost }

// HasStrays reports whether work is still in flight although the Lease is lost.
func (a *Admitter) HasStrays() bool {
	a.Valid()
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.expired && len(a.work) > 0
}

// Expired reports whether the Admitter is closed for good.
func (a *Admitter) Expired() bool {
	a.Valid()
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.expired
}

// Extend moves the deadline, unless it has passed.
func (a *Admitter) Extend(deadline time.Time) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.expired || !a.deadline.IsZero() && !a.validLocked() {
		return
	}
	a.stopTimer()
	a.deadline = deadline
	a.stopTimer = a.clock.AfterFunc(deadline.Sub(a.clock.Now()), func() { a.Valid() })
}

// Open starts admitting work in the ranges, which must be closed now, and gives that work the fencing token.
func (a *Admitter) Open(set shard.Set, token uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.expired {
		return
	}
	a.open = a.open.Union(set)
	for _, r := range set.Ranges() {
		a.grants = append(a.grants, grant{r, token})
	}
	slices.SortFunc(a.grants, func(x, y grant) int { return cmp.Compare(x.First, y.First) })
}

// Close stops admitting work in the ranges. Work in flight goes on, but its contexts from UntilHandoff end.
func (a *Admitter) Close(set shard.Set) {
	a.mu.Lock()
	a.open = a.open.Difference(set)
	var kept []grant
	for _, old := range a.grants {
		for _, r := range shard.NewSet(old.Range).Intersect(a.open).Ranges() {
			kept = append(kept, grant{r, old.token})
		}
	}
	a.grants = kept
	var interrupts []context.CancelCauseFunc
	for w := range a.work {
		if set.Contains(w.point) {
			interrupts = append(interrupts, w.interrupts...)
		}
	}
	a.mu.Unlock()
	for _, interrupt := range interrupts {
		interrupt(ErrReleased)
	}
}

// Opened returns the ranges that admit work.
func (a *Admitter) Opened() shard.Set {
	a.Valid()
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.open
}

// Busy returns the closed points at which work is in flight, and those that share a span with them. To release one of
// the latter would cancel that work.
func (a *Admitter) Busy() shard.Set {
	busy, _ := a.inFlight()
	return busy
}

// Neighbours returns the part of Busy at which no work is in flight.
func (a *Admitter) Neighbours() shard.Set {
	busy, worked := a.inFlight()
	return busy.Difference(worked)
}

func (a *Admitter) inFlight() (busy, worked shard.Set) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var sharers, points []shard.Range
	for w := range a.work {
		if !a.open.Contains(w.point) {
			sharers, points = append(sharers, w.sharersLocked()), append(points, shard.Range{First: w.point, Last: w.point})
		}
	}
	return shard.NewSet(sharers...), shard.NewSet(points...)
}

// Cancel ends the contexts of all work and all tenures in the ranges. That can end tenures outside them too; see
// TakeBystanders.
func (a *Admitter) Cancel(set shard.Set, cause error) {
	if set.IsEmpty() {
		return
	}
	var cancels []context.CancelCauseFunc
	var shared []shard.Range
	a.mu.Lock()
	for w := range a.work {
		if set.Contains(w.point) {
			cancels = append(cancels, w.cancel)
		}
	}
	for _, s := range a.takeSpansLocked(set) {
		cancels, shared = append(cancels, s.cancel), append(shared, s.points)
	}
	a.bystanders = a.bystanders.Union(shard.NewSet(shared...).Intersect(a.open))
	a.mu.Unlock()
	for _, cancel := range cancels {
		cancel(cause)
	}
}
