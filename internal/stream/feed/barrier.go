package feed

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// maxBriefWatches is how often a watch is reopened for one barrier, while its bookmarks stay behind the revision.
const maxBriefWatches = 6

// A barrier is passed when the watch has passed its revision, or when a relist has been applied that began after the
// barrier was made. The watch resumes from such a list, so the two mean the same.
//
// A quiet watch may not show its revision for a minute. So the loop reopens it briefly, which brings a bookmark. It
// relists only where that cannot work: resourceVersions are not numbers, or no bookmarks come.
type barrier struct {
	// revision is zero if it is not known as a number.
	revision uint64
	// ofEvent is set if no consistent read has given the revision, so that the server's cache may have nothing later.
	ofEvent bool
	// gained is the ranges that are synced once the barrier is passed.
	gained shard.Set
	// attempts counts the brief watches that were opened for it. byList is set once a relist will pass it.
	attempts int
	byList   bool

	abandoned atomic.Bool
	passed    bool // Feed.mu guards it.
}

// CatchUp returns once the synced ranges show every write that had finished before the call. That holds too for ranges
// that sync later.
func (f *Feed) CatchUp(ctx context.Context, patience Patience) error {
	if f.State().Ranges.IsEmpty() {
		return nil
	}
	// The list runs beside the wait, so that the wait ends if the feed is closed or the caller's patience runs out.
	b := &barrier{}
	asking := startTask(ctx, func(ctx context.Context) error {
		present, err := f.present(ctx)
		if err == nil {
			b.revision = source.ParseRevision(present)
			f.add(b)
		}
		return err
	})
	defer asking.cancel()
	return f.awaitBarrier(ctx, b, patience)
}

// Reach is CatchUp for the writes up to a revision of this resource.
func (f *Feed) Reach(ctx context.Context, revision uint64, patience Patience) error {
	b := &barrier{revision: revision, ofEvent: true}
	f.add(b)
	return f.awaitBarrier(ctx, b, patience)
}

// eventGrace is how long an event is waited for before the watch is made to show how far it is.
const eventGrace = 100 * time.Millisecond

// AwaitEvent returns once shown reports true, which an event is expected to bring about. That event may never come, as
// for an object that the cache's selectors leave out. So it also returns once the watch has passed a revision or, if
// that is zero, every earlier write, and once its patience has run out.
func (f *Feed) AwaitEvent(ctx context.Context, shown func() bool, revision uint64, patience Patience) error {
	if shown() {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	passed := make(chan error, 1)
	defer time.AfterFunc(eventGrace, func() {
		if revision == 0 {
			passed <- f.CatchUp(ctx, patience)
		} else {
			passed <- f.Reach(ctx, revision, patience)
		}
	}).Stop()
	for {
		changed := f.Changed()
		if shown() {
			return nil
		}
		select {
		case <-changed:
		case err := <-passed:
			return UnlessBroken(err)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// ReachEvent is Reach for the revision of an event that another replica has had. This feed may get that event too.
func (f *Feed) ReachEvent(ctx context.Context, revision uint64, patience Patience) error {
	return f.AwaitEvent(ctx, func() bool {
		state := f.State()
		return state.Ranges.IsEmpty() || source.ParseRevision(state.ResourceVersion) >= revision
	}, revision, patience)
}

func (f *Feed) add(b *barrier) {
	f.update(func() { f.barriers = append(f.barriers, b) })
	f.wake()
}

func (f *Feed) awaitBarrier(ctx context.Context, b *barrier, patience Patience) error {
	defer b.abandoned.Store(true)
	return f.await(ctx, patience, func() (bool, error) { return b.passed || f.health.isGone(), nil })
}

// present returns the collection's resourceVersion, and fails only if ctx ends.
func (f *Feed) present(ctx context.Context) (string, error) {
	defer f.noteOutcome(peeking, nil)
	for failures := 0; pause(ctx, failures); failures++ {
		resourceVersion, err := f.Source.Present(ctx)
		if err == nil {
			return resourceVersion, nil
		}
		f.fail(ctx, peeking, f.listError(err))
	}
	return "", ctx.Err()
}

// takePassed removes the barriers that the loop no longer needs to work for.
func (l *loop) takePassed() (passed []*barrier) {
	l.waiting = slices.DeleteFunc(l.waiting, func(b *barrier) bool {
		reached := l.resumable && (b.byList || b.revision != 0 && l.revision >= b.revision)
		if reached || l.held.IsEmpty() {
			passed = append(passed, b)
		}
		return reached || l.held.IsEmpty() || b.abandoned.Load()
	})
	return passed
}

// hurry moves the watch on towards the barriers that wait. It leaves a brief watch alone until that has had its
// bookmark, or a stream of new barriers would keep any from being passed.
func (l *loop) hurry(ctx context.Context) {
	if len(l.waiting) == 0 || !l.resumable || l.brief {
		return
	}
	hopeless := func(b *barrier) bool { return b.revision == 0 || b.attempts >= maxBriefWatches }
	if !l.hasHistory() || l.lacksBookmarks() || slices.ContainsFunc(l.waiting, hopeless) {
		klog.FromContext(ctx).V(1).Info("Listing again to catch up, for want of a bookmark", "resource", l.Source.Resource)
		l.startOver()
		return
	}
	l.disconnect()
	l.brief = true
	for _, b := range l.waiting {
		b.attempts++
	}
}

// hasHistory is false for a fake client, whose watches neither resume nor get bookmarks.
func (l *loop) hasHistory() bool { return l.Source.Discovery != nil }
