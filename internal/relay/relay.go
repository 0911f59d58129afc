// Package relay makes the synthetic watch events that tell a stock Reflector what no API server would: that an object
// has left the shard, that a position in the stream has been reached, or that an event is for the handlers alone.
// Except for the last, their objects have the Go type that the Reflector's store holds.
package relay

import (
	"crypto/rand"
	"reflect"

	"k8s.io/apimachinery/pkg/api/meta"
	metainternalversion "k8s.io/apimachinery/pkg/apis/meta/internalversion"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/source"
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
	// Marker means that the event is not about a real object. It travels through the consumer's queue behind earlier
	// events, to show when those have been processed. Its number is in metadata.generation.
	Marker Removal = "marker"
)

// removalAnnotation has a random name, so that no object in a cluster can carry it.
var removalAnnotation = "kubeshard.io/removal-" + rand.Text()

// RemovalOf returns why the object of a Deleted event left the store.
func RemovalOf(obj metav1.Object) Removal { return Removal(obj.GetAnnotations()[removalAnnotation]) }

// List returns objects of any type as the one page of a list.
func List(objects []runtime.Object, resourceVersion string) runtime.Object {
	return &metainternalversion.List{ListMeta: metav1.ListMeta{ResourceVersion: resourceVersion}, Items: objects}
}

// Maker makes objects of the type that a store holds. It must first have learnt that type from one of them.
type Maker struct{ blank runtime.Object }

// Learn takes the type of an object, unless the Maker has one.
func (m *Maker) Learn(obj runtime.Object) {
	if m.blank == nil {
		m.blank = reflect.New(reflect.TypeOf(obj).Elem()).Interface().(runtime.Object)
		m.blank.GetObjectKind().SetGroupVersionKind(obj.GetObjectKind().GroupVersionKind())
	}
}

// HasLearnt is false as long as the store has been given no object.
func (m *Maker) HasLearnt() bool { return m.blank != nil }

// LastState makes the object of a Deleted event that the server did not send.
// If the item has no object, the result has only its name and UID, and the given resourceVersion.
func (m *Maker) LastState(item source.Item, why Removal, resourceVersion string) runtime.Object {
	obj := item.Object
	if obj == nil {
		obj = m.blank
	}
	obj = obj.DeepCopyObject()
	accessor, _ := meta.Accessor(obj) // It has been in a store.
	if item.Object == nil {
		accessor.SetNamespace(item.Name.Namespace)
		accessor.SetName(item.Name.Name)
		accessor.SetUID(types.UID(item.UID))
		accessor.SetResourceVersion(resourceVersion)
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

// Bookmark makes the object of a Bookmark event.
func (m *Maker) Bookmark(resourceVersion string) runtime.Object {
	obj := m.blank.DeepCopyObject()
	accessor, _ := meta.Accessor(obj) // Its type has been in a store.
	accessor.SetResourceVersion(resourceVersion)
	return obj
}

// noObject is a name whose deletion changes no store, since no stored object has a slash in its name.
const noObject = "kubeshard.io/marker/"

// Marker makes the object of a Deleted event that changes nothing.
func (m *Maker) Marker(number uint64, resourceVersion string) runtime.Object {
	marker := m.LastState(source.Item{Name: cache.NewObjectName("", noObject)}, Marker, resourceVersion)
	marker.(metav1.Object).SetGeneration(int64(number))
	return marker
}

// Passing is the object of a Deleted event that changes nothing. It carries an event past the store, to the handlers.
type Passing struct {
	metav1.PartialObjectMetadata
	Object runtime.Object
	// Removed is set if Object is that of a Deleted event, and not of an addition or an update.
	Removed bool
}

// NewPassing returns a Passing with the resourceVersion of obj, so that the store's own advances.
func NewPassing(obj runtime.Object, removed bool) *Passing {
	accessor, _ := meta.Accessor(obj) // The feed has located it.
	p := &Passing{Object: obj, Removed: removed}
	p.Name, p.ResourceVersion = noObject, accessor.GetResourceVersion()
	return p
}
