package sharded

import (
	"context"
	"testing"

	corev1 "k8s.io/api/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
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
		"a declared source": {ofSource(WithinShard(&handler.EnqueueRequestForObject{})), true, true},
	} {
		if isSource, withinShard := describeHandler(tc.handler); isSource != tc.isSource || withinShard != tc.withinShard {
			t.Errorf("%s: got %v and %v", name, isSource, withinShard)
		}
	}
}

func TestPredicatesOfForAreFound(t *testing.T) {
	never := predicate.Funcs{CreateFunc: func(event.CreateEvent) bool { return false }}
	found, err := predicatesOf([]builder.ForOption{builder.OnlyMetadata, builder.WithPredicates(never)})
	if err != nil || len(found) != 1 || found[0].Create(event.CreateEvent{Object: &corev1.Pod{}}) {
		t.Errorf("got %v, %v", found, err)
	}
}
