package feed

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

const (
	// lastingFailure is how long requests must have been failing before Check does.
	lastingFailure = 5 * time.Second
	// retryGap is longer than the pause between two attempts. After that long without a failure, none is being made.
	retryGap = 12 * time.Second
	// probeTimeout allows for a selector that the server has to scan a large collection for.
	probeTimeout = time.Minute
	// steadyTime is how long after a success nothing must fail, for earlier failures to be forgotten.
	steadyTime = time.Second
)

// health follows whether a feed's requests succeed.
type health struct {
	mu  sync.Mutex
	err error
	// first and last are the times of the present run of failures.
	first, last time.Time
	// workedAt is when a request first succeeded after the failure.
	workedAt time.Time
	probed   bool
	probes   singleflight.Group
}

func (h *health) failed(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.recoveredLocked() {
		h.first = time.Now()
	}
	h.last = time.Now()
	h.err, h.workedAt, h.probed = err, time.Time{}, false
}

func (h *health) recoveredLocked() bool {
	return h.err == nil || time.Since(h.last) > retryGap || !h.workedAt.IsZero() && time.Since(h.workedAt) > steadyTime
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
	if h.recoveredLocked() || h.last.Sub(h.first) < lastingFailure {
		err = nil
	}
	h.mu.Unlock()
	if !desired.IsEmpty() {
		return err
	}
	if probed {
		return nil
	}
	// The probe outlasts this call, which may be shorter.
	probe := h.probes.DoChan("", func() (any, error) { return nil, f.probe(context.WithoutCancel(ctx)) })
	select {
	case result := <-probe:
		return result.Err
	case <-ctx.Done():
		return fmt.Errorf("waiting for a first list of %s: %w", f.source.Resource.GroupResource(), ctx.Err())
	}
}

func (f *Feed) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	if _, err := f.source.Peek(ctx); err != nil {
		return fmt.Errorf("failed to list %s: %w", f.source.Resource.GroupResource(), err)
	}
	f.health.mu.Lock()
	defer f.health.mu.Unlock()
	f.health.probed, f.health.err = true, nil
	return nil
}
