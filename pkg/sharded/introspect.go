package sharded

import (
	"errors"
	"reflect"
	"strings"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
)

// This file reads what controller-runtime does not export. Its tests fail on a release that moves any of it.

// describeHandler reports whether an informer's handler is that of a controller's
// source, and whether the program's handler inside it was declared WithinShard.
func describeHandler(h toolscache.ResourceEventHandler) (isSource, withinShard bool) {
	value := reflect.Indirect(reflect.ValueOf(h))
	if value.Kind() != reflect.Struct || !strings.HasPrefix(value.Type().PkgPath(), "sigs.k8s.io/controller-runtime/") {
		return false, false
	}
	inner := value.FieldByName("handler")
	return true, inner.Kind() == reflect.Interface && !inner.IsNil() &&
		inner.Elem().Type().Implements(reflect.TypeFor[declaredWithinShard]())
}

// predicatesOf returns the predicates that the options of a builder's For set.
func predicatesOf(options []builder.ForOption) ([]predicate.Predicate, error) {
	var input builder.ForInput
	for _, option := range options {
		option.ApplyToFor(&input)
	}
	field := reflect.ValueOf(&input).Elem().FieldByName("predicates")
	if !field.IsValid() || field.Type() != reflect.TypeFor[[]predicate.Predicate]() {
		return nil,
			errors.New("this release of controller-runtime is not supported: its builder keeps predicates in another way")
	}
	return *(*[]predicate.Predicate)(field.Addr().UnsafePointer()), nil
}
