package objectcache

import (
	"context"
	"testing"

	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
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

type guardedQueue struct {
	workqueue.TypedRateLimitingInterface[reconcile.Request]
}

func (guardedQueue) IsGuarded() {}

func TestHandlersOfSourcesAreRecognised(t *testing.T) {
	ofSource := func(
		h handler.EventHandler, q workqueue.TypedRateLimitingInterface[reconcile.Request],
	) toolscache.ResourceEventHandler {
		informer := &recordingInformer{}
		if err := (&source.Informer{Informer: informer, Handler: h}).Start(context.Background(), q); err != nil {
			t.Fatal(err)
		}
		return informer.handler
	}
	for name, tc := range map[string]struct {
		handler toolscache.ResourceEventHandler
		want    handlerKind
	}{
		"the program's own": {toolscache.ResourceEventHandlerFuncs{}, handlerKind{}},
		"a source":          {ofSource(&handler.EnqueueRequestForObject{}, nil), handlerKind{isSource: true}},
		"a declared source": {ofSource(declared{}, nil), handlerKind{isSource: true, withinShard: true}},
		"a guarded source":  {ofSource(handler.Funcs{}, guardedQueue{}), handlerKind{isSource: true, isGuarded: true}},
	} {
		if got := describeHandler(tc.handler); got != tc.want {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}
