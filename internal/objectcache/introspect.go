package objectcache

import (
	"reflect"
	"strings"

	toolscache "k8s.io/client-go/tools/cache"
)

// WithinShard is implemented by a handler that the program has declared to stay within the shard.
type WithinShard interface{ StaysWithinShard() }

// describeHandler reports whether an informer's handler is that of a controller's
// source, and whether the program's handler inside it was declared WithinShard. controller-runtime does not export
// either fact, so it reads types. Its test fails on a release that moves them.
func describeHandler(h toolscache.ResourceEventHandler) (isSource, withinShard bool) {
	value := reflect.Indirect(reflect.ValueOf(h))
	if value.Kind() != reflect.Struct || !strings.HasPrefix(value.Type().PkgPath(), "sigs.k8s.io/controller-runtime/") {
		return false, false
	}
	inner := value.FieldByName("handler")
	return true, inner.Kind() == reflect.Interface && !inner.IsNil() &&
		inner.Elem().Type().Implements(reflect.TypeFor[WithinShard]())
}
