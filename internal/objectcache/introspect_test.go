package objectcache

import (
	"context"
	"testing"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

// recordingInformer keeps the handler that a source adds.
type recordingInformer struct {
	cache.Informer
	handler toolscache.ResourceEventHandler
}

func (i *recordingInformer) AddEventHandlerWithOptions(
	h toolscache.ResourceEventHandler, _ toolscache.HandlerOptions,
) (toolscache.ResourceEventHandlerRegistration, error) {
	i.handler = h
	return nil, nil
}

type declared struct{ handler.Funcs }

func (declared) StaysWithinShard() {}

func TestHandlersOfSourcesAreRecognised(t *testing.T) {
	ofSource := func(h handler.EventHandler) toolscache.ResourceEventHandler {
		informer := &recordingInformer{}
		if err := (&source.Informer{Informer: informer, Handler: h}).Start(context.Background(), nil); err != nil {
			t.Fatal(err)
		}
		return informer.handler
	}
	for name, tc := range map[string]struct {
		handler               toolscache.ResourceEventHandler
		isSource, withinShard bool
	}{
		"the program's own": {toolscache.ResourceEventHandlerFuncs{}, false, false},
		"a source":          {ofSource(&handler.EnqueueRequestForObject{}), true, false},
		"a declared source": {ofSource(declared{}), true, true},
	} {
		if isSource, withinShard := describeHandler(tc.handler); isSource != tc.isSource || withinShard != tc.withinShard {
			t.Errorf("%s: got %v and %v", name, isSource, withinShard)
		}
	}
}
