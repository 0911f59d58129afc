package sharded

import (
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// viewInformer is the informer of a sharded type, as GetCache gives it. A controller's source gets the
// events of every object, unless its handler is WithinShard. Any other handler gets those of the shard.
type viewInformer struct {
	cache.Informer
	store    *store
	onLeader bool
}

// viewSharedInformer is a viewInformer that is still a SharedIndexInformer, for programs that make listers of it.
type viewSharedInformer struct {
	viewInformer
	deeper
}

// deeper embeds the part one level down, so that the methods of viewInformer take precedence over the part's.
type deeper struct{ *part }

func newViewInformer(inner cache.Informer, s *store, onLeader bool) cache.Informer {
	v := viewInformer{Informer: inner, store: s, onLeader: onLeader}
	if p, ok := inner.(*part); ok {
		return viewSharedInformer{v, deeper{p}}
	}
	return v
}

func (v viewInformer) AddEventHandler(
	h toolscache.ResourceEventHandler,
) (toolscache.ResourceEventHandlerRegistration, error) {
	return v.AddEventHandlerWithOptions(h, toolscache.HandlerOptions{})
}

func (v viewInformer) AddEventHandlerWithResyncPeriod(
	h toolscache.ResourceEventHandler, period time.Duration,
) (toolscache.ResourceEventHandlerRegistration, error) {
	return v.AddEventHandlerWithOptions(h, toolscache.HandlerOptions{ResyncPeriod: &period})
}

func (v viewInformer) AddEventHandlerWithOptions(
	h toolscache.ResourceEventHandler, options toolscache.HandlerOptions,
) (toolscache.ResourceEventHandlerRegistration, error) {
	isSource, withinShard := describeHandler(h)
	switch {
	case withinShard && v.store.liesApartFromParents():
		return v.addToWhole(h, options, childElsewhere)
	case withinShard:
		return v.Informer.AddEventHandlerWithOptions(h, options)
	case isSource:
		return v.addToWhole(h, options, mappedWatch)
	case v.onLeader:
		return v.addToWhole(inOneReplica{h}, options, leaderRead)
	}
	viewer := &shardHandler{store: v.store, inner: h, objects: map[toolscache.ObjectName]viewed{}}
	registration, err := v.Informer.AddEventHandlerWithOptions(viewer, options)
	if err != nil {
		return nil, err
	}
	v.store.mu.Lock()
	v.store.viewers[registration] = viewer
	v.store.mu.Unlock()
	go viewer.reshard() // The ranges may have changed since its first event.
	return registration, nil
}

// addToWhole widens the store, and adds a handler. If the informer has already synced, it first waits for the other
// shards' objects, so that they are in the handler's initial list.
func (v viewInformer) addToWhole(
	h toolscache.ResourceEventHandler, options toolscache.HandlerOptions, why cause,
) (toolscache.ResourceEventHandlerRegistration, error) {
	if err := v.widen(why); err != nil {
		return nil, err
	}
	return v.Informer.AddEventHandlerWithOptions(h, options)
}

func (v viewInformer) widen(why cause) error {
	if err := v.store.widen(why); err != nil || !v.HasSynced() {
		return err
	}
	return v.store.shard.WaitForSync(v.store.stores.lifetime, shard.All())
}

// GetIndexer implements cache.SharedIndexInformer. On the leader, a lister that is made from it shows every object.
func (v viewSharedInformer) GetIndexer() toolscache.Indexer {
	if v.onLeader {
		if err := v.widen(leaderRead); err != nil {
			v.store.stores.fallbacks.logger.Error(err, "A lister on the leader shows only the shard", "type", v.store.form)
		}
	}
	return v.part.GetIndexer()
}

// GetStore implements cache.SharedInformer.
func (v viewSharedInformer) GetStore() toolscache.Store { return v.GetIndexer() }

// liesApartFromParents reports whether the type is in Options.Owns, and yet has a key that follows no For type.
func (s *store) liesApartFromParents() bool {
	for _, parent := range s.stores.kinds {
		if parent.reconciled && s.kind.follows(parent) {
			return false
		}
	}
	return s.kind.owned
}

// inOneReplica is a handler that other replicas do not have, so that its requests for their objects are forwarded.
type inOneReplica struct {
	inner toolscache.ResourceEventHandler
}

func (h inOneReplica) OnAdd(obj any, initial bool) {
	guard.InOneReplica(func() { h.inner.OnAdd(obj, initial) })
}

func (h inOneReplica) OnUpdate(old, obj any) {
	guard.InOneReplica(func() { h.inner.OnUpdate(old, obj) })
}

func (h inOneReplica) OnDelete(obj any) { guard.InOneReplica(func() { h.inner.OnDelete(obj) }) }

func (v viewInformer) RemoveEventHandler(registration toolscache.ResourceEventHandlerRegistration) error {
	v.store.mu.Lock()
	delete(v.store.viewers, registration)
	v.store.mu.Unlock()
	return v.Informer.RemoveEventHandler(registration)
}

// shardHandler passes on only the events of the replica's shard, even if the store holds every object. When the ranges
// change, it generates the additions and evictions that an informer of the shard would.
type shardHandler struct {
	store *store
	inner toolscache.ResourceEventHandler

	mu      sync.Mutex
	objects map[toolscache.ObjectName]viewed
}

type viewed struct {
	obj   client.Object
	shown bool
}

// Other replicas' handlers do not get this event, so requests that it causes for their objects must be forwarded.
func (h *shardHandler) OnAdd(obj any, initial bool) {
	guard.InOneReplica(func() { h.put(obj.(client.Object), initial) })
}

func (h *shardHandler) OnUpdate(_, obj any) { h.OnAdd(obj, false) }

func (h *shardHandler) put(obj client.Object, initial bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	name := toolscache.MetaObjectToName(obj)
	before, now := h.objects[name], viewed{obj, h.store.inShard(obj)}
	h.objects[name] = now
	switch {
	case before.shown && now.shown:
		h.inner.OnUpdate(before.obj, obj)
	case now.shown:
		h.inner.OnAdd(obj, initial)
	case before.shown && h.store.inShard(before.obj):
		h.inner.OnDelete(before.obj) // Its key value has changed.
	case before.shown:
		h.evict(before.obj)
	}
}

func (h *shardHandler) OnDelete(deleted any) {
	name, _ := toolscache.DeletionHandlingObjectToName(deleted) // It has been in a store.
	h.remove(name, func() { h.inner.OnDelete(deleted) })
}

func (h *shardHandler) OnEvict(obj runtime.Object) {
	h.remove(toolscache.MetaObjectToName(obj.(client.Object)), func() { h.evict(obj) })
}

func (h *shardHandler) remove(name toolscache.ObjectName, tell func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.objects[name].shown {
		guard.InOneReplica(tell)
	}
	delete(h.objects, name)
}

func (h *shardHandler) evict(obj runtime.Object) {
	if evictions, ok := h.inner.(informer.EvictionHandler); ok {
		evictions.OnEvict(obj)
	}
}

// reshard shows the objects of gained ranges, and evicts those of lost ones.
func (h *shardHandler) reshard() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for name, v := range h.objects {
		if h.store.inShard(v.obj) == v.shown {
			continue
		}
		h.objects[name] = viewed{v.obj, !v.shown}
		if v.shown {
			h.evict(v.obj)
		} else {
			h.inner.OnAdd(v.obj, false)
		}
	}
}
