package objectcache

import (
	"reflect"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
)

// form is a GVK and its Go representation: typed, unstructured or metadata only. controller-runtime's cache has a
// separate informer for each.
type form struct {
	gvk            schema.GroupVersionKind
	representation representation
}

type representation string

const (
	asStruct       representation = ""
	asUnstructured representation = " (unstructured)"
	asMetadata     representation = " (metadata only)"
)

func (f form) String() string { return f.gvk.GroupKind().String() + string(f.representation) }

// formOf takes an object or a list.
func formOf(obj runtime.Object, scheme *runtime.Scheme) (form, error) {
	gvk, err := apiutil.GVKForObject(obj, scheme)
	if _, isObject := obj.(metav1.Object); !isObject {
		gvk.Kind = strings.TrimSuffix(gvk.Kind, "List")
	}
	switch obj.(type) {
	case runtime.Unstructured:
		return form{gvk, asUnstructured}, err
	case *metav1.PartialObjectMetadata, *metav1.PartialObjectMetadataList:
		return form{gvk, asMetadata}, err
	default:
		return form{gvk, asStruct}, err
	}
}

// blankLike returns an empty object of the same form.
func blankLike(obj client.Object) client.Object {
	blank := reflect.New(reflect.TypeOf(obj).Elem()).Interface().(client.Object)
	blank.GetObjectKind().SetGroupVersionKind(obj.GetObjectKind().GroupVersionKind())
	return blank
}

// assign overwrites an object with another of the same Go type.
func assign(to, from client.Object) { reflect.ValueOf(to).Elem().Set(reflect.ValueOf(from).Elem()) }
