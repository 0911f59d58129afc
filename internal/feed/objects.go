package feed

import (
	"context"
	"crypto/rand"
	"reflect"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// Removal says why an object left the store.
type Removal string

const (
	// Deleted means that the object was deleted, or stopped matching.
	Deleted Removal = ""
	// Evicted means that its range was lost.
	Evicted Removal = "evicted"
	// Vanished means that a relist did not find it.
	Vanished Removal = "vanished"
	// Marker is no object. It follows other events through the consumer's queue, numbered by its generation.
	Marker Removal = "marker"
)

// removalAnnotation has a random name, so that no object in a cluster can carry it.
var removalAnnotation = "kubeshard.io/removal-" + rand.Text()

// RemovalOf reads the object of a Deleted event.
func RemovalOf(obj metav1.Object) Removal { return Removal(obj.GetAnnotations()[removalAnnotation]) }

// transform replaces the item's object with the one to store.
func (f *Feed) transform(item *Item) (err error) {
	if f.Transform != nil {
		item.Object, err = f.Transform(item.Object)
	}
	return err
}

// remember records an item that the consumer has been given.
func (f *Feed) remember(item Item) {
	s := &f.state
	if s.blank == nil {
		s.blank = reflect.New(reflect.TypeOf(item.Object).Elem()).Interface().(runtime.Object)
		s.blank.GetObjectKind().SetGroupVersionKind(item.Object.GetObjectKind().GroupVersionKind())
	}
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
func (l *loop) put(ctx context.Context, item Item) error {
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
func (l *loop) remove(ctx context.Context, item Item, last runtime.Object) error {
	if err := l.send(ctx, watch.Deleted, last); err != nil {
		return err
	}
	delete(l.known, item.Name)
	return nil
}

// lastState makes the object for a removal that the server did not send.
func (l *loop) lastState(item Item, why Removal) runtime.Object {
	obj := item.Object
	if obj == nil {
		obj = l.blank
	}
	obj = obj.DeepCopyObject()
	accessor, _ := meta.Accessor(obj) // It has been in a store.
	if item.Object == nil {
		accessor.SetNamespace(item.Name.Namespace)
		accessor.SetName(item.Name.Name)
		accessor.SetUID(types.UID(item.UID))
		accessor.SetResourceVersion(l.resourceVersion)
	}
	if why != Deleted {
		annotations := accessor.GetAnnotations()
		if annotations == nil {
			annotations = map[string]string{}
		}
		annotations[removalAnnotation] = string(why)
		accessor.SetAnnotations(annotations)
	}
	return obj
}

// bookmark tells the consumer the watch's revision, which listed and evicted objects would leave too old.
// A Reflector takes it only after storing the event before.
func (l *loop) bookmark(ctx context.Context) error {
	if l.blank == nil {
		return nil
	}
	obj := l.blank.DeepCopyObject()
	accessor, _ := meta.Accessor(obj)
	accessor.SetResourceVersion(l.resourceVersion)
	return l.send(ctx, watch.Bookmark, obj)
}

// flush returns once the store shows everything that was sent.
func (l *loop) flush(ctx context.Context) error {
	if l.AwaitMarker != nil && l.blank != nil {
		l.markers++
		// No stored object has a slash in its name, so deleting this one changes nothing.
		marker := l.lastState(Item{Name: cache.NewObjectName("", "kubeshard.io/marker/")}, Marker)
		marker.(metav1.Object).SetGeneration(int64(l.markers))
		if err := l.send(ctx, watch.Deleted, marker); err != nil {
			return err
		}
		if err := l.AwaitMarker(ctx, l.markers); err != nil {
			return err
		}
	}
	return l.bookmark(ctx)
}
