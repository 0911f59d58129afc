package ownership

import (
	"context"
	"time"
)

// work is the context that Begin returns for one unit of work.
type work struct {
	context.Context
	cancel   context.CancelCauseFunc
	admitter *Admitter
	point    uint64
	token    uint64
	// measuredFrom is zero for work that is not measured. Admitter.mu guards it.
	measuredFrom time.Time
	// span is set once the work has a tenure, and interrupts end the contexts from UntilHandoff. Admitter.mu guards both.
	span       *span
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

// Outlived reports whether ctx has the values of work that was admitted under a Lease that is now lost. It sees through
// context.WithoutCancel.
func Outlived(ctx context.Context) bool {
	w, ok := ctx.Value(workKey{}).(*work)
	return ok && w.admitter.Expired()
}
