package ownership

import (
	"context"
	"time"

	"github.com/kubeshard/kubeshard/internal/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// work is the context of one piece of work, or of a tenure.
type work struct {
	context.Context
	cancel context.CancelCauseFunc
	gate   *Gate
	point  uint64
	token  uint64
	// measuredFrom is zero for work that is not measured. The gate's lock guards it.
	measuredFrom time.Time
	// interrupts end the contexts from UntilHandoff. The gate's lock guards them.
	interrupts []context.CancelCauseFunc
}

func (g *Gate) newWork(ctx context.Context, point uint64) *work {
	w := &work{gate: g, point: point}
	w.Context, w.cancel = context.WithCancelCause(ctx)
	return w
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
	if !w.gate.Valid() {
		w.cancel(ErrLeaseLost) // Another goroutine may be halfway through cancelling all work.
	}
}

type workKey struct{}

func (w *work) Value(key any) any {
	if key == (workKey{}) {
		return w
	}
	return w.Context.Value(key)
}

// Token returns the fencing token of a context from Begin or Tenure.
func Token(ctx context.Context) (token uint64, ok bool) {
	w, ok := ctx.Value(workKey{}).(*work)
	if !ok {
		return 0, false
	}
	return w.token, true
}

// UntilHandoff returns a context that also ends when the work of ctx does, or when its point is closed.
func UntilHandoff(ctx context.Context) context.Context {
	w, ok := ctx.Value(workKey{}).(*work)
	if !ok {
		return ctx
	}
	ctx, cancel := context.WithCancelCause(ctx)
	w.gate.interruptLater(w, cancel)
	return ctx
}

// tenureKey lets all parents that end together share one tenure of a slot.
// A context for each call would stay registered with its parent until the slot is released.
type tenureKey struct {
	span       uint64
	parentDone <-chan struct{}
}

// Tenure returns a context with parent's values that outlasts a piece of work. It ends when parent does,
// or when the slot of the work is cancelled. inFlight is a context from Begin, whose done has not been called.
func Tenure(parent, inFlight context.Context) context.Context {
	w := inFlight.(*work)
	g, key := w.gate, tenureKey{w.point >> w.gate.tenureShift, parent.Done()}
	g.mu.Lock()
	shared := g.tenures[key]
	g.mu.Unlock()
	if shared == nil {
		shared = g.startTenure(parent, key, w)
	}
	if w.Err() != nil {
		shared.cancel(context.Cause(w))
	}
	return tenure{work: shared, inFlight: w, values: context.WithoutCancel(parent)}
}

func (g *Gate) startTenure(parent context.Context, key tenureKey, first *work) *work {
	started := g.newWork(parent, first.point) // before the lock, as parent may be other work
	g.mu.Lock()
	existing := g.tenures[key]
	if existing == nil {
		g.tenures[key] = started
	}
	g.mu.Unlock()
	if existing != nil {
		started.cancel(nil)
		return existing
	}
	context.AfterFunc(started.Context, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.tenures[key] == started {
			delete(g.tenures, key)
		}
	})
	return started
}

// TenureForEachPoint is for a key with few values. It must be called before the gate is used.
func (g *Gate) TenureForEachPoint() { g.tenureShift = 0 }

// Bystanders returns the open points whose tenures have ended with those of some ranges,
// because they share a slot. Their objects must be worked on again, to be given new ones.
func (g *Gate) Bystanders(cancelled shard.Set) shard.Set {
	if g.tenureShift == 0 {
		return shard.None()
	}
	return slots.Touching(cancelled).Ranges().Intersect(g.Opened())
}

// tenure is a shared context with one caller's values. Its token is that of the caller's own
// work, because the parts of a slot can be gained at different times.
type tenure struct {
	*work
	inFlight *work
	values   context.Context
}

func (t tenure) Value(key any) any {
	if key == (workKey{}) {
		return t.inFlight
	}
	if value := t.values.Value(key); value != nil {
		return value
	}
	return t.work.Value(key)
}
