package mirror

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/shrink"
	"github.com/kubeshard/kubeshard/internal/stream/feed"
)

// sink applies a feed's events to an informer's store, and then tells its listeners.
type sink struct{ *Informer }

func (s sink) Apply(ctx context.Context, event feed.Event) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.applyViewsLocked()
	old, _ := s.store.Object(event.Name).(runtime.Object)
	var err error
	switch {
	case event.Kind == feed.Put:
		err = s.put(event, old)
	case old != nil: // The program may have taken it out of the store.
		err = s.remove(event, old)
	}
	if err != nil {
		s.Feed.OnError(ctx, err)
	}
	return nil
}

func (s sink) put(event feed.Event, old runtime.Object) error {
	if err := s.store.Update(event.Object); err != nil {
		return err
	}
	s.mutations.AddObject(event.Object)
	if old == nil {
		s.size++
		s.peak, old = max(s.peak, s.size), event.Previous
	}
	for _, l := range s.listeners {
		view := l.options.Changes
		if event.Initial && old == nil {
			view = l.options.Lists
		}
		was, is := old != nil && s.views.contains(view, event.From), s.views.contains(view, event.To)
		switch {
		case old == nil && is:
			l.push(notification{kind: added, object: event.Object, initial: event.Initial})
		case was || is:
			l.push(notification{kind: updated, object: event.Object, old: old})
		}
		if was && !is {
			l.push(notification{kind: evicted, object: event.Object})
		}
	}
	return nil
}

func (s sink) remove(event feed.Event, old runtime.Object) error {
	heard := s.store.depart(event.Name, event.From, len(s.listeners))
	err := s.store.Delete(old)
	s.size--
	for _, l := range s.listeners {
		view := l.options.Changes
		if event.Kind == feed.Evicted {
			view = l.options.Lists
		}
		switch {
		case !s.views.contains(view, event.From):
		case event.Kind == feed.Deleted:
			l.push(notification{kind: deleted, object: event.Object})
		case event.Kind == feed.Vanished:
			l.push(notification{kind: vanished, object: old})
		case event.Kind == feed.Evicted:
			l.push(notification{kind: evicted, object: old})
		case event.Object == nil:
			l.push(notification{kind: deleted, object: old}) // It has moved, and no longer matches, as under a selector.
		default:
			l.push(notification{kind: updated, object: event.Object, old: old})
			l.push(notification{kind: evicted, object: event.Object})
		}
		if heard != nil {
			l.push(notification{kind: mark, reached: heard})
		}
	}
	return err
}

func (s sink) Flush(ctx context.Context, resourceVersion string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if shrink.IsDue(s.size, s.peak) {
		s.peak = s.size
		if err := s.store.Replace(s.store.List(), resourceVersion); err != nil { // That builds its maps anew.
			s.Feed.OnError(ctx, err)
		}
	}
	if !s.HasSynced() {
		for _, l := range s.listeners {
			l.push(notification{kind: mark, reached: l.synced.finish})
		}
		s.synced.finish()
	}
	return nil
}

func tombstone(obj runtime.Object) cache.DeletedFinalStateUnknown {
	return cache.DeletedFinalStateUnknown{Key: cache.MetaObjectToName(obj.(metav1.Object)).String(), Obj: obj}
}
