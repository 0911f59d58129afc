package ownership

import (
	"context"
	"time"
)

// Usage is the time spent working at each point. Pieces counts the units of work that finished.
type Usage struct {
	Spent  map[uint64]time.Duration
	Pieces int
}

type unmeasuredKey struct{}

// Unmeasured marks a context so that work begun with it does not count towards its range's load.
func Unmeasured(ctx context.Context) context.Context {
	return context.WithValue(ctx, unmeasuredKey{}, true)
}

// TakeUsage returns the usage since the last call. Measuring starts with the first call.
func (a *Admitter) TakeUsage() (usage Usage) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.usage != nil {
		for w := range a.work {
			a.measureLocked(w, false)
		}
		usage = *a.usage
	}
	a.usage = &Usage{Spent: map[uint64]time.Duration{}}
	return usage
}

func (a *Admitter) measureLocked(w *work, ended bool) {
	if w.measuredFrom.IsZero() {
		return
	}
	now := a.clock.Now()
	a.usage.Spent[w.point] += now.Sub(w.measuredFrom)
	w.measuredFrom = now
	if ended {
		a.usage.Pieces++
		w.measuredFrom = time.Time{}
	}
}
