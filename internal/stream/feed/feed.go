// Package feed lists and watches a shard whose ranges change, and presents it as a Reflector expects: one list, then
// one watch that never ends.
//
// There is one watch on the server, over all the ranges, and every event on it is applied in
// order. To gain ranges at revision r, the watch is reopened from r with the wider selector,
// so the part that was kept misses and repeats nothing. Objects of the gained part that change
// after r arrive on that watch. A list of the gained part, made beside it, supplies the others.
// Because no object comes from both, nothing has to be merged by version.
//
// The feed also does its own relist when a resourceVersion has expired. If the Reflector relisted while a range was
// being lost, it would report that range's objects as deleted.
package feed

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/kubeshard/kubeshard/internal/relay"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// ErrNotOwned is the error for ranges that are not, or no longer, the feed's.
var ErrNotOwned = errors.New("not in this replica's shard")

// Consumer describes the Reflector and store that read the feed. It must be set before the first List.
type Consumer struct {
	// Retain makes the feed keep a reference to each object, which is cheap if the store keeps them too. Without it, a
	// Deleted event that the feed generates, such as an eviction, carries only the object's name and UID.
	Retain bool
	// RelayPassing is set if the consumer has event handlers, and takes a relay.Passing to them. It needs Retain.
	// Without it, the store is given every event.
	RelayPassing bool
	// Transform, if set, is applied once to each object from the server.
	Transform func(runtime.Object) (runtime.Object, error)
	// AwaitMarker, if set, returns once the store has processed the relay.Marker event of that number, and so every
	// event before it.
	AwaitMarker func(context.Context, uint64) error
	// OnError is given the errors that the feed recovers from, one at a time.
	OnError func(context.Context, error)
}

// Feed lists and watches for one Reflector.
type Feed struct {
	Consumer
	source  *source.Source
	state   state // belongs to the List or the Watch that is running
	poke    chan struct{}
	errMu   sync.Mutex
	markers atomic.Uint64
	health  health

	mu       sync.Mutex
	desired  shard.Set
	asked    uint64    // counts calls of SetRanges and Flush
	applied  uint64    // the latest value of asked whose evictions have reached the store
	synced   shard.Set // what the store holds in full
	barriers []*job    // CatchUp calls that the loop has not taken yet
	position string
	closed   bool
	changed  chan struct{} // closed and replaced at each change
}

// New returns a feed of no ranges.
func New(from *source.Source, consumer Consumer) *Feed {
	return &Feed{Consumer: consumer, source: from, poke: make(chan struct{}, 1), changed: make(chan struct{}), asked: 1}
}

// update changes the shared fields and wakes those who wait for them.
func (f *Feed) update(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
	close(f.changed)
	f.changed = make(chan struct{})
}

func (f *Feed) wake() {
	select {
	case f.poke <- struct{}{}:
	default:
	}
}

// SetRanges does not block.
func (f *Feed) SetRanges(ranges shard.Set) {
	f.update(func() { f.desired, f.asked = ranges, f.asked+1 })
	f.wake()
}

// Close makes all waiting calls return. It is for a feed that will not run again.
func (f *Feed) Close() { f.update(func() { f.closed = true }) }

// Ranges returns the ranges that were set, and the part of them that the store holds in full.
func (f *Feed) Ranges() (desired, synced shard.Set) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.desired, f.synced.Intersect(f.desired)
}

// Changes rises with each call of SetRanges.
func (f *Feed) Changes() uint64 {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.asked
}

// Markers counts the relay.Marker events. Each is counted before it is sent.
func (f *Feed) Markers() uint64 { return f.markers.Load() }

// ResourceVersion returns the revision that the watch would resume from.
func (f *Feed) ResourceVersion() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.position
}

// await returns once done, which runs under the lock, reports true. It fails if the ranges are lost first, and returns
// nil if the feed is closed.
func (f *Feed) await(ctx context.Context, ranges shard.Set, done func() bool) error {
	for {
		f.mu.Lock()
		closed, owned, ok, changed := f.closed, f.desired.Covers(ranges), done(), f.changed
		f.mu.Unlock()
		switch {
		case closed:
			return nil
		case !owned:
			return ErrNotOwned
		case ok:
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return fmt.Errorf("waiting for %s: %w", f.source.Resource.GroupResource(), context.Cause(ctx))
		}
	}
}

// WaitForSync returns once the store holds all of ranges, and nothing that was lost before the call.
func (f *Feed) WaitForSync(ctx context.Context, ranges shard.Set) error {
	f.mu.Lock()
	asked := f.asked
	f.mu.Unlock()
	return f.await(ctx, ranges, func() bool { return f.applied >= asked && f.synced.Covers(ranges) })
}

// Flush returns once a new marker has reached the store, behind every event so far. It needs no server, once
// the first list has succeeded.
func (f *Feed) Flush(ctx context.Context) error {
	f.update(func() { f.asked++ })
	f.wake()
	return f.WaitForSync(ctx, shard.None())
}

// CatchUp returns once the store shows every write in ranges that had finished before the call.
func (f *Feed) CatchUp(ctx context.Context, ranges shard.Set) error {
	if err := f.WaitForSync(ctx, ranges); err != nil || ranges.IsEmpty() {
		return err
	}
	barrier := &job{kind: catchUp, ranges: ranges}
	f.update(func() { f.barriers = append(f.barriers, barrier) })
	f.wake()
	defer barrier.abandoned.Store(true)
	// A range that is lost meanwhile drops out of the job. If it is gained again it is listed anew, so it is enough to
	// wait until it has synced.
	return f.await(ctx, ranges, func() bool { return barrier.done && f.synced.Covers(ranges) })
}

func (f *Feed) report(ctx context.Context, err error) {
	if ctx.Err() == nil {
		f.health.failed(err)
		f.errMu.Lock()
		defer f.errMu.Unlock()
		f.OnError(ctx, err)
	}
}

// ListWithContext starts the feed anew, and returns all its objects as one page.
func (f *Feed) ListWithContext(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
	ranges, _ := f.Ranges()
	var result listing
	if !ranges.IsEmpty() {
		var err error
		result, err = f.list(ctx, ranges, true)
		if err != nil {
			f.health.failed(err)
			return nil, err
		}
	}
	f.update(func() {
		ranges = ranges.Intersect(f.desired)
		f.synced, f.position = shard.None(), result.resourceVersion
	})
	f.state.restart(ranges, result.resourceVersion)
	var objects []runtime.Object
	for _, item := range result.items {
		if ranges.Contains(item.Point) {
			objects = append(objects, item.Object)
			f.remember(item)
		}
	}
	return relay.List(objects, result.resourceVersion), nil
}

// WatchWithContext goes on from where the list or the last watch ended, whatever the options say.
func (f *Feed) WatchWithContext(ctx context.Context, _ metav1.ListOptions) (watch.Interface, error) {
	if f.state.known == nil {
		return nil, errors.New("a sharded ListerWatcher must list before it watches")
	}
	l := &loop{Feed: f, state: &f.state, out: make(chan watch.Event)}
	l.task = startTask(ctx, l.run)
	return l, nil
}

// FiltersLocally reports whether the latest response had to be filtered in this process.
func (f *Feed) FiltersLocally() bool { return f.source.FiltersLocally() }
