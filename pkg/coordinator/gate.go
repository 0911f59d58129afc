package coordinator

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/kubeshard/kubeshard/internal/slots"
)

// Causes of the cancellation of a context from Begin.
var (
	ErrLeaseLost    = errors.New("the replica's Lease was lost")
	ErrDrainTimeout = errors.New("the work was holding up a handoff")
)

// gate admits work under one Lease. Once that Lease has run out the gate never opens again,
// even if a late renewal succeeds: another replica may have taken over in between.
type gate struct {
	wake func()

	mu       sync.Mutex
	open     slots.Set
	tokens   [slots.Count]uint64
	work     map[*work]struct{}
	deadline time.Time // zero until the first renewal
	timer    *time.Timer
	expired  bool
}

func newGate(wake func()) *gate { return &gate{wake: wake, work: map[*work]struct{}{}} }

// work is the context of one piece of work.
type work struct {
	context.Context
	cancel context.CancelCauseFunc
	gate   *gate
	slot   int
	token  uint64
}

// Err looks at the clock first, because after a pause it may run before the gate's timer does.
func (w *work) Err() error {
	w.checkLease()
	return w.Context.Err()
}

// Done does the same.
func (w *work) Done() <-chan struct{} {
	w.checkLease()
	return w.Context.Done()
}

func (w *work) checkLease() {
	if !w.gate.valid(time.Now()) {
		w.cancel(ErrLeaseLost) // Another goroutine may be halfway through cancelling all work.
	}
}

type tokenKey struct{}

func (w *work) Value(key any) any {
	if key == (tokenKey{}) {
		return w.token
	}
	return w.Context.Value(key)
}

// Token returns the fencing token of a context from Begin. For any one object, each later
// owner has a larger token. A system that remembers the largest can refuse a replica that was paused.
func Token(ctx context.Context) (token uint64, ok bool) {
	token, ok = ctx.Value(tokenKey{}).(uint64)
	return token, ok
}

func (g *gate) begin(ctx context.Context, point uint64) (context.Context, func(), bool) {
	w := &work{gate: g, slot: slots.Of(point)}
	w.Context, w.cancel = context.WithCancelCause(ctx) // before the lock, as ctx may be other work
	g.mu.Lock()
	owned := g.validLocked(time.Now()) && g.open.Has(w.slot)
	if owned {
		w.token, g.work[w] = g.tokens[w.slot], struct{}{}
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
		if delete(g.work, w); !g.open.Has(w.slot) {
			g.wake()
		}
	}, true
}

func (g *gate) validLocked(now time.Time) bool { return !g.expired && now.Before(g.deadline) }

// valid reports whether the Lease holds, and cancels all work if it has just run out.
func (g *gate) valid(now time.Time) bool {
	g.mu.Lock()
	valid, due := g.validLocked(now), !g.expired && !g.deadline.IsZero()
	g.mu.Unlock()
	if !valid && due {
		g.expire()
	}
	return valid
}

func (g *gate) expire() {
	g.mu.Lock()
	g.expired, g.open = true, slots.Set{}
	if g.timer != nil {
		g.timer.Stop()
	}
	g.mu.Unlock()
	g.cancel(g.busy(), ErrLeaseLost)
	g.wake()
}

func (g *gate) hasExpired() bool {
	g.valid(time.Now())
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.expired
}

// extend moves the deadline, unless it has passed.
func (g *gate) extend(deadline time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.deadline.IsZero() {
		g.timer = time.AfterFunc(time.Until(deadline), func() { g.valid(time.Now()) })
	} else if g.validLocked(time.Now()) {
		g.timer.Reset(time.Until(deadline))
	} else {
		return
	}
	g.deadline = deadline
}

func (g *gate) admit(set slots.Set, tokenOf func(slot int) uint64) {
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

func (g *gate) close(set slots.Set) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.open = g.open.Minus(set)
}

func (g *gate) opened() slots.Set {
	g.valid(time.Now())
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.open
}

// busy returns the slots with work in flight.
func (g *gate) busy() (set slots.Set) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for w := range g.work {
		set.Add(w.slot)
	}
	return set
}

func (g *gate) cancel(set slots.Set, cause error) {
	var doomed []*work
	g.mu.Lock()
	for w := range g.work {
		if set.Has(w.slot) {
			doomed = append(doomed, w)
		}
	}
	g.mu.Unlock()
	for _, w := range doomed {
		w.cancel(cause)
	}
}
