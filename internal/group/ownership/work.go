package ownership

import (
	"context"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// work is the context that Begin returns for one unit of work. It also underlies the contexts of Tenure.
type work struct {
	context.Context
	cancel   context.CancelCauseFunc
	admitter *Admitter
	point    uint64
	token    uint64
	// measuredFrom is zero for work that is not measured. Admitter.mu guards it.
	measuredFrom time.Time
	// interrupts end the contexts from UntilHandoff. Admitter.mu guards them.
	interrupts []context.CancelCauseFunc
}

func (a *Admitter) newWork(ctx context.Context, point uint64) *work {
	w := &work{admitter: a, point: point}
	w.Context, w.cancel = context.WithCancelCause(ctx)
	return w
}

// Err checks the Lease's deadline first. After the process was paused, Err may run before the Admitter's timer fires.
func (w *work) Err() error {
	w.checkLease()
	return w.Context.Err()
}

// Done checks the Lease's deadline first, as Err does.
func (w *work) Done() <-chan struct{} {
	w.checkLease()
	return w.Context.Done()
}

func (w *work) checkLease() {
	if !w.admitter.Valid() {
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
	w.admitter.interruptLater(w, cancel)
	return ctx
}

// tenureKey identifies a shared tenure: there is one for each slot (or point) and each parent Done channel. If every
// call made a context of its own, they would pile up in the parent until the slot is released.
type tenureKey struct {
	span       uint64
	parentDone <-chan struct{}
}

// Tenure returns a context that lasts for as long as the replica owns the work's point, and so outlives the work
// itself. It has parent's values. It ends when parent does, or when Cancel is called for any part of the point's slot.
// inFlight is a context from Begin, whose done has not been called.
func Tenure(parent, inFlight context.Context) context.Context {
	w := inFlight.(*work)
	a, key := w.admitter, tenureKey{w.point >> w.admitter.tenureShift, parent.Done()}
	a.mu.Lock()
	shared := a.tenures[key]
	a.mu.Unlock()
	if shared == nil {
		shared = a.startTenure(parent, key, w)
	}
	if w.Err() != nil {
		shared.cancel(context.Cause(w))
	}
	return tenure{work: shared, inFlight: w, values: context.WithoutCancel(parent)}
}

func (a *Admitter) startTenure(parent context.Context, key tenureKey, first *work) *work {
	started := a.newWork(parent, first.point) // Not under mu: the Done method of a work context takes mu.
	a.mu.Lock()
	existing := a.tenures[key]
	if existing == nil {
		a.tenures[key] = started
	}
	a.mu.Unlock()
	if existing != nil {
		started.cancel(nil)
		return existing
	}
	context.AfterFunc(started.Context, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.tenures[key] == started {
			delete(a.tenures, key)
		}
	})
	return started
}

// TenureForEachPoint gives each point a tenure of its own, instead of one for each slot. That is affordable only if the
// key has few values. It must be called before the Admitter is used.
func (a *Admitter) TenureForEachPoint() { a.tenureShift = 0 }

// Bystanders returns the points that are still open, but whose tenures ended because they share a slot with the
// cancelled ranges. Their objects must be enqueued again, so that they get new tenures.
func (a *Admitter) Bystanders(cancelled shard.Set) shard.Set {
	if a.tenureShift == 0 {
		return shard.None()
	}
	return slots.Touching(cancelled).Ranges().Intersect(a.Opened())
}

// tenure combines the cancellation of a shared context with one caller's values. The fencing token comes from the
// caller's own work, because the parts of a slot can be gained at different times and so have different tokens.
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
