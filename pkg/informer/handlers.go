package informer

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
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

// removalSorter routes Deleted events: deletions go to OnDelete, evictions to OnEvict, and markers nowhere.
type removalSorter struct{ cache.ResourceEventHandler }

func (h removalSorter) OnDelete(obj any) {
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
	return i.SharedIndexInformer.AddEventHandlerWithOptions(removalSorter{handler}, options)
}
