package feed

import (
	"context"
	"errors"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/kubeshard/kubeshard/internal/stream/source"
)

const (
	// maxRefusals is how often a watch is retried from the same revision before the feed relists.
	maxRefusals = 3
	// A watch that has lasted shortWatch is no failure, whatever ends it. A client's or a proxy's timeout may.
	shortWatch = time.Second / 2
	// recently is for how long a bookmark, or the lack of one, is taken to say something about the server.
	recently = 5 * time.Minute
)

// connection is the loop's watch on the server.
type connection struct {
	dial   *task[dialled] // set for as long as the connection lasts
	stream *source.Stream // nil until it is open
	opened time.Time
	// brief is set from when a brief watch is asked for until its bookmark has come.
	brief bool
	// missed counts the brief watches in a row that were needed and ended with no bookmark. The last did at missedAt.
	missed   int
	missedAt time.Time
	// bookmarkAt is when the last bookmark came.
	bookmarkAt time.Time

	failures int // connections in a row that brought nothing
	refusals int // those of them whose error may recur on a retry from the same revision
}

type dialled struct {
	stream *source.Stream
	err    error
}

// lacksBookmarks reports whether the server seems to send none. One miss may be a restart, and a server may be
// replaced. One that has sent a bookmark misses others only while its cache is behind.
func (c *connection) lacksBookmarks() bool {
	return c.missed > 2 && time.Since(c.missedAt) < recently && time.Since(c.bookmarkAt) > recently
}

func (c *connection) channels() (<-chan dialled, <-chan watch.Event) {
	switch {
	case c.stream != nil:
		return nil, c.stream.ResultChan()
	case c.dial != nil:
		return c.dial.result, nil
	default:
		return nil, nil
	}
}

func (l *loop) connect(ctx context.Context) {
	if l.dial != nil || !l.resumable {
		return
	}
	from, ranges, resourceVersion, failures, length := l.Source, l.held, l.resourceVersion, l.failures, source.Long
	if l.brief && l.missed > 0 {
		length = source.Brief
	} else if l.brief {
		length = source.Briefest
	}
	mustRead := l.brief && l.cacheMayBeBehind()
	l.dial = startTask(ctx, func(ctx context.Context) dialled {
		if !pause(ctx, failures) {
			return dialled{err: ctx.Err()}
		}
		if mustRead {
			_, _ = from.Present(ctx) // A consistent read makes the server's cache catch up.
		}
		stream, err := from.Watch(ctx, ranges, resourceVersion, length)
		return dialled{stream, err}
	})
}

// cacheMayBeBehind reports whether the next bookmark may be too early, or left out. A stock server leaves out one that
// is no later than the last event of the resource, even if that event was another shard's.
func (l *loop) cacheMayBeBehind() bool {
	return l.missed > 0 || slices.ContainsFunc(l.waiting, func(b *barrier) bool {
		return b.attempts > 1 || b.ofEvent && !l.Source.IsPrompt()
	})
}

func (l *loop) connected(ctx context.Context, result dialled) {
	if result.stream == nil {
		if ctx.Err() == nil {
			l.noteOutcome(watching, result.err)
		}
		l.connectionEnded(ctx, result.err)
		return
	}
	l.stream, l.opened = result.stream, time.Now()
	l.noteOutcome(watching, nil)
}

func (l *loop) disconnect() {
	// Stopping the stream first keeps it from reporting the cancellation as an error.
	if l.stream != nil {
		l.stream.Stop()
	}
	if l.dial != nil {
		if late := l.dial.stop(); late.stream != nil {
			late.stream.Stop()
		}
	}
	if l.brief {
		for _, b := range l.waiting {
			b.attempts = max(b.attempts-1, 0) // This one was cut short, and so says nothing about the server.
		}
	}
	l.dial, l.stream, l.brief = nil, nil, false
}

func (l *loop) connectionEnded(ctx context.Context, err error) {
	l.failures++
	if l.stream != nil && time.Since(l.opened) >= shortWatch {
		l.failures = 0
		if l.brief && err == nil && len(l.waiting) > 0 {
			l.missed, l.missedAt = l.missed+1, time.Now()
		}
	}
	if IsRefusal(err) {
		l.refusals++
	}
	if l.failures > 0 || err != nil {
		l.Source.ForgetServer()
	}
	l.disconnect()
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

func (l *loop) receive(ctx context.Context, event watch.Event, open bool) error {
	if !open {
		l.connectionEnded(ctx, nil)
		return nil
	}
	accessor, err := meta.Accessor(event.Object)
	switch {
	case event.Type == watch.Error:
		err = apierrors.FromObject(event.Object)
	case err != nil:
	case event.Type == watch.Bookmark:
		l.stream.NoteBookmark(ctx, accessor)
		l.brief, l.missed, l.bookmarkAt, l.dirty = false, 0, time.Now(), true
	}
	var item, previous source.Item
	if err == nil && event.Type != watch.Bookmark {
		item, previous, err = l.locate(ctx, event)
	}
	if err != nil {
		l.connectionEnded(ctx, err) // The event comes again after a pause, so it is not lost.
		return nil
	}
	resourceVersion := accessor.GetResourceVersion() // A transform may drop it.
	if item.Object != nil {
		if err := l.handle(ctx, event.Type, item, previous); err != nil {
			return err
		}
	}
	l.failures, l.refusals = 0, 0
	l.advance(resourceVersion)
	return nil
}

// locate returns the item of an event. If that is an update which has moved the object into the ranges, it also fetches
// the object's earlier state, which the shard did not have.
func (l *loop) locate(ctx context.Context, event watch.Event) (item, previous source.Item, err error) {
	item, err = l.stream.Locate(ctx, event)
	if err != nil || event.Type != watch.Modified || !l.Source.Moves || !l.Source.ObjectsMove() || item.Revision == 0 {
		return item, previous, err
	}
	if _, known := l.points.get(item.Name); known || !l.introduced.Contains(item.Point) {
		return item, previous, nil
	}
	previous, err = l.Source.ByName(ctx, item.Name, item.Revision-1)
	if needsRelist(err) || errors.Is(err, source.ErrNotByName) {
		return item, source.Item{}, nil // It is shown as an addition.
	}
	return item, previous, err
}

// handle applies one event. It gives the same result whether or not the server filtered.
func (l *loop) handle(ctx context.Context, eventType watch.EventType, item, previous source.Item) (err error) {
	if l.fetch != nil {
		l.fetch.watched.Insert(item.Name)
	}
	old, known := l.points.get(item.Name)
	mine, deleted := l.held.Contains(item.Point), eventType == watch.Deleted
	if !known && (deleted || !mine) {
		return nil
	}
	l.noteEvent(item.Revision)
	removal := Event{Kind: Moved, Name: item.Name, From: old.point, To: item.Point}
	if !deleted && !mine && !l.Source.Moves {
		return l.remove(ctx, removal)
	}
	if item.Object, err = l.Transformed(ctx, item.Object, nil); err == nil && previous.Object != nil {
		previous.Object, err = l.Transformed(ctx, previous.Object, nil)
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		l.report(ctx, err)
		if mine && !deleted {
			return nil // client-go skips such an update too.
		}
		removal.Kind = Vanished
	case deleted:
		removal.Kind, removal.Object = Deleted, item.Object
	case mine:
		return l.put(ctx, item, previous)
	default:
		removal.Object = item.Object
	}
	return l.remove(ctx, removal)
}
