package shard

import (
	"fmt"
	"reflect"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kubeshard/kubeshard/internal/keyspace"
)

// Locator finds the point of an object, as the API server does.
type Locator struct {
	keyAndHash keyspace.KeyAndHash
	path       []string // of a field key
}

// NewLocator fails if the key or the hash is not valid.
func NewLocator(key Key, hash Hash) (Locator, error) {
	keyAndHash, err := parseKeyAndHash(key, hash)
	if err != nil {
		return Locator{}, fmt.Errorf("invalid shard key or hash: %w", err)
	}
	return Locator{keyAndHash: keyAndHash, path: strings.Split(keyAndHash.Key.Arg, ".")}, nil
}

// Key returns the key in its canonical spelling.
func (l Locator) Key() Key { return Key(l.keyAndHash.Key.String()) }

// Hash returns the hash, with the default filled in.
func (l Locator) Hash() Hash { return Hash(l.keyAndHash.Hash.String()) }

// Point returns the object's point. It fails only for a Field key that cannot be read from the object's Go type.
func (l Locator) Point(obj metav1.Object) (uint64, error) {
	if kind := l.keyAndHash.Key.Kind; kind != keyspace.Field && kind != keyspace.Label {
		return l.keyAndHash.Locate(obj, nil, nil), nil
	}
	value, err := l.Value(obj)
	return l.keyAndHash.Hash.Sum(value), err
}

// Value returns the string that Point hashes.
func (l Locator) Value(obj metav1.Object) (string, error) {
	if l.keyAndHash.Key.Kind != keyspace.Field {
		return l.keyAndHash.Key.Value(obj, obj.GetLabels(), nil), nil
	}
	if u, ok := obj.(*unstructured.Unstructured); ok {
		if value, _, _ := unstructured.NestedFieldNoCopy(u.Object, l.path...); value != nil {
			return fmt.Sprint(value), nil
		}
		return "", nil
	}
	value, err := typedField(reflect.ValueOf(obj), l.path)
	if err != nil {
		return "", fmt.Errorf("cannot shard %T by %s: %w", obj, l.Key(), err)
	}
	return value, nil
}

// PointOfName returns the point of the object with this name, if the key depends on nothing else.
func (l Locator) PointOfName(namespace, name string) (point uint64, known bool) {
	switch l.keyAndHash.Key.Kind {
	case keyspace.Namespace, keyspace.Name, keyspace.NamespacedName:
		return l.keyAndHash.Locate(&metav1.ObjectMeta{Namespace: namespace, Name: name}, nil, nil), true
	default:
		return 0, false
	}
}

// typedField returns the value at a path of JSON field names in a Go struct. It validates the whole path even below a
// nil pointer, so that a wrong path fails for an empty object too.
func typedField(value reflect.Value, path []string) (string, error) {
	absent, optional := false, false
	for {
		optional = value.Kind() == reflect.Pointer
		if optional {
			if value.IsNil() {
				absent, value = true, reflect.New(value.Type().Elem())
			}
			value = value.Elem()
		}
		if len(path) == 0 {
			break
		}
		var found bool
		value, found = jsonField(value, path[0])
		if !found {
			return "", fmt.Errorf("the type has no field %q", path[0])
		}
		path = path[1:]
	}
	switch scalar := value.Kind() == reflect.Bool || value.CanInt() || value.CanUint(); {
	case value.Kind() != reflect.String && (!optional || !scalar):
		// The server hashes "" for an absent number and "0" for zero.
		return "", fmt.Errorf(
			"a %s cannot show whether the field is absent; use a string, a pointer, or unstructured objects", value.Type())
	case absent:
		return "", nil
	case value.CanInt():
		return fmt.Sprint(value.Int()), nil
	case value.CanUint():
		return fmt.Sprint(value.Uint()), nil
	case value.Kind() == reflect.Bool:
		return fmt.Sprint(value.Bool()), nil
	default:
		return value.String(), nil
	}
}

func jsonField(value reflect.Value, name string) (reflect.Value, bool) {
	if value.Kind() != reflect.Struct {
		return value, false
	}
	for i := range value.NumField() {
		field := value.Type().Field(i)
		tag, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		if tag == name {
			return value.Field(i), true
		}
		if tag == "" && field.Anonymous {
			if inner, found := jsonField(value.Field(i), name); found {
				return inner, true
			}
		}
	}
	return value, false
}
