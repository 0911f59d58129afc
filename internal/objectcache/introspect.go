package objectcache

import (
	"reflect"
	"strings"

	toolscache "k8s.io/client-go/tools/cache"
)

// WithinShard is implemented by a handler that the program has declared to stay within the shard.
type WithinShard interface{ StaysWithinShard() }

// GuardedQueue is implemented by the queue of a sharded controller.
type GuardedQueue interface{ IsGuarded() }

// handlerKind is what can be told of an informer's handler.
type handlerKind struct {
	// isSource is set for that of a controller's source. isGuarded says that the controller is sharded, and withinShard
	// that the program's handler inside was declared so.
	isSource, isGuarded, withinShard bool
}

// describeHandler reads types, since controller-runtime exports none of these facts. Its test fails on a release that
// moves them.
func describeHandler(h toolscache.ResourceEventHandler) handlerKind {
	value := reflect.Indirect(reflect.ValueOf(h))
	if value.Kind() != reflect.Struct || !strings.HasPrefix(value.Type().PkgPath(), "sigs.k8s.io/controller-runtime/") {
		return handlerKind{}
	}
	return handlerKind{true, fieldIs[GuardedQueue](value, "queue"), fieldIs[WithinShard](value, "handler")}
}

func fieldIs[Interface any](value reflect.Value, name string) bool {
	field := value.FieldByName(name)
	return field.Kind() == reflect.Interface && !field.IsNil() &&
		field.Elem().Type().Implements(reflect.TypeFor[Interface]())
}
