package feed

import (
	"context"
	"fmt"
	"sync"
	"time"
)

const (
	// lastingFailure is how long requests must have been failing before Check does.
	lastingFailure = 5 * time.Second
	// steadyTime is how long after a success nothing must fail, for earlier failures to be forgotten.
	steadyTime = time.Second
)

// health follows whether a feed's requests succeed.
type health struct {
	mu    sync.Mutex
	err   error
	since time.Time
	// workedAt is when a request first succeeded after the failure.
	workedAt time.Time
	probed   bool
}

func (h *health) failed(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.recoveredLocked() {
		h.since = time.Now()
	}
	h.err, h.workedAt, h.probed = err, time.Time{}, false
}

func (h *health) recoveredLocked() bool {
	return h.err == nil || !h.workedAt.IsZero() && time.Since(h.workedAt) > steadyTime
}

func (h *health) worked() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.workedAt.IsZero() {
		h.workedAt = time.Now()
	}
}

// Check fails if the feed could not hold its ranges now, or any if it has none.
func (f *Feed) Check(ctx context.Context) error {
	h := &f.health
	desired, _ := f.Ranges()
	h.mu.Lock()
	probed, err := h.probed, h.err
	if h.recoveredLocked() || time.Since(h.since) < lastingFailure {
		err = nil
	}
	h.mu.Unlock()
	if !desired.IsEmpty() {
		return err
	}
	if probed {
		return nil
	}
	if _, err := f.source.peek(ctx); err != nil {
		return fmt.Errorf("failed to list %s: %w", f.source.Resource.GroupResource(), err)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.probed, h.err = true, nil
	return nil
}
