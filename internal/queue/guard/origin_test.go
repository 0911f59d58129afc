package guard

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/cache"
	cachetesting "k8s.io/client-go/tools/cache/testing"
)

// This fails if client-go renames the function that calls event handlers.
func TestOriginOfARequest(t *testing.T) {
	source := cachetesting.NewFakeControllerSource()
	defer source.Shutdown()
	source.Add(&corev1.Pod{})
	informer, inHandler := cache.NewSharedInformer(source, &corev1.Pod{}, 0), make(chan bool, 1)
	if _, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(any) { inHandler <- madeByEveryReplica() },
	}); err != nil {
		t.Fatal(err)
	}
	go informer.RunWithContext(t.Context())
	var declared bool
	InEveryReplica(func() { declared = madeByEveryReplica() })
	InEveryReplica(func() {
		InOneReplica(func() {
			if madeByEveryReplica() {
				t.Error("the outer declaration overrode the inner one")
			}
		})
	})
	if handled := <-inHandler; !handled || !declared || madeByEveryReplica() {
		t.Errorf("in a handler: %v; declared: %v; elsewhere: %v", handled, declared, madeByEveryReplica())
	}
}
