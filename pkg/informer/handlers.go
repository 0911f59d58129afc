package informer

import (
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"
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
