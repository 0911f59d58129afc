package feed

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

const (
	// Lasting is how long requests must have been failing for that to be more than a hiccup.
	Lasting = 3 * time.Second
	// probeTimeout allows for a selector that the server has to scan a large collection for.
	probeTimeout = time.Minute
)

// ErrTrouble is the error of a wait whose Patience has run out.
var ErrTrouble = errors.New("the informer is not making progress")

// Trouble says why a feed may not be making progress. Its zero value means that nothing is known to be wrong.
type Trouble struct {
	// Err is the latest error of a request that keeps failing, and For the time from the first failure to that one.
	// Steady is the same for the failures since the last that had another status. A server that has just come back from a
	// long outage may refuse a request that it will soon allow.
	Err         error
	For, Steady time.Duration
	// InProgram is how long the present call of the program's transform or index functions has taken.
	InProgram time.Duration
}

func (t Trouble) asError(resource schema.GroupResource) error {
	if t.Err == nil {
		return fmt.Errorf("%w: a transform or an index function of %s has not returned", ErrTrouble, resource)
	}
	return fmt.Errorf("%w: %w", ErrTrouble, t.Err)
}

// An activity is a kind of request, which is retried until it succeeds or is no longer needed.
type activity int

const (
	listing activity = iota
	watching
	peeking
	activities
)

// health follows whether a feed's requests succeed.
type health struct {
	probes singleflight.Group

	// mu guards the fields below. It may be taken under Feed.mu, and no other lock is taken under it.
	mu       sync.Mutex
	failures [activities]struct {
		err                     error
		first, firstAlike, last time.Time
	}
	// served is set once a list has succeeded, and probed while nothing has failed since a probe did.
	served, probed bool
	// These are zero unless such a call is running.
	programSince, sinkSince time.Time
}

// noteOutcome takes nil for a success, and for a request that is no longer retried.
func (f *Feed) noteOutcome(of activity, err error) {
	h := &f.health
	h.mu.Lock()
	failure := &h.failures[of]
	if failure.err == nil {
		failure.first = time.Now()
	}
	if failure.err == nil || !areAlike(err, failure.err) {
		failure.firstAlike = time.Now()
	}
	failure.err, failure.last = err, time.Now()
	h.probed = h.probed && err == nil
	h.mu.Unlock()
	if err != nil {
		f.changed.Notify()
		f.wake()
	}
}

func areAlike(a, b error) bool {
	return IsRefusal(a) == IsRefusal(b) && apierrors.ReasonForError(a) == apierrors.ReasonForError(b)
}

func (f *Feed) fail(ctx context.Context, of activity, err error) {
	if ctx.Err() == nil {
		f.noteOutcome(of, err)
		f.report(ctx, err)
	}
}

func (f *Feed) listError(err error) error {
	return fmt.Errorf("failed to list %s: %w", f.Source.Resource.GroupResource(), err)
}

func (h *health) noteServed() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.served = true
}

// inCall sets one of the health's times until the function that it returns is called.
func (h *health) inCall(since *time.Time) (end func()) {
	set := func(t time.Time) {
		h.mu.Lock()
		defer h.mu.Unlock()
		*since = t
	}
	set(time.Now())
	return func() { set(time.Time{}) }
}

// Trouble returns the failure that has lasted longest.
func (f *Feed) Trouble() Trouble {
	trouble, _ := f.health.trouble()
	return trouble
}

func (h *health) trouble() (trouble Trouble, served bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, failure := range h.failures {
		if lasted := failure.last.Sub(failure.first); failure.err != nil && lasted >= trouble.For {
			trouble.Err, trouble.For, trouble.Steady = failure.err, lasted, failure.last.Sub(failure.firstAlike)
		}
	}
	for _, since := range []time.Time{h.programSince, h.sinkSince} {
		if !since.IsZero() {
			trouble.InProgram = max(trouble.InProgram, time.Since(since))
		}
	}
	return trouble, h.served
}

// isGone reports whether the resource was served and no longer is, as after its CRD was deleted. It then has no objects
// to wait for, and the Sink keeps what it has, as the store of a stock informer does.
func (h *health) isGone() bool {
	trouble, served := h.trouble()
	return served && trouble.Steady >= Lasting && apierrors.IsNotFound(trouble.Err)
}

// Check fails if the feed's requests have been failing for some seconds, unless the resource is gone. A feed with no
// ranges makes no requests, so Check then lists one object to see whether it could.
func (f *Feed) Check(ctx context.Context) error {
	h := &f.health
	if !f.State().Ranges.IsEmpty() {
		if trouble := f.Trouble(); trouble.For >= Lasting && !h.isGone() {
			return trouble.Err
		}
		return nil
	}
	h.mu.Lock()
	probed := h.probed
	h.mu.Unlock()
	if probed {
		return nil
	}
	// The probe may take longer than ctx allows, so it runs on, and a later call can use its result.
	probe := h.probes.DoChan("", func() (any, error) { return nil, f.probe(context.WithoutCancel(ctx)) })
	select {
	case result := <-probe:
		return result.Err
	case <-ctx.Done():
		return fmt.Errorf("waiting for a first list of %s: %w", f.Source.Resource.GroupResource(), ctx.Err())
	}
}

func (f *Feed) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	_, err := f.Source.Present(ctx)
	h := &f.health
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil && (!h.served || !apierrors.IsNotFound(err)) {
		return f.listError(err)
	}
	h.served, h.probed = true, true
	return nil
}
