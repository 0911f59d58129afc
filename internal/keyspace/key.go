package keyspace

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// KeyKind says which part of an object a key reads.
type KeyKind uint8

// An object without a controller is its own owner.
const (
	UID KeyKind = iota
	Namespace
	Name
	NamespacedName
	OwnerUID
	OwnerName
	OwnerNamespacedName
	Label
	Field
)

// fixedKeys spells the kinds that take no argument.
var fixedKeys = [...]string{
	UID:                 "object.metadata.uid",
	Namespace:           "object.metadata.namespace",
	Name:                "object.metadata.name",
	NamespacedName:      "namespacedName(object)",
	OwnerUID:            "owner.uid",
	OwnerName:           "owner.name",
	OwnerNamespacedName: "namespacedName(owner)",
}

const (
	labelsPath = "object.metadata.labels"
	// AnyLabel stands for every label key in discovery.
	AnyLabel = labelsPath + "[*]"
)

// Key names the string of an object that is hashed.
type Key struct {
	Kind KeyKind
	// Arg is the key of a Label, or the path of a Field as a field selector spells it.
	Arg string
}

// MetadataKeys returns the keys that take no argument.
func MetadataKeys() []Key {
	keys := make([]Key, len(fixedKeys))
	for kind := range keys {
		keys[kind].Kind = KeyKind(kind)
	}
	return keys
}

// String returns the key as a selector spells it.
func (k Key) String() string {
	switch k.Kind {
	case Label:
		return labelsPath + "['" + k.Arg + "']"
	case Field:
		return "object." + k.Arg
	default:
		return fixedKeys[k.Kind]
	}
}

// DiscoveryName returns the entry of discovery's key list that allows k.
func (k Key) DiscoveryName() string {
	if k.Kind == Label {
		return AnyLabel
	}
	return k.String()
}

// A KeyAndHash is one way of placing objects in the hash space.
type KeyAndHash struct {
	Key  Key
	Hash Hash
}

// Locate returns the object's point in the hash space. labels and fields are the object's
// as selectors see them; only a Label key reads the first and a Field key the second.
func (a KeyAndHash) Locate(obj metav1.Object, labels, fields map[string]string) uint64 {
	switch a.Key.Kind {
	case Label:
		return a.Hash.Sum(labels[a.Key.Arg])
	case Field:
		return a.Hash.Sum(fields[a.Key.Arg])
	default:
		return a.Hash.sumPath(a.Key.path(obj))
	}
}

// Value returns the string that Locate hashes.
func (k Key) Value(obj metav1.Object, labels, fields map[string]string) string {
	switch k.Kind {
	case Label:
		return labels[k.Arg]
	case Field:
		return fields[k.Arg]
	}
	namespace, name := k.path(obj)
	if namespace == "" {
		return name
	}
	return namespace + "/" + name
}

// path reads a key without an argument. Its first part is empty unless the key is a namespaced name.
func (k Key) path(obj metav1.Object) (namespace, name string) {
	switch k.Kind {
	case Namespace:
		return "", obj.GetNamespace()
	case Name:
		return "", obj.GetName()
	case NamespacedName:
		return obj.GetNamespace(), obj.GetName()
	case OwnerUID:
		uid, _ := owner(obj)
		return "", uid
	case OwnerName:
		_, name := owner(obj)
		return "", name
	case OwnerNamespacedName:
		_, name := owner(obj)
		return obj.GetNamespace(), name
	default:
		return "", string(obj.GetUID())
	}
}

func owner(obj metav1.Object) (uid, name string) {
	if u, ok := obj.(*unstructured.Unstructured); ok {
		// GetOwnerReferences would convert every reference, for every event.
		metadata, _ := u.Object["metadata"].(map[string]any)
		references, _ := metadata["ownerReferences"].([]any)
		for _, item := range references {
			reference, _ := item.(map[string]any)
			if controller, _ := reference["controller"].(bool); controller {
				uid, _ = reference["uid"].(string)
				name, _ = reference["name"].(string)
				return uid, name
			}
		}
	} else if reference := metav1.GetControllerOfNoCopy(obj); reference != nil {
		return string(reference.UID), reference.Name
	}
	return string(obj.GetUID()), obj.GetName()
}
