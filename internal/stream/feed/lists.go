package feed

import (
	"context"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A fetch lists some ranges until that succeeds. One runs at a time, beside the watch.
type fetch struct {
	*task[*list]
	ranges shard.Set
	// watched holds the objects that have had an event since the fetch began. They are left to the watch.
	watched sets.Set[cache.ObjectName]
}

// list is the transformed objects of some ranges.
type list struct {
	items           []source.Item
	resourceVersion string
}

func (l *loop) startFetch(ctx context.Context) {
	if l.fetch != nil || l.unlisted.IsEmpty() {
		return
	}
	f, ranges := l.Feed, l.unlisted
	l.fetch = &fetch{ranges: ranges, watched: sets.New[cache.ObjectName]()}
	l.fetch.task = startTask(ctx, func(ctx context.Context) *list {
		for failures := 0; pause(ctx, failures); failures++ {
			result, err := f.list(ctx, ranges, source.PageSize)
			if apierrors.IsResourceExpired(err) {
				// The continue token expired before the last page, and probably would again, so list without paging.
				result, err = f.list(ctx, ranges, 0)
			}
			if err == nil {
				f.health.noteServed()
				return result
			}
			f.fail(ctx, listing, f.listError(err))
		}
		return nil
	})
}

func (l *loop) stopFetch() {
	if l.fetch != nil {
		l.fetch.stop()
		l.fetch = nil
		l.noteOutcome(listing, nil)
	}
}

func (f *Feed) list(ctx context.Context, ranges shard.Set, limit int64) (*list, error) {
	result, brake := &list{}, memory.Brake{}
	return result, f.Source.List(ctx, ranges, limit, func(page source.Page) (err error) {
		result.resourceVersion = page.ResourceVersion
		for _, item := range page.Items {
			if item.Revision > source.ParseRevision(page.ResourceVersion) {
				item.Revision = 0 // A fake client's objects have whatever version a test gave them.
			}
			if item.Object, err = f.Transformed(ctx, item.Object, nil); err != nil {
				return err
			}
			result.items = append(result.items, item)
		}
		if !page.IsLast {
			brake.Wait(ctx)
		}
		return nil
	})
}

func (l *loop) finishFetch(ctx context.Context, result *list) (err error) {
	ranges, watched := l.fetch.ranges, l.fetch.watched
	l.stopFetch()
	if result == nil {
		return ctx.Err()
	}
	if l.resumable {
		err = l.backfill(ctx, result, ranges, watched)
	} else {
		err = l.replace(ctx, result)
	}
	if err == nil {
		l.unlisted, l.dirty = l.unlisted.Difference(ranges), true
	}
	return err
}

// backfill adds the objects of gained ranges that the watch will not bring, and makes the barrier behind which it has
// brought the others.
func (l *loop) backfill(ctx context.Context, result *list, ranges shard.Set, watched sets.Set[cache.ObjectName]) error {
	var newest uint64
	for _, item := range result.items {
		newest = max(newest, item.Revision)
		if _, known := l.points.get(item.Name); known || watched.Has(item.Name) || item.Revision > l.revision {
			continue
		}
		if err := l.put(ctx, item, source.Item{}); err != nil {
			return err
		}
	}
	if l.hasHistory() {
		newest = source.ParseRevision(result.resourceVersion) // Objects may have come and gone after the newest.
	}
	if newest > l.revision {
		l.waiting = append(l.waiting, &barrier{revision: newest, gained: ranges})
	}
	return nil
}

// replace makes the Sink equal to a list, giving it only what differs, and lets the watch start from that list.
func (l *loop) replace(ctx context.Context, result *list) error {
	// A server that was restored from a backup has gone back.
	l.update(func() { l.state.LastEvent = min(l.state.LastEvent, source.ParseRevision(result.resourceVersion)) })
	missing := map[cache.ObjectName]uint64{}
	for _, placed := range l.In(shard.All()) {
		missing[placed.Name] = placed.Point
	}
	for _, item := range result.items {
		delete(missing, item.Name)
		if old, known := l.points.get(item.Name); known && old.revision == item.Revision && item.Revision != 0 {
			continue
		}
		if err := l.put(ctx, item, source.Item{}); err != nil {
			return err
		}
	}
	for name, point := range missing {
		l.noteEvent(source.ParseRevision(result.resourceVersion)) // It was deleted at some earlier revision.
		if err := l.remove(ctx, Event{Kind: Vanished, Name: name, From: point, To: point}); err != nil {
			return err
		}
	}
	l.resumable = true
	l.advance(result.resourceVersion)
	return nil
}
