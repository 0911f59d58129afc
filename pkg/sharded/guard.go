package sharded

import (
	"cmp"
	"context"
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
	// For is the reconciled type, in the form that the controller watches. It must be in Options.For.
	For client.Object
	// Predicates are those of the controller's watch of For. An object of a gained
	// range is not reconciled if they reject both its creation and a change of its generation.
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
	if r == nil || options.For == nil || controllerOptions == nil {
		return nil, errors.New(
			"a sharded controller needs a Reconciler, options, and a For type: the type of the objects that its requests name")
	}
	if err := options.completeConversions(); err != nil {
		return nil, err
	}
	s, err := m.stores.of(options.For)
	if err != nil {
		return nil, err
	}
	if s.kind == nil || !s.kind.reconciled {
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
		return g.guardQueue(name, newQueue(defaults, name, limiter))
	}
	m.noteGuarded(s.kind)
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

// Reconcile calls the Reconciler with a context that lasts while the replica owns the object. The context also tells
// the manager's client which object is being reconciled.
func (g *guarded[request]) Reconcile(ctx context.Context, req request) (reconcile.Result, error) {
	select {
	case <-g.ready:
	default:
		return reconcile.Result{}, errors.New(
			"the Reconciler from sharded.Guard was called without its queue; give the controller the options that Guard changed")
	}
	work, point, admitted := g.guard.Context(ctx, req)
	if !admitted {
		return reconcile.Result{}, fmt.Errorf(
			"the request %v did not come from the sharded controller's queue, so it may be another replica's", req)
	}
	if err := context.Cause(work); err != nil {
		return reconcile.Result{}, err
	}
	name := g.nameOf(req)
	gained, _ := g.store.stores.gains.Load().at(point)
	scope := &scope{kind: g.store.kind, name: name.AsNamespacedName(), point: point, gained: gained}
	if obj := g.store.cached(name); obj != nil {
		scope.noteUID(obj.GetUID())
	}
	return g.inner.Reconcile(context.WithValue(work, scopeKey{g.store.stores}, scope), req)
}
