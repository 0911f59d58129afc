package feed

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

const (
	// lastingFailure is how long requests must have been failing before Check reports it.
	lastingFailure = 5 * time.Second
	// retryGap is longer than any pause between retries. If nothing has failed for that long, the failing request is
	// taken to be no longer retried.
	retryGap = 12 * time.Second
	// probeTimeout allows for a selector that the server has to scan a large collection for.
	probeTimeout = time.Minute
	// Earlier failures are forgotten once a success has been followed by steadyTime without a failure.
	steadyTime = time.Second
)

// health follows whether a feed's requests succeed.
type health struct {
	mu  sync.Mutex
	err error
	// first and last are the times of the first and the latest failure in the present series.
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

// Check fails if the feed's requests have been failing for some seconds. A feed with no ranges makes no requests, so
// Check then lists one object to see whether it could.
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
	// The probe may take longer than ctx allows, so it runs on, and a later call can use its result.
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
