package informer

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/relay"
)

// EvictionHandler is an event handler that also wants to know when an object's range is lost.
// The object still exists, and is another replica's now: release local state, and touch nothing external.
type EvictionHandler interface {
	cache.ResourceEventHandler
	OnEvict(obj runtime.Object)
}

// HandlerFuncs is an EvictionHandler made of functions. Each may be nil.
type HandlerFuncs struct {
	cache.ResourceEventHandlerFuncs
	EvictFunc func(obj runtime.Object)
}

// OnEvict implements EvictionHandler.
func (h HandlerFuncs) OnEvict(obj runtime.Object) {
	if h.EvictFunc != nil {
		h.EvictFunc(obj)
	}
}

// removalSorter routes Deleted events: deletions go to OnDelete, and evictions to OnEvict. It unpacks the events that
// were carried past the store. Markers are only noted.
type removalSorter struct {
	cache.ResourceEventHandler
	// missed counts the markers that were sent before the handler was added. latest is the last that it has passed.
	missed uint64
	latest atomic.Uint64
	// passing holds the objects that the handler has been given, and the store has not.
	passing map[cache.ObjectName]runtime.Object
}

// onPassing keeps a handler's events in order even if it was added in the middle of the object's life.
func (h *removalSorter) onPassing(event *relay.Passing) {
	name := cache.MetaObjectToName(event.Object.(metav1.Object))
	previous, given := h.passing[name]
	if event.Removed {
		delete(h.passing, name)
		if given {
			h.OnDelete(event.Object)
		}
		return
	}
	h.passing[name] = event.Object
	if given {
		h.OnUpdate(previous, event.Object)
	} else {
		h.OnAdd(event.Object, false)
	}
}

func (h *removalSorter) OnDelete(obj any) {
	if event, ok := obj.(*relay.Passing); ok {
		h.onPassing(event)
		return
	}
	removal := relay.Deleted
	accessor, ok := obj.(metav1.Object)
	if ok {
		removal = relay.RemovalOf(accessor)
	}
	switch removal {
	case relay.Deleted:
		h.ResourceEventHandler.OnDelete(obj)
	case relay.Vanished:
		h.ResourceEventHandler.OnDelete(cache.DeletedFinalStateUnknown{
			Key: cache.MetaObjectToName(accessor).String(), Obj: obj,
		})
	case relay.Evicted:
		if handler, ok := h.ResourceEventHandler.(EvictionHandler); ok {
			handler.OnEvict(obj.(runtime.Object))
		}
	case relay.Marker:
		h.latest.Store(uint64(accessor.GetGeneration()))
	}
}

// AddEventHandler implements cache.SharedInformer.
func (i *Informer) AddEventHandler(handler cache.ResourceEventHandler) (cache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, cache.HandlerOptions{})
}

// AddEventHandlerWithResyncPeriod implements cache.SharedInformer.
func (i *Informer) AddEventHandlerWithResyncPeriod(
	handler cache.ResourceEventHandler, period time.Duration,
) (cache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, cache.HandlerOptions{ResyncPeriod: &period})
}

// AddEventHandlerWithOptions implements cache.SharedInformer.
func (i *Informer) AddEventHandlerWithOptions(
	handler cache.ResourceEventHandler, options cache.HandlerOptions,
) (cache.ResourceEventHandlerRegistration, error) {
	sorter := &removalSorter{ResourceEventHandler: handler, passing: map[cache.ObjectName]runtime.Object{}}
	registration, err := i.SharedIndexInformer.AddEventHandlerWithOptions(sorter, options)
	if err != nil {
		return nil, err
	}
	i.handlers.add(registration, sorter, i.lw.feed.Markers())
	return registration, nil
}

// RemoveEventHandler implements cache.SharedInformer.
func (i *Informer) RemoveEventHandler(registration cache.ResourceEventHandlerRegistration) error {
	i.handlers.remove(registration)
	return i.SharedIndexInformer.RemoveEventHandler(registration)
}

// awaitHandlers returns once every handler has passed a new marker, or the informer has stopped.
func (i *Informer) awaitHandlers(ctx context.Context) error {
	if !i.HasSynced() {
		return nil // Its first list may never succeed, and it has reported no deletion.
	}
	if err := i.lw.feed.Flush(ctx); err != nil {
		return err
	}
	marker := i.progress.latest.Load()
	return wait.PollUntilContextCancel(ctx, 10*time.Millisecond, true, func(context.Context) (bool, error) {
		return i.handlers.havePassed(marker) || i.IsStopped(), nil
	})
}

// handlerSet is the program's event handlers of one informer.
type handlerSet struct {
	mu      sync.Mutex
	sorters map[cache.ResourceEventHandlerRegistration]*removalSorter
}

func newHandlerSet() *handlerSet {
	return &handlerSet{sorters: map[cache.ResourceEventHandlerRegistration]*removalSorter{}}
}

func (s *handlerSet) add(registration cache.ResourceEventHandlerRegistration, sorter *removalSorter, missed uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sorter.missed = missed
	s.sorters[registration] = sorter
}

func (s *handlerSet) remove(registration cache.ResourceEventHandlerRegistration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sorters, registration)
}

func (s *handlerSet) havePassed(marker uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, h := range s.sorters {
		if max(h.missed, h.latest.Load()) < marker {
			return false
		}
	}
	return true
}
