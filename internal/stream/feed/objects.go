package feed

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/kubeshard/kubeshard/internal/relay"
	"github.com/kubeshard/kubeshard/internal/stream/source"
)

// transform replaces the item's object with the one to store.
func (f *Feed) transform(item *source.Item) (err error) {
	if f.Transform != nil {
		item.Object, err = f.Transform(item.Object)
	}
	return err
}

// remember records an item that the consumer has been given.
func (f *Feed) remember(item source.Item) {
	s := &f.state
	s.maker.Learn(item.Object)
	if !f.Retain {
		item.Object = nil
	}
	s.known[item.Name] = item
}

func (l *loop) send(ctx context.Context, eventType watch.EventType, obj runtime.Object) error {
	select {
	case l.out <- watch.Event{Type: eventType, Object: obj}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// put adds or updates an item whose object has been transformed.
func (l *loop) put(ctx context.Context, item source.Item) error {
	previous, existed := l.known[item.Name]
	eventType := watch.Added
	if existed {
		eventType = watch.Modified
	}
	// The consumer may change the object as soon as it has it, so it is read first.
	l.remember(item)
	err := l.send(ctx, eventType, item.Object)
	if err != nil && existed {
		l.known[item.Name] = previous
	} else if err != nil {
		delete(l.known, item.Name)
	}
	return err
}

// remove sends a Deleted event for a known item.
func (l *loop) remove(ctx context.Context, item source.Item, last runtime.Object) error {
	if l.passing.names.Has(item.Name) {
		last = relay.NewPassing(last, true)
	}
	if err := l.send(ctx, watch.Deleted, last); err != nil {
		return err
	}
	delete(l.known, item.Name)
	l.passing.names.Delete(item.Name)
	return nil
}

// lastState makes the object for a removal that the server did not send.
func (l *loop) lastState(item source.Item, why relay.Removal) runtime.Object {
	return l.maker.LastState(item, why, l.resourceVersion)
}

// bookmark tells the consumer the watch's revision. Otherwise it would keep the older resourceVersion of the last
// listed or evicted object. A Reflector receives the bookmark only after it has passed the previous event to its store.
func (l *loop) bookmark(ctx context.Context) error {
	if !l.maker.HasLearnt() {
		return nil
	}
	return l.send(ctx, watch.Bookmark, l.maker.Bookmark(l.resourceVersion))
}

// flush returns once the store shows everything that was sent.
func (l *loop) flush(ctx context.Context) error {
	if l.AwaitMarker != nil && l.maker.HasLearnt() {
		number := l.markers.Add(1)
		if err := l.send(ctx, watch.Deleted, l.maker.Marker(number, l.resourceVersion)); err != nil {
			return err
		}
		if err := l.AwaitMarker(ctx, number); err != nil {
			return err
		}
	}
	return l.bookmark(ctx)
}
