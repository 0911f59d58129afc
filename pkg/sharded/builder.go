package sharded

import (
	"context"
	"errors"
	"fmt"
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

	"github.com/kubeshard/kubeshard/internal/objectcache"
)

// Builder builds a controller that runs on every replica, for the objects that the replica owns.
// Each method does what that of controller-runtime's builder does.
type Builder struct {
	// manager is nil for a plain manager, whose calls are all passed on to inner at once.
	manager manager.Manager
	inner   *builder.Builder
	options controller.Options

	reconciled client.Object
	watches    []watched
	raw        []source.Source
	onRelease  func(client.Object)
	// byObject is by the copy of each watch's object that inner is given.
	byObject map[client.Object]*objectcache.Watch
	err      error
}

// watched is one of the builder's watches.
type watched struct {
	object  client.Object
	need    objectcache.Need
	handler handler.EventHandler // nil for Owns
	options []builder.WatchesOption
}

// NewControllerManagedBy takes a manager from NewManager, which may be wrapped.
// With any other manager it builds a plain controller, so that sharding can be put behind a flag.
func NewControllerManagedBy(mgr manager.Manager) *Builder {
	if mgr == nil || unwrap(mgr) == nil {
		return &Builder{inner: builder.ControllerManagedBy(mgr)}
	}
	watches := map[client.Object]*objectcache.Watch{}
	return &Builder{manager: mgr, inner: builder.ControllerManagedBy(watchingManager{mgr, watches}), byObject: watches}
}

// For names the reconciled type. If Options.For lists types, it must be one of them.
func (b *Builder) For(object client.Object, options ...builder.ForOption) *Builder {
	if b.manager != nil {
		object = project(b, object, options)
		options = slices.DeleteFunc(slices.Clone(options), isOnlyMetadata)
		b.reconciled = object
	}
	b.inner.For(object, options...)
	return b
}

// Owns reconciles an object's controller when the object changes. If Options.For lists types, this one is sharded only
// if it is in Options.Owns.
func (b *Builder) Owns(object client.Object, options ...builder.OwnsOption) *Builder {
	if b.manager == nil {
		b.inner.Owns(object, options...)
		return b
	}
	// The stock builder would give its handler the controller's own queue, which cannot say where requests come from.
	w := watched{object: project(b, object, options), need: objectcache.Children}
	for _, option := range options {
		switch forWatches, ok := option.(builder.WatchesOption); {
		case ok:
			w.options = append(w.options, forWatches)
		case option == builder.MatchEveryOwner:
			w.need = objectcache.AllOwners
		default:
			b.err = errors.Join(b.err, fmt.Errorf("a sharded controller does not know the option %T of Owns", option))
		}
	}
	b.watches = append(b.watches, w)
	return b
}

// Watches adds a watch. If the options list its type, that is cached whole, unless the handler is WithinShard.
func (b *Builder) Watches(
	object client.Object, eventHandler handler.EventHandler, options ...builder.WatchesOption,
) *Builder {
	if b.manager == nil {
		b.inner.Watches(object, eventHandler, options...)
		return b
	}
	w := watched{project(b, object, options), objectcache.Anything, eventHandler, options}
	if _, declared := eventHandler.(objectcache.WithinShard); declared {
		w.need = objectcache.Declared
	} else if eventHandler == nil {
		b.err = errors.Join(b.err, fmt.Errorf("the watch of %T has no handler", object))
	}
	b.watches = append(b.watches, w)
	return b
}

// WatchesMetadata is Watches with a metadata-only cache.
func (b *Builder) WatchesMetadata(
	object client.Object, eventHandler handler.EventHandler, options ...builder.WatchesOption,
) *Builder {
	return b.Watches(object, eventHandler, append(slices.Clip(options), builder.OnlyMetadata)...)
}

// WatchesRawSource adds a source. A source.Kind is treated as in Watches. Requests from any other source, such as a
// channel, are forwarded to the replicas that own their objects.
func (b *Builder) WatchesRawSource(src source.Source) *Builder {
	if b.manager == nil {
		b.inner.WatchesRawSource(src)
	}
	b.raw = append(b.raw, src)
	return b
}

// WithEventFilter filters events. The objects of a gained range are filtered as those of an initial list.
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

