// Package feed lists and watches a shard whose ranges change, and gives a Sink one stream of changes.
//
// There is one watch on the server, over all the ranges, and every event on it is applied in order. To gain ranges, the
// watch is reopened from its revision with the wider selector, so the part that was kept misses and repeats nothing.
// Objects of the gained part that change afterwards arrive on that watch. A list of the gained part, made beside it,
// supplies the others. Because no object comes from both, nothing has to be merged by version.
//
// Everything that waits for the Sink to be up to date uses one barrier: the watch has passed a revision. The gained
// part is synced once the watch has passed the revision of its list.
package feed

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/broadcast"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// ErrNotOwned is the error for ranges that are not, or no longer, the feed's.
var ErrNotOwned = errors.New("not in this replica's shard")

// Kind says what happened to an object.
type Kind int

const (
	// Put is an addition or an update.
	Put Kind = iota
	// Deleted means that the object was deleted, or stopped matching the selectors.
	Deleted
	// Vanished means that a relist did not find the object. The event has no Object.
	Vanished
	// Evicted means that the object's range was lost. The event has no Object.
	Evicted
	// Moved means that an update gave the object a key value outside the ranges. Unless the source asks for moves, the
	// event has no Object.
	Moved
)

// Event is one change of the shard. Its objects have been transformed.
type Event struct {
	Kind   Kind
	Name   cache.ObjectName
	Object runtime.Object
	// From and To are the object's point before and after the change. They are equal unless it moved.
	From, To uint64
	// Initial is set for a Put in a range that has not synced yet.
	Initial bool
	// Previous is the earlier state of an object that an update has moved into the ranges.
	Previous runtime.Object
}

// Sink takes a feed's events, on one goroutine. An error ends Run, and the next Run repeats the call.
type Sink interface {
	Apply(context.Context, Event) error
	// Flush returns once the events so far can be seen by readers. The first call follows the first list.
	Flush(ctx context.Context, resourceVersion string) error
}

// Feed follows one resource. Its exported fields must be set before it runs.
type Feed struct {
	Source *source.Source
	// Transform, if set, is applied once to each object from the server.
	Transform func(runtime.Object) (runtime.Object, error)
	// OnError is given the errors that the feed recovers from.
	OnError func(context.Context, error)

	loop    loop // belongs to Run
	points  points
	health  health
	poke    chan struct{}
	changed broadcast.Signal
	// program has a value while Transform or OnError runs, which a stock informer never calls concurrently.
	program chan struct{}

	// mu guards the fields below. The program's code never runs under it, and no other lock is taken under it.
	mu    sync.Mutex
	state State
	// dropped is the ranges that were lost since the loop last looked, even if they have been set again.
	dropped shard.Set
	// applied is the latest state.Changes whose evictions have reached the Sink.
	applied  uint64
	barriers []*barrier // those that the loop has not taken yet
	closed   bool
}

// State is what a reader needs to know of the Sink.
type State struct {
	// Ranges were last set, and the Sink holds every object of Synced as it was at ResourceVersion.
	Ranges, Synced  shard.Set
	ResourceVersion string
	// Changes rises whenever Ranges changes.
	Changes uint64
	// LastEvent is the revision of the latest change that has reached the Sink, by an event or in a list.
	LastEvent uint64
}

// New returns a feed of no ranges.
func New(from *source.Source) *Feed {
	f := &Feed{Source: from, poke: make(chan struct{}, 1), program: make(chan struct{}, 1), state: State{Changes: 1}}
	f.loop.Feed = f
	return f
}

// update changes the shared fields and wakes those who wait for them.
func (f *Feed) update(change func()) {
	f.mu.Lock()
	change()
	f.mu.Unlock()
	f.changed.Notify()
}

func (f *Feed) wake() {
	select {
	case f.poke <- struct{}{}:
	default:
	}
}

// SetRanges does not block. A range that is lost and set again is evicted and listed again, however soon.
func (f *Feed) SetRanges(ranges shard.Set) {
	f.update(func() {
		if s := &f.state; !ranges.Equal(s.Ranges) {
			f.dropped = f.dropped.Union(s.Ranges.Difference(ranges))
			s.Ranges, s.Synced, s.Changes = ranges, s.Synced.Intersect(ranges), s.Changes+1
		}
	})
	f.wake()
}

// Close makes all waiting calls return. It is for a feed that will not run again.
func (f *Feed) Close() { f.update(func() { f.closed = true }) }

// State does not block.
func (f *Feed) State() State {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.state
}

// Changed returns a channel that is closed at the next change of the State.
func (f *Feed) Changed() <-chan struct{} { return f.changed.Next() }

// await returns once done, which runs under mu, reports true or fails. It returns nil if the feed is closed.
func (f *Feed) await(ctx context.Context, patience Patience, done func() (bool, error)) error {
	var recheck <-chan time.Time // Trouble grows with time, and not only with changes.
	for {
		changed := f.Changed()
		f.mu.Lock()
		ok, err := done()
		closed := f.closed
		f.mu.Unlock()
		switch {
		case closed:
			return nil
		case ok || err != nil:
			return err
		case patience == nil:
		case !patience(f.Trouble()):
			return f.Trouble().asError(f.Source.Resource.GroupResource())
		case recheck == nil:
			recheck = time.Tick(time.Second / 4)
		}
		select {
		case <-changed:
		case <-recheck:
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w", f.Source.Resource.GroupResource(), context.Cause(ctx))
		}
	}
}

// WaitForSync returns once the Sink holds all of ranges, and nothing that was lost before the call.
func (f *Feed) WaitForSync(ctx context.Context, ranges shard.Set, patience Patience) error {
	changes := f.State().Changes
	return f.await(ctx, patience, func() (bool, error) {
		if !f.state.Ranges.Covers(ranges) {
			return false, ErrNotOwned
		}
		return f.applied >= changes && f.state.Synced.Covers(ranges), nil
	})
}

// inProgram runs the program's code, one call at a time.
func (f *Feed) inProgram(ctx context.Context, patience Patience, call func() error) error {
	var recheck <-chan time.Time
	if patience != nil {
		recheck = time.Tick(time.Second)
	}
	for entered := false; !entered; {
		select {
		case f.program <- struct{}{}:
			entered = true
		case <-ctx.Done():
			return ctx.Err()
		case <-recheck:
			if trouble := f.Trouble(); !patience(trouble) {
				return trouble.asError(f.Source.Resource.GroupResource())
			}
		}
	}
	defer func() { <-f.program }()
	defer f.health.inCall(&f.health.programSince)()
	return call()
}

// Transformed returns an object from the server as the Sink would get it.
func (f *Feed) Transformed(ctx context.Context, obj runtime.Object, patience Patience) (runtime.Object, error) {
	if f.Transform == nil {
		return obj, nil
	}
	err := f.inProgram(ctx, patience, func() (err error) {
		obj, err = f.Transform(obj)
		return err
	})
	return obj, err
}

func (f *Feed) report(ctx context.Context, err error) {
	if ctx.Err() == nil {
		_ = f.inProgram(ctx, nil, func() error { // It fails only if ctx ends.
			f.OnError(ctx, err)
			return nil
		})
	}
}
