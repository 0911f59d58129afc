package sharded

import (
	"errors"
	"fmt"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

// Builder builds a controller that runs on every replica, for the objects that the replica owns.
// Each method does what that of controller-runtime's builder does.
type Builder struct {
	manager manager.Manager
	inner   *builder.Builder
	object  client.Object
	options controller.Options
}

// NewControllerManagedBy needs a manager from NewManager.
func NewControllerManagedBy(mgr manager.Manager) *Builder {
	return &Builder{manager: mgr, inner: builder.ControllerManagedBy(mgr)}
}

// For names the reconciled type, which must be in Options.For.
func (b *Builder) For(object client.Object, options ...builder.ForOption) *Builder {
	b.object = object
	b.inner.For(object, options...)
	return b
}

// Owns reconciles an object's controller when the object changes. The type is sharded only if it is in Options.Owns.
func (b *Builder) Owns(object client.Object, options ...builder.OwnsOption) *Builder {
	b.inner.Owns(object, options...)
	return b
}

// Watches adds a watch. Requests for other replicas' objects are dropped.
func (b *Builder) Watches(object client.Object, eventHandler handler.EventHandler, options ...builder.WatchesOption) *Builder {
	b.inner.Watches(object, eventHandler, options...)
	return b
}

// WatchesMetadata is Watches with a metadata-only cache.
func (b *Builder) WatchesMetadata(object client.Object, eventHandler handler.EventHandler, options ...builder.WatchesOption) *Builder {
	b.inner.WatchesMetadata(object, eventHandler, options...)
	return b
}

// WatchesRawSource adds a source. Requests for other replicas' objects are dropped.
func (b *Builder) WatchesRawSource(src source.Source) *Builder {
	b.inner.WatchesRawSource(src)
	return b
}

// WithEventFilter filters events. Like For's predicates, it does not apply to the objects of a gained range.
func (b *Builder) WithEventFilter(p predicate.Predicate) *Builder {
	b.inner.WithEventFilter(p)
	return b
}

// WithOptions sets the controller's options, but for NeedLeaderElection, which is always false.
func (b *Builder) WithOptions(options controller.Options) *Builder {
	b.options = options
	return b
}

// WithLogConstructor sets the controller's LogConstructor.
func (b *Builder) WithLogConstructor(constructor func(*reconcile.Request) logr.Logger) *Builder {
	b.options.LogConstructor = constructor
	return b
}

// Named names the controller.
func (b *Builder) Named(name string) *Builder {
	b.inner.Named(name)
	return b
}

// Complete builds the controller and adds it to the manager.
func (b *Builder) Complete(r reconcile.Reconciler) error {
	_, err := b.Build(r)
	return err
}

// Build is Complete, and returns the controller.
func (b *Builder) Build(r reconcile.Reconciler) (controller.Controller, error) {
	m, ok := b.manager.(*shardedManager)
	switch {
	case !ok:
		return nil, errors.New("a sharded controller needs a manager from sharded.NewManager")
	case r == nil || b.object == nil:
		return nil, errors.New("a sharded controller needs a For type and a Reconciler")
	}
	k := m.kindOf(b.object)
	if k == nil || !k.reconciled {
		return nil, fmt.Errorf("%T is not in sharded.Options.For", b.object)
	}
	g := &guard{kind: k, coordinator: m.coordinator, shard: m.shard, inner: r, deleted: map[types.NamespacedName]uint64{}, parked: map[types.NamespacedName]uint64{}}
	b.options.NeedLeaderElection = new(false)
	return b.inner.WithOptions(b.options).WatchesRawSource(source.Func(g.start)).Build(g)
}
