package feed

import (
	"context"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/relay"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// state records what the consumer has been sent: the ranges, the objects in them, and the revision reached.
type state struct {
	held    shard.Set
	known   map[cache.ObjectName]source.Item
	maker   relay.Maker
	jobs    []*job
	passing passing

	// While resumable, every event in held up to the revision has been applied.
	resumable       bool
	resourceVersion string
	revision        uint64

	taken uint64 // the value of Feed.asked that held reflects
	dirty bool   // set if settle has something to tell waiting callers
}

func (s *state) restart(ranges shard.Set, resourceVersion string) {
	// Keep the catch-up jobs, because callers of CatchUp are waiting for them.
	jobs := slices.DeleteFunc(s.jobs, func(j *job) bool { return j.kind != catchUp })
	*s = state{
		held: ranges, known: map[cache.ObjectName]source.Item{}, jobs: jobs, dirty: true,
		passing:   passing{names: sets.New[cache.ObjectName]()},
		resumable: !ranges.IsEmpty(), resourceVersion: resourceVersion, revision: source.ParseRevision(resourceVersion),
	}
}

// loop is the watch.Interface that the consumer gets, and the goroutine behind it.
type loop struct {
	*Feed
	*state
	task *task[error]
	out  chan watch.Event

	fetch    *task[*listing]
	fetching *job
	// watched holds the objects that have had an event since the fetch began. A backfill leaves them to the watch.
	watched map[cache.ObjectName]struct{}

	dial     *task[connection] // set for as long as the connection lasts
	conn     connection
	failures int // connections in a row that brought nothing
	refusals int // those of them whose error may recur on a retry from the same revision
}

// maxRefusals is how often a watch is retried from the same revision before the feed skips the event or relists.
const maxRefusals = 3

type connection struct {
	stream *source.Stream
	opened time.Time
	err    error
}

// ResultChan implements watch.Interface.
func (l *loop) ResultChan() <-chan watch.Event { return l.out }

// Stop implements watch.Interface. It returns once all goroutines have ended.
func (l *loop) Stop() { _ = l.task.stop() } // The loop fails only when it is stopped.

func (l *loop) run(ctx context.Context) error {
	defer close(l.out)
	defer l.disconnect()
	defer l.stopFetch()
	err := l.takeRequests(ctx)
	for err == nil {
		err = l.settle(ctx)
		if err != nil {
			break
		}
		l.connect(ctx)
		l.startFetch(ctx)
		err = l.step(ctx)
	}
	return err
}

func (l *loop) step(ctx context.Context) error {
	var fetched <-chan *listing
	var dialled <-chan connection
	var events <-chan watch.Event
	if l.fetch != nil {
		fetched = l.fetch.result
	}
	if l.conn.stream != nil {
		events = l.conn.stream.ResultChan()
	} else if l.dial != nil {
		dialled = l.dial.result
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-l.poke:
		return l.takeRequests(ctx)
	case result := <-fetched:
		return l.finishFetch(ctx, result)
	case l.conn = <-dialled:
		if l.conn.stream == nil {
			l.connectionEnded(ctx, l.conn.err)
		} else {
			l.health.worked()
		}
	case event, open := <-events:
		switch {
		case !open:
			l.connectionEnded(ctx, nil)
		case event.Type == watch.Error:
			l.connectionEnded(ctx, apierrors.FromObject(event.Object))
		default:
			return l.handle(ctx, event)
		}
	}
	return nil
}

// takeRequests applies the latest SetRanges, and queues a job for each new call of CatchUp.
func (l *loop) takeRequests(ctx context.Context) error {
	var desired shard.Set
	var asked uint64
	l.update(func() {
		desired, asked, l.synced = l.desired, l.asked, l.synced.Intersect(l.desired)
		l.jobs, l.barriers = append(l.jobs, l.barriers...), nil
	})
	for _, j := range l.jobs {
		j.narrow(desired)
	}
	if !desired.Equal(l.held) {
		if err := l.reshard(ctx, desired); err != nil {
			return err
		}
	}
	l.taken, l.dirty = asked, true
	return nil
}

func (l *loop) reshard(ctx context.Context, desired shard.Set) error {
	kept := l.held.Intersect(desired)
	for _, item := range l.known {
		if !kept.Contains(item.Point) {
			if err := l.remove(ctx, item, l.lastState(item, relay.Evicted)); err != nil {
				return err
			}
		}
	}
	gained := desired.Difference(l.held)
	l.held = desired
	switch {
	case kept.IsEmpty():
		l.startOver() // A list is all that the new ranges need, and it gives a recent revision.
	case !gained.IsEmpty():
		l.jobs = append(l.jobs, &job{kind: backfill, ranges: gained, since: l.revision})
	}
	// Reopen the watch with the new selector, unless it is unfiltered. Such a watch already delivers the new ranges,
	// and if it is a fake client's it could not be resumed.
	if l.conn.stream == nil || !l.conn.stream.IsUnfiltered() {
		l.disconnect()
	}
	return nil
}

// startOver stops the watch, and queues a relist of all ranges ahead of the other jobs. The watch resumes from that
// list.
func (l *loop) startOver() {
	l.disconnect()
	l.stopFetch()
	l.resumable, l.passing.ahead = false, nil
	l.jobs = slices.DeleteFunc(l.jobs, func(j *job) bool { return j.kind != catchUp })
	for _, j := range l.jobs {
		j.listed, j.replaced = nil, true
	}
	if !l.held.IsEmpty() {
		l.jobs = slices.Insert(l.jobs, 0, &job{kind: relist, ranges: l.held})
	}
}

func (l *loop) connect(ctx context.Context) {
	if l.dial != nil || !l.resumable {
		return
	}
	ranges, from, failures := l.held, l.resourceVersion, l.failures
	l.dial = startTask(ctx, func(ctx context.Context) connection {
		if !pause(ctx, failures) {
			return connection{err: ctx.Err()}
		}
		stream, err := l.source.Watch(ctx, ranges, from)
		if err != nil {
			return connection{err: err}
		}
		return connection{stream: stream, opened: time.Now()}
	})
}

func (l *loop) disconnect() {
	// Stopping the stream first keeps it from reporting the cancellation as an error.
	if l.conn.stream != nil {
		l.conn.stream.Stop()
	}
	if l.dial != nil {
		if late := l.dial.stop(); late.stream != nil {
			late.stream.Stop()
		}
	}
	l.dial, l.conn = nil, connection{}
}

func (l *loop) connectionEnded(ctx context.Context, err error) {
	l.failures++
	if l.conn.stream != nil && time.Since(l.conn.opened) > 10*time.Second {
		l.failures, l.refusals = 0, 0
	}
	if isRefusal(err) {
		l.refusals++
	}
	l.disconnect()
	l.source.ForgetServer()
	if err != nil {
		l.report(ctx, err)
	}
	// Repeated errors also cause a relist. An event that cannot be decoded stays in the server's history even after its
	// object is gone, and only a list gets past it.
	if needsRelist(err) || l.refusals > maxRefusals {
		l.refusals = 0
		l.startOver()
	}
}

func (l *loop) advance(resourceVersion string) {
	if resourceVersion == "" {
		return
	}
	l.resourceVersion, l.revision = resourceVersion, source.ParseRevision(resourceVersion)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.position = resourceVersion
}

// handle applies one event. It gives the same result whether or not the server filtered.
func (l *loop) handle(ctx context.Context, event watch.Event) error {
	accessor, err := meta.Accessor(event.Object)
	if err != nil {
		l.connectionEnded(ctx, err)
		return nil
	}
	resourceVersion := accessor.GetResourceVersion()
	if event.Type == watch.Bookmark {
		l.conn.stream.NoteBookmark(ctx, accessor)
		l.advance(resourceVersion)
		return l.bookmark(ctx)
	}
	item, err := l.conn.stream.Locate(ctx, event.Object)
	old, known := l.known[item.Name]
	mine := l.held.Contains(item.Point)
	if err == nil && mine {
		err = l.transform(&item)
		if err != nil && l.refusals == maxRefusals {
			return l.skip(ctx, event.Type, item.Name, resourceVersion, err)
		}
	}
	if err != nil {
		l.connectionEnded(ctx, err) // The event comes again after a pause, so it is not lost.
		return nil
	}
	l.failures, l.refusals = 0, 0
	switch {
	case mine && event.Type != watch.Deleted:
		err = l.putWatched(ctx, item)
	case known && mine:
		err = l.remove(ctx, old, item.Object)
	case known:
		// Its key value changed, and it left the shard. Send what a filtering server would: the old state, at this
		// revision.
		last := l.lastState(old, relay.Deleted)
		lastMeta, _ := meta.Accessor(last)
		lastMeta.SetResourceVersion(resourceVersion)
		err = l.remove(ctx, old, last)
	}
	if err != nil {
		return err
	}
	if l.watched != nil {
		l.watched[item.Name] = struct{}{}
	}
	l.advance(resourceVersion)
	return nil
}

// skip passes over an event that the transform keeps failing on, as client-go does at the first failure.
func (l *loop) skip(
	ctx context.Context, eventType watch.EventType, name cache.ObjectName, resourceVersion string, cause error,
) error {
	l.report(ctx, cause)
	l.failures, l.refusals = 0, 0
	l.advance(resourceVersion)
	old, known := l.known[name]
	if !known || eventType != watch.Deleted {
		return nil
	}
	return l.remove(ctx, old, l.lastState(old, relay.Vanished))
}
