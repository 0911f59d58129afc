package informer

import (
	"context"
	"crypto/rand"
	"errors"
	"reflect"

	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/shrink"
	"github.com/kubeshard/kubeshard/internal/stream/feed"
)

// evictionAnnotation has a random name, so that no object in a cluster can carry it.
var evictionAnnotation = "kubeshard.io/evicted-" + rand.Text()

// IsEviction reports whether the object that a ListerWatcher passed to a store's Delete was removed because its range
// was lost. Such an object has not been deleted.
func IsEviction(obj any) bool {
	accessor, ok := obj.(metav1.Object)
	return ok && accessor.GetAnnotations()[evictionAnnotation] != ""
}

// relay turns a feed's events into those of a watch, for a Reflector.
type relay struct {
	feed   *feed.Feed
	events chan<- watch.Event
	uids   shrink.Map[cache.ObjectName, types.UID]
	// blank is an empty object of the type. It is nil until the Reflector has been given an object.
	blank runtime.Object
}

func (r *relay) note(event feed.Event, uid types.UID) {
	if event.Kind == feed.Put {
		r.uids.Set(event.Name, uid)
	} else {
		r.uids.Delete(event.Name)
	}
}

// translate reads all that it needs, since the Reflector may change an object as soon as it has it.
func (r *relay) translate(event feed.Event) (watch.Event, types.UID) {
	uid, known := r.uids.Get(event.Name)
	if event.Object == nil {
		obj := r.newObject(r.feed.State().ResourceVersion)
		obj.SetNamespace(event.Name.Namespace)
		obj.SetName(event.Name.Name)
		obj.SetUID(uid)
		if event.Kind == feed.Evicted {
			obj.SetAnnotations(map[string]string{evictionAnnotation: "true"})
		}
		return watch.Event{Type: watch.Deleted, Object: obj.(runtime.Object)}, uid
	}
	if r.blank == nil {
		r.blank = reflect.New(reflect.TypeOf(event.Object).Elem()).Interface().(runtime.Object)
		r.blank.GetObjectKind().SetGroupVersionKind(event.Object.GetObjectKind().GroupVersionKind())
	}
	translated := watch.Event{Type: watch.Added, Object: event.Object}
	if event.Kind != feed.Put {
		translated.Type = watch.Deleted
	} else if known {
		translated.Type = watch.Modified
	}
	return translated, event.Object.(metav1.Object).GetUID()
}

func (r *relay) newObject(resourceVersion string) metav1.Object {
	obj := r.blank.DeepCopyObject().(metav1.Object)
	obj.SetResourceVersion(resourceVersion)
	return obj
}

func (r *relay) Apply(ctx context.Context, event feed.Event) error {
	translated, uid := r.translate(event)
	if old, known := r.uids.Get(event.Name); known && event.Kind == feed.Put && old != uid {
		// A relist has found another object of that name, and a store may keep objects by their UIDs.
		if err := r.Apply(ctx, feed.Event{Kind: feed.Vanished, Name: event.Name}); err != nil {
			return err
		}
		translated.Type = watch.Added
	}
	err := r.send(ctx, translated)
	if err == nil {
		r.note(event, uid)
	}
	return err
}

// Flush sends a bookmark, which a Reflector takes only after it has passed the previous event to its store.
func (r *relay) Flush(ctx context.Context, resourceVersion string) error {
	if r.blank == nil {
		return nil
	}
	return r.send(ctx, watch.Event{Type: watch.Bookmark, Object: r.newObject(resourceVersion).(runtime.Object)})
}

func (r *relay) send(ctx context.Context, event watch.Event) error {
	select {
	case r.events <- event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// errListed ends the run of a feed that has given firstList all its objects.
var errListed = errors.New("listed")

// firstList collects the objects of a feed's first list. They count as synced only once the Reflector watches.
type firstList struct {
	relay
	list metainternalversion.List
}

func (l *firstList) Apply(_ context.Context, event feed.Event) error {
	translated, uid := l.translate(event)
	l.note(event, uid)
	l.list.Items = append(l.list.Items, translated.Object)
	return nil
}

func (l *firstList) Flush(_ context.Context, resourceVersion string) error {
	l.list.ResourceVersion = resourceVersion
	return errListed
}
