package ownership

import (
	"context"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A span is the cancellation that the tenures of one slot share. A program may keep a tenure's Done channel, so that
// must be remembered until the point is released. One for each point would pile up as objects come and go.
type span struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	// points is the one point that has used the span or, once a second has, their whole slot. taken is set once the span
	// is being cancelled. Admitter.mu guards both.
	points shard.Range
	taken  bool
}

// A family is the spans that end with one parent context.
type family struct {
	// root ends with the parent. The spans are made from it, so that each does not keep the values of one reconcile.
	root context.Context
	end  context.CancelFunc
	// spans is by slot. Admitter.mu guards it.
	spans map[uint64]*span
}

// Tenure returns a context that lasts for as long as the replica owns the work's point, and so outlives the work
// itself. It has parent's values. It ends when parent does, or when Cancel is called for a point that shares its span.
// inFlight is a context from Begin, whose done has not been called.
func Tenure(parent, inFlight context.Context) context.Context {
	w := inFlight.(*work)
	shared := w.admitter.spanOf(w.admitter.familyOf(parent), w)
	if w.Err() != nil {
		shared.cancel(context.Cause(w))
	}
	return tenure{span: shared, inFlight: w, parent: parent, values: context.WithoutCancel(parent)}
}

// familyOf calls parent only outside mu, since the Done method of a work context takes mu.
func (a *Admitter) familyOf(parent context.Context) *family {
	done := parent.Done()
	a.mu.Lock()
	f := a.tenures[done]
	a.mu.Unlock()
	if f != nil {
		return f
	}
	f = &family{spans: map[uint64]*span{}}
	f.root, f.end = context.WithCancel(parent)
	a.mu.Lock()
	defer a.mu.Unlock()
	if raced := a.tenures[done]; raced != nil {
		go f.end()
		return raced
	}
	a.tenures[done] = f
	context.AfterFunc(f.root, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.tenures, done)
	})
	return f
}

func (a *Admitter) spanOf(f *family, w *work) *span {
	a.mu.Lock()
	defer a.mu.Unlock()
	point := w.point
	alone := shard.Range{First: point, Last: point}
	s := f.spans[point>>a.tenureShift]
	if s == nil {
		s = &span{points: alone}
		s.ctx, s.cancel = context.WithCancelCause(f.root)
		f.spans[point>>a.tenureShift] = s
	} else if s.points != alone {
		s.points = slots.Run{First: slots.Of(point), Last: slots.Of(point)}.Range()
	}
	w.span = s
	return s
}

// sharersLocked returns the points whose tenures cannot end without ending that of some work.
func (w *work) sharersLocked() shard.Range {
	if w.span != nil && !w.span.taken {
		return w.span.points
	}
	return shard.Range{First: w.point, Last: w.point}
}

// takeSpansLocked removes and returns the spans that have a point in the set.
func (a *Admitter) takeSpansLocked(set shard.Set) (taken []*span) {
	touched := slots.Touching(set)
	for _, f := range a.tenures {
		for key, s := range f.spans {
			isShared := s.points.First != s.points.Last
			if set.Contains(s.points.First) || isShared && touched.Has(slots.Of(s.points.First)) {
				taken, s.taken = append(taken, s), true
				delete(f.spans, key)
			}
		}
	}
	return taken
}

// TenureForEachPoint gives each point a span of its own, instead of one for each slot. That is affordable only if the
// key has few values. It must be called before the Admitter is used.
func (a *Admitter) TenureForEachPoint() { a.tenureShift = 0 }

// TakeBystanders returns the points that are still open, but whose tenures have ended since the last call because they
// shared a span with a cancelled point. Their objects must be enqueued again, so that they get new tenures.
func (a *Admitter) TakeBystanders() shard.Set {
	a.mu.Lock()
	defer a.mu.Unlock()
	bystanders := a.bystanders.Intersect(a.open)
	a.bystanders = shard.None()
	return bystanders
}

// tenure combines the cancellation of a span with one caller's values. The fencing token comes from the caller's own
// work, because the parts of a slot can be gained at different times and so have different tokens.
type tenure struct {
	span           *span
	parent, values context.Context
	inFlight       *work
}

func (t tenure) Deadline() (time.Time, bool) { return t.parent.Deadline() }
func (t tenure) Done() <-chan struct{}       { return t.checked().Done() }
func (t tenure) Err() error                  { return t.checked().Err() }

// checked tests the Lease's deadline, as the methods of a work do.
func (t tenure) checked() context.Context {
	if !t.inFlight.admitter.Valid() {
		t.span.cancel(ErrLeaseLost)
	}
	return t.span.ctx
}

func (t tenure) Value(key any) any {
	if key == (workKey{}) {
		return t.inFlight
	}
	if value := t.values.Value(key); value != nil {
		return value
	}
	return t.span.ctx.Value(key)
}
