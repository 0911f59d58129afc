package sharded

import (
	"context"
	"errors"
	"slices"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Builder builds a controller that runs on every replica, for the objects that the replica owns.
// Each method does what that of controller-runtime's builder does.
type Builder struct {
	manager manager.Manager
	inner   *builder.Builder
	options controller.Options

	reconciled watched
	forOptions []builder.ForOption
	filters    []predicate.Predicate
	owned      []watched
	mapped     []watched
	declared   []watched // with a handler that is WithinShard
	onRelease  func(client.Object)
}

// watched is the type of one of the builder's watches.
type watched struct {
	object       client.Object
	metadataOnly bool
	everyOwner   bool
}

func watchOf[Option any](object client.Object, options []Option) watched {
	w := watched{object: object}
	for _, option := range options {
		w.metadataOnly = w.metadataOnly || any(option) == builder.OnlyMetadata
		w.everyOwner = w.everyOwner || any(option) == builder.MatchEveryOwner
	}
	return w
}

// NewControllerManagedBy takes a manager from NewManager, which may be wrapped.
// With any other manager it builds a plain controller, so that sharding can be put behind a flag.
func NewControllerManagedBy(mgr manager.Manager) *Builder {
	if mgr == nil || unwrap(mgr) == nil {
		return &Builder{inner: builder.ControllerManagedBy(mgr)}
	}
	return &Builder{manager: mgr, inner: builder.ControllerManagedBy(vouchingManager{mgr})}
}

// For names the reconciled type, which must be in Options.For.
func (b *Builder) For(object client.Object, options ...builder.ForOption) *Builder {
	b.reconciled, b.forOptions = watchOf(object, options), options
	b.inner.For(object, options...)
	return b
}

// Owns reconciles an object's controller when the object changes. The type is sharded only if it is in Options.Owns.
func (b *Builder) Owns(object client.Object, options ...builder.OwnsOption) *Builder {
	b.owned = append(b.owned, watchOf(object, options))
	b.inner.Owns(object, options...)
	return b
}

// Watches adds a watch. If the type is sharded, it is cached whole, unless the handler is WithinShard.
func (b *Builder) Watches(
	object client.Object, eventHandler handler.EventHandler, options ...builder.WatchesOption,
) *Builder {
	if _, declared := eventHandler.(declaredWithinShard); declared {
		b.declared = append(b.declared, watchOf(object, options))
	} else {
		b.mapped = append(b.mapped, watchOf(object, options))
	}
	b.inner.Watches(object, eventHandler, options...)
	return b
}

// WatchesMetadata is Watches with a metadata-only cache.
func (b *Builder) WatchesMetadata(
	object client.Object, eventHandler handler.EventHandler, options ...builder.WatchesOption,
) *Builder {
	return b.Watches(object, eventHandler, append(slices.Clip(options), builder.OnlyMetadata)...)
}

// WatchesRawSource adds a source. A source that uses the manager's cache is treated as in Watches. Requests from a
// source that is not an informer, such as a channel, are forwarded to the replicas that own their objects.
func (b *Builder) WatchesRawSource(src source.Source) *Builder {
	b.inner.WatchesRawSource(src)
	return b
}

// WithEventFilter filters events. See GuardOptions.Predicates for the objects of a gained range.
func (b *Builder) WithEventFilter(p predicate.Predicate) *Builder {
	b.filters = append(b.filters, p)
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

// OnRelease sets a hook like Options.OnRelease, for this controller alone.
func (b *Builder) OnRelease(hook func(client.Object)) *Builder {
	b.onRelease = hook
	return b
}

// Complete builds the controller and adds it to the manager.
func (b *Builder) Complete(r reconcile.Reconciler) error {
	_, err := b.Build(r)
	return err
}

// Build is Complete, and returns the controller.
func (b *Builder) Build(r reconcile.Reconciler) (controller.Controller, error) {
	options := b.options
	if b.manager == nil {
		return b.inner.WithOptions(options).Build(r)
	}
	if b.reconciled.object == nil {
		return nil,
			errors.New("a sharded controller needs a For type; without one, use sharded.Guard to say what its requests name")
	}
	object, err := b.project(b.reconciled)
	if err != nil {
		return nil, err
	}
	predicates, err := predicatesOf(b.forOptions)
	if err != nil {
		return nil, err
	}
	r, err = Guard(b.manager, r, &options, GuardOptions[reconcile.Request]{
		For: object, Predicates: slices.Concat(b.filters, predicates), OnRelease: b.onRelease,
	})
	if err != nil {
		return nil, err
	}
	if err := b.widen(r.(*guarded[reconcile.Request]).store); err != nil {
		return nil, err
	}
	return b.inner.WithOptions(options).Build(r)
}

// project returns the object to watch: a PartialObjectMetadata for a metadata-only watch, and otherwise the one given.
func (b *Builder) project(w watched) (client.Object, error) {
	if !w.metadataOnly {
		return w.object, nil
	}
	gvk, err := apiutil.GVKForObject(w.object, b.manager.GetScheme())
	metadata := &metav1.PartialObjectMetadata{}
	metadata.SetGroupVersionKind(gvk)
	return metadata, err
}

// widen caches a watched, sharded type in full if an event of one shard could enqueue an object of another.
func (b *Builder) widen(reconciled *store) error {
	for i, w := range slices.Concat(b.owned, b.declared, b.mapped) {
		object, err := b.project(w)
		if err != nil {
			return err
		}
		s, err := reconciled.stores.of(object)
		switch {
		case err != nil || s.kind == nil:
			continue // The controller reports a type that is not in the scheme.
		case i >= len(b.owned)+len(b.declared):
			err = s.widen(mappedWatch)
		case i >= len(b.owned) && !s.kind.owned:
			// A declared watch of an Owns type may enqueue the controller, and is treated as Owns is. Any other is trusted.
		case !s.kind.follows(reconciled.kind), w.everyOwner && s.kind.locator.Key() != shard.Namespace:
			err = s.widen(childElsewhere)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// vouchingManager is the manager that controller-runtime's builder is given. Adding a handler to one of its informers
// does not make the type be cached in full, because Builder.widen has already decided that for each watch.
type vouchingManager struct{ manager.Manager }

func (m vouchingManager) GetCache() cache.Cache { return vouchingCache{m.Manager.GetCache()} }

type vouchingCache struct{ cache.Cache }

func (c vouchingCache) GetInformer(
	ctx context.Context, obj client.Object, options ...cache.InformerGetOption,
) (cache.Informer, error) {
	return c.Cache.GetInformer(context.WithValue(ctx, vouchedKey{}, true), obj, options...)
}
