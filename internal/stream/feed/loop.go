package feed

import (
	"context"

	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// loop is the state of the goroutine that calls the Sink. It lasts from one Run to the next.
type loop struct {
	*Feed
	sink Sink

	// held is the ranges that the Sink's objects are of. unlisted is the part that a list has yet to supply, and
	// introduced the part that has been synced since it was gained.
	held, unlisted, introduced shard.Set
	// While resumable, the watch can go on from the revision. Otherwise all of held is being listed again.
	resumable       bool
	resourceVersion string
	revision        uint64
	waiting         []*barrier

	taken uint64 // the State.Changes that held reflects
	dirty bool   // set if settle has something to tell waiting callers

	fetch *fetch
	connection
}

// Reset makes the next Run start with a list, for a Sink that is empty. It must not be called during Run.
func (f *Feed) Reset() {
	for _, placed := range f.In(shard.All()) {
		f.points.set(placed.Name, entry{}, false)
	}
	f.loop = loop{Feed: f, waiting: f.loop.waiting}
	f.update(func() { f.state.Synced = shard.None() })
}

// Run follows the ranges until ctx ends or the Sink fails, and returns why. Another call goes on from there.
func (f *Feed) Run(ctx context.Context, sink Sink) error {
	l := &f.loop
	l.sink = sink
	defer l.disconnect()
	defer l.stopFetch()
	err := l.takeRequests(ctx)
	for err == nil {
		if err = l.settle(ctx); err == nil {
			l.hurry(ctx)
			l.connect(ctx)
			l.startFetch(ctx)
			err = l.step(ctx)
		}
	}
	return err
}

func (l *loop) step(ctx context.Context) error {
	var fetched <-chan *list
	if l.fetch != nil {
		fetched = l.fetch.result
	}
	dialled, events := l.channels()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-l.poke:
		return l.takeRequests(ctx)
	case result := <-fetched:
		return l.finishFetch(ctx, result)
	case result := <-dialled:
		l.connected(ctx, result)
		return nil
	case event, open := <-events:
		return l.receive(ctx, event, open)
	}
}

// takeRequests applies the latest SetRanges, and takes the new barriers.
func (l *loop) takeRequests(ctx context.Context) error {
	l.mu.Lock()
	desired, changes, dropped := l.state.Ranges, l.state.Changes, l.dropped
	l.waiting, l.barriers, l.dropped = append(l.waiting, l.barriers...), nil, shard.None()
	l.mu.Unlock()
	if kept := l.held.Difference(dropped); !kept.Equal(l.held) || !desired.Equal(l.held) {
		if err := l.reshard(ctx, kept, desired); err != nil {
			l.update(func() { l.dropped = l.dropped.Union(dropped) })
			return err
		}
	}
	l.taken, l.dirty = changes, true
	return nil
}

func (l *loop) reshard(ctx context.Context, kept, desired shard.Set) error {
	for _, lost := range l.In(l.held.Difference(kept)) {
		if err := l.remove(ctx, Event{Kind: Evicted, Name: lost.Name, From: lost.Point, To: lost.Point}); err != nil {
			return err
		}
	}
	l.held, l.introduced = desired, l.introduced.Intersect(kept)
	l.unlisted = l.unlisted.Intersect(kept).Union(desired.Difference(kept))
	for _, b := range l.waiting {
		b.gained = b.gained.Intersect(kept)
	}
	if l.fetch != nil && !kept.Covers(l.fetch.ranges) {
		l.stopFetch() // It would hold the objects of the lost ranges until its end, and there may be no room for them.
	}
	switch {
	case kept.IsEmpty(), !l.unlisted.IsEmpty() && source.IsOpaque(l.resourceVersion):
		l.startOver() // A list is all that new ranges need, and all that versions with no order allow.
	case l.stream == nil || !l.stream.IsUnfiltered():
		// An unfiltered watch already delivers the new ranges, and if it is a fake client's it could not be resumed.
		l.disconnect()
	}
	return nil
}

// startOver stops the watch, and has all ranges listed again. The watch resumes from that list.
func (l *loop) startOver() {
	l.disconnect()
	l.stopFetch()
	l.resumable, l.unlisted = false, l.held
	for _, b := range l.waiting {
		b.byList = true
	}
	if l.held.IsEmpty() {
		l.noteOutcome(watching, nil)
	}
}

// settle tells waiting callers which ranges are synced and which barriers are passed, once readers can see that.
func (l *loop) settle(ctx context.Context) error {
	passed := l.takePassed()
	if len(passed) == 0 && !l.dirty {
		return nil
	}
	if l.resumable || l.held.IsEmpty() {
		if err := l.sink.Flush(ctx, l.resourceVersion); err != nil {
			l.waiting = append(l.waiting, passed...)
			return err
		}
	}
	if l.resumable {
		complete := l.held.Difference(l.unlisted)
		for _, b := range l.waiting {
			complete = complete.Difference(b.gained)
		}
		l.introduced = l.introduced.Union(complete)
	}
	synced := l.introduced
	if l.health.isGone() {
		synced = l.held
	}
	l.dirty = false
	l.update(func() {
		l.applied, l.state.Synced = l.taken, synced.Difference(l.dropped)
		for _, b := range passed {
			b.passed = true
		}
	})
	return nil
}

// advance records that the Sink has had everything up to a resourceVersion.
func (l *loop) advance(resourceVersion string) {
	if resourceVersion == "" {
		return
	}
	l.resourceVersion, l.revision = resourceVersion, source.ParseRevision(resourceVersion)
	l.update(func() { l.state.ResourceVersion = resourceVersion })
}

// put gives the Sink an item whose object has been transformed.
func (l *loop) put(ctx context.Context, item source.Item, previous source.Item) error {
	l.noteEvent(item.Revision)
	old, known := l.points.get(item.Name)
	event := Event{
		Kind: Put, Name: item.Name, Object: item.Object, From: item.Point, To: item.Point,
		Initial: !known && !l.introduced.Contains(item.Point), Previous: previous.Object,
	}
	if known {
		event.From = old.point
	} else if previous.Object != nil {
		event.From = previous.Point
	}
	l.points.set(item.Name, entry{item.Point, item.Revision}, true)
	err := l.apply(ctx, event)
	if err != nil {
		l.points.set(item.Name, old, known)
	}
	return err
}

func (l *loop) remove(ctx context.Context, event Event) error {
	err := l.apply(ctx, event)
	if err == nil {
		l.points.set(event.Name, entry{}, false)
	}
	return err
}

func (l *loop) apply(ctx context.Context, event Event) error {
	defer l.health.inCall(&l.health.sinkSince)()
	return l.sink.Apply(ctx, event)
}

// noteEvent is called before the Sink is given what happened at a revision, since its handlers may act on that at once.
func (l *loop) noteEvent(revision uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.state.LastEvent = max(l.state.LastEvent, revision)
}
