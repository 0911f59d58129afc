package sharded

import (
	"cmp"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// GuardOptions describes a controller to Guard.
type GuardOptions[request comparable] struct {
	// For is the reconciled type, in the form that the controller watches. If Options.For lists types, it
	// must be one of them.
	For client.Object
	// Predicates are those of the controller's watch of For. An object of a gained
	// range is reconciled if they accept it as one of an initial list.
	Predicates []predicate.Predicate
	// OnRelease is like Options.OnRelease, for this controller alone.
	OnRelease func(client.Object)

	// NameOf and RequestFor convert between a request and the name of its object. Both are
	// required, unless the request is a reconcile.Request. A forwarded request keeps only that name.
	NameOf     func(request) types.NamespacedName
	RequestFor func(types.NamespacedName) request
}

// Guard shards a controller that does not come from NewControllerManagedBy. It returns the Reconciler to use
// in place of r, and changes the NewQueue and NeedLeaderElection of the controller's options. Make one
// controller from the two, with controller.New, a typed builder or any other means, at any time.
//
// Guard cannot see the controller's sources. So a request for another replica's object is forwarded to it, unless its
// handler is WithinShard.
//
// The manager may be wrapped. If it is not from NewManager, Guard changes nothing.
func Guard[request comparable](
	mgr manager.Manager,
	r reconcile.TypedReconciler[request],
	controllerOptions *controller.TypedOptions[request],
	options GuardOptions[request],
) (reconcile.TypedReconciler[request], error) {
	m := unwrap(mgr)
	if m == nil {
		return r, nil
	}
	g, err := newGuarded(m, mgr, r, controllerOptions, options)
	if err != nil {
		return nil, err
	}
	g.hasMappedWatch.Store(true) // For all that is known.
	return g, nil
}

func newGuarded[request comparable](
	m *shardedManager, mgr manager.Manager, r reconcile.TypedReconciler[request],
	controllerOptions *controller.TypedOptions[request], options GuardOptions[request],
) (*guarded[request], error) {
	if r == nil || options.For == nil || controllerOptions == nil {
		return nil, errors.New(
			"a sharded controller needs a Reconciler, options, and a For type: the type of the objects that its requests name")
	}
	if err := options.completeConversions(); err != nil {
		return nil, err
	}
	s, err := m.cache.Of(options.For)
	if err != nil {
		return nil, fmt.Errorf("cannot shard %T; is it in the scheme, and is its CRD installed? %w", options.For, err)
	}
	if !m.cache.ByNamespace() && (s.Kind == nil || !s.Kind.Reconciled) {
		return nil, fmt.Errorf("%T is not in sharded.Options.For; add it there, "+
			"or build this controller with ctrl.NewControllerManagedBy to run it on the leader", options.For)
	}
	g := &guarded[request]{manager: m, store: s, options: options, inner: r, ready: make(chan struct{})}
	defaults := *controllerOptions
	defaults.DefaultFromConfig(mgr.GetControllerOptions())
	controllerOptions.NeedLeaderElection = new(false)
	controllerOptions.NewQueue = func(
		name string, limiter workqueue.TypedRateLimiter[request],
	) workqueue.TypedRateLimitingInterface[request] {
		return g.newQueue(defaults, name, limiter)
	}
	s.MarkReconciled(options.For)
	m.addController(g)
	m.startup.noteController(cmp.Or(defaults.CacheSyncTimeout, defaultCacheSyncTimeout))
	return g, nil
}

func (o *GuardOptions[request]) completeConversions() error {
	if o.NameOf == nil && o.RequestFor == nil {
		o.NameOf, _ = any(func(r reconcile.Request) types.NamespacedName {
			return r.NamespacedName
		}).(func(request) types.NamespacedName)
		o.RequestFor, _ = any(func(name types.NamespacedName) reconcile.Request {
			return reconcile.Request{NamespacedName: name}
		}).(func(types.NamespacedName) request)
	}
	if o.NameOf == nil || o.RequestFor == nil {
		return fmt.Errorf("set both NameOf and RequestFor in sharded.GuardOptions, for requests of type %T", *new(request))
	}
	return nil
}