// OnRelease sets a hook like Options.OnRelease, for this controller alone.
func (b *Builder) OnRelease(hook func(client.Object)) *Builder {
	b.onRelease = hook
	return b
}

// Complete builds the controller and adds it to the manager. The Reconciler may be nil if the options have one.
func (b *Builder) Complete(r reconcile.Reconciler) error {
	_, err := b.Build(r)
	return err
}

// Build is Complete, and returns the controller.
func (b *Builder) Build(r reconcile.Reconciler) (controller.Controller, error) {
	options := b.options
	if r == nil {
		r, options.Reconciler = options.Reconciler, nil
	}
	switch {
	case b.manager == nil:
		return b.inner.WithOptions(options).Build(r)
	case b.err != nil:
		return nil, b.err
	case b.reconciled == nil:
		return nil,
			errors.New("a sharded controller needs a For type; without one, use sharded.Guard to say what its requests name")
	}
	g, err := newGuarded(unwrap(b.manager), b.manager, r, &options,
		GuardOptions[reconcile.Request]{For: b.reconciled, OnRelease: b.onRelease})
	if err != nil {
		return nil, err
	}
	g.built = true
	b.byObject[b.reconciled] = g.addWatch(&objectcache.Watch{Vouched: true, OwnObjects: true})
	for _, w := range b.watches {
		if err := b.addWatch(g, w); err != nil {
			return nil, err
		}
	}
	for _, src := range b.raw {
		b.inner.WatchesRawSource(rawSource{Source: src, guarded: g})
	}
	c, err := b.inner.WithOptions(options).Build(g)
	if err != nil {
		return nil, err
	}
	return builtController{c, g}, nil
}

func (b *Builder) addWatch(g *guarded[reconcile.Request], w watched) error {
	// The controller reports a type that is not in the scheme.
	if s, err := g.manager.cache.Of(w.object); err == nil {
		if err := s.Require(w.need, g.store.Kind); err != nil {
			return err
		}
	}
	isOwns := w.handler == nil
	if isOwns {
		var which []handler.OwnerOption
		if w.need == objectcache.Children {
			which = append(which, handler.OnlyControllerOwner())
		}
		w.handler = handler.EnqueueRequestForOwner(b.manager.GetScheme(), b.manager.GetRESTMapper(), b.reconciled, which...)
	}
	if w.need == objectcache.Anything || w.need != objectcache.Declared && !g.store.Kind.Namespaced {
		g.hasMappedWatch.Store(true)
	}
	watch := g.addWatch(&objectcache.Watch{Vouched: true, WithinShard: w.need == objectcache.Declared, Owners: isOwns})
	b.byObject[w.object] = watch
	b.inner.Watches(w.object, sharedHandler[client.Object, reconcile.Request]{w.handler, watch},
		slices.DeleteFunc(slices.Clone(w.options), isOnlyMetadata)...)
	return nil
}

func isOnlyMetadata[Option any](option Option) bool { return any(option) == builder.OnlyMetadata }

// project returns a new object for one watch: a PartialObjectMetadata if that is metadata only, and otherwise a copy.
func project[Option any](b *Builder, object client.Object, options []Option) client.Object {
	if object == nil {
		return nil
	}
	if !slices.ContainsFunc(options, isOnlyMetadata) {
		return object.DeepCopyObject().(client.Object)
	}
	gvk, err := apiutil.GVKForObject(object, b.manager.GetScheme())
	b.err = errors.Join(b.err, err)
	metadata := &metav1.PartialObjectMetadata{}
	metadata.SetGroupVersionKind(gvk)
	return metadata
}

// watchingManager is the manager that controller-runtime's builder is given. Its cache tells ours which watch asks for
// an informer. It knows that by the object, of which each watch has a copy of its own.
type watchingManager struct {
	manager.Manager
	byObject map[client.Object]*objectcache.Watch
}

func (m watchingManager) GetCache() cache.Cache {
	return watchingCache{m.Manager.GetCache(), m.byObject}
}

type watchingCache struct {
	cache.Cache
	byObject map[client.Object]*objectcache.Watch
}

func (c watchingCache) GetInformer(
	ctx context.Context, obj client.Object, options ...cache.InformerGetOption,
) (cache.Informer, error) {
	return c.Cache.GetInformer(objectcache.WithWatch(ctx, c.byObject[obj]), obj, options...)
}
