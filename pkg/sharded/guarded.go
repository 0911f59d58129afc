package sharded

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/internal/objectcache"
	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// findTimeout bounds the live read that places a request under the UID key.
const findTimeout = time.Minute

// guarded is one sharded controller. The check of ownership is in its queue, so
// controller-runtime never sees, counts or logs a request that is another replica's.
type guarded[request comparable] struct {
	manager *shardedManager
	store   *objectcache.Store
	options GuardOptions[request]
	inner   reconcile.TypedReconciler[request]
	// built is set for a Builder's controller. Of its sources, only that of For uses the controller's own queue.
	built bool
	// hasMappedWatch is set if an event may concern objects outside its own namespace.
	hasMappedWatch atomic.Bool

	ready chan struct{} // closed once the controller has made its queue
	guard *guard.Guard[request]
	name  string

	mu      sync.Mutex // guards watches; no other lock is taken under it
	watches []*objectcache.Watch
}

func (g *guarded[request]) reconciles() *objectcache.Store { return g.store }

func (g *guarded[request]) reachesAcross() bool {
	return g.manager.cache.ByNamespace() && g.hasMappedWatch.Load()
}

func (g *guarded[request]) addWatch(w *objectcache.Watch) *objectcache.Watch {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.watches = append(slices.Clip(g.watches), w)
	return w
}

// newQueue is the controller's NewQueue.
func (g *guarded[request]) newQueue(
	options controller.TypedOptions[request], name string, limiter workqueue.TypedRateLimiter[request],
) workqueue.TypedRateLimitingInterface[request] {
	select {
	case <-g.ready:
		panic("the options from one call of sharded.Guard were given to two controllers")
	default:
		defer close(g.ready)
		defer g.manager.startup.unmade.Add(-1)
	}
	inner, config := newInnerQueue(options, name, limiter)
	// The duty leaves out the controller's name, so that replicas stay compatible when a controller is renamed.
	config.Duty = g.store.Kind.Resource.GroupResource().String()
	config.Name, config.Scope, config.Locator = config.Duty+"/"+name, g.store.Scope, g.store.Kind.Locator
	config.Objects, config.NameOf, config.ItemOf = g.store, g.nameOf, g.requestFor
	config.Gained, config.Released, config.Find = g.gained, g.released, g.find
	g.name, g.guard = config.Name, guard.New(g.manager.guards, config)
	g.guard.Join()
	if !g.built {
		if err := g.watchInitialLists(); err != nil {
			g.manager.fail(err)
		}
	}
	return queue[request]{
		Queue: guard.Queue[request]{TypedRateLimitingInterface: inner, Guard: g.guard}, guarded: g, origin: g.originOfOwn,
	}
}

// originOfOwn describes a request on the controller's own queue. One with a delay may be a reconcile's requeue.
func (g *guarded[request]) originOfOwn(how guard.Request) guard.Origin {
	if g.built {
		return guard.Origin{Shared: how.Delay == 0 && !how.Backoff, Initial: isOfInitialList(how)}
	}
	// Workers start once the first sources have had their initial lists. Every replica has those sources, and
	// unless it owns namespaces, also the objects in those lists that concern it.
	return guard.Origin{Shared: isOfInitialList(how) && !g.guard.HasWorker() && !g.manager.cache.ByNamespace()}
}

// watchInitialLists enqueues the objects of each gained range, for a controller whose own sources are not known here.
func (g *guarded[request]) watchInitialLists() error {
	watch := g.addWatch(&objectcache.Watch{Vouched: true, OwnObjects: true})
	informer, err := g.manager.view.GetInformer(objectcache.WithWatch(g.manager.lifetime, watch), g.options.For,
		cache.BlockUntilSynced(false))
	if err != nil {
		return err
	}
	_, err = informer.AddEventHandlerWithResyncPeriod(toolscache.ResourceEventHandlerDetailedFuncs{
		AddFunc: func(stored any, initial bool) {
			e := event.CreateEvent{Object: stored.(client.Object), IsInInitialList: true}
			if initial && predicate.And(g.options.Predicates...).Create(e) {
				g.guard.Add(g.requestFor(toolscache.MetaObjectToName(e.Object)),
					guard.Request{Priority: handler.LowPriority}, guard.Origin{Shared: true, Initial: true})
			}
		},
	}, 0)
	return err
}

func (g *guarded[request]) nameOf(req request) toolscache.ObjectName {
	name := g.options.NameOf(req)
	return g.store.NameOf(name.Namespace, name.Name)
}

func (g *guarded[request]) requestFor(name toolscache.ObjectName) request {
	return g.options.RequestFor(name.AsNamespacedName())
}

func (g *guarded[request]) gained(gain guard.Gain) {
	g.mu.Lock()
	watches := g.watches
	g.mu.Unlock()
	for _, w := range watches {
		w.Repeat(gain.InShard, gain.InWhole)
	}
}

func (g *guarded[request]) released(ranges shard.Set, _ []request) {
	release(g.store, ranges, g.options.OnRelease)
}

// release calls a hook, which may be nil, for each object in the ranges.
func release(s *objectcache.Store, ranges shard.Set, hook func(client.Object)) {
	if hook == nil {
		return
	}
	for obj := range s.In(ranges) {
		hook(obj.(client.Object))
	}
}

func (g *guarded[request]) find(name toolscache.ObjectName) (point uint64, exists bool, err error) {
	ctx, cancel := context.WithTimeout(g.manager.lifetime, findTimeout)
	defer cancel()
	return g.store.Locate(ctx, name, g.options.For)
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
	return g.inner.Reconcile(g.store.InReconcile(work, g.nameOf(req), point), req)
}
