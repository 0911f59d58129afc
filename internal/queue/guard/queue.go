package guard

import (
	"time"

	"k8s.io/client-go/util/workqueue"
)

// Queue is a client-go work queue behind a Guard.
type Queue[T comparable] struct {
	workqueue.TypedRateLimitingInterface[T]
	Guard *Guard[T]
}

// Add implements workqueue.TypedInterface.
func (q Queue[T]) Add(item T) {
	if q.Guard.Accept(item) {
		q.TypedRateLimitingInterface.Add(item)
	}
}

// AddAfter implements workqueue.TypedDelayingInterface.
func (q Queue[T]) AddAfter(item T, delay time.Duration) {
	if q.Guard.Accept(item) {
		q.TypedRateLimitingInterface.AddAfter(item, delay)
	}
}

// AddRateLimited implements workqueue.TypedRateLimitingInterface.
func (q Queue[T]) AddRateLimited(item T) {
	if q.Guard.Accept(item) {
		q.TypedRateLimitingInterface.AddRateLimited(item)
	} else {
		q.Forget(item)
	}
}

// Get returns the next item that is admitted.
func (q Queue[T]) Get() (item T, shutdown bool) {
	q.Guard.NoteWorker()
	for {
		item, shutdown = q.TypedRateLimitingInterface.Get()
		if shutdown || q.AdmitOrDrop(item) {
			return item, shutdown
		}
	}
}

// AdmitOrDrop is for an item that was taken from the inner queue. If it is not admitted, it is marked as done there.
func (q Queue[T]) AdmitOrDrop(item T) bool {
	if q.Guard.Admit(item) {
		return true
	}
	q.Forget(item) // Should the object come back, it starts without its old back-off.
	q.TypedRateLimitingInterface.Done(item)
	return false
}

// Done implements workqueue.TypedInterface. The item's range may change hands once it is called.
func (q Queue[T]) Done(item T) {
	q.Guard.Done(item)
	q.TypedRateLimitingInterface.Done(item)
}

// ShutDown implements workqueue.TypedInterface.
func (q Queue[T]) ShutDown() {
	q.Guard.Close()
	q.TypedRateLimitingInterface.ShutDown()
}

// ShutDownWithDrain implements workqueue.TypedInterface.
func (q Queue[T]) ShutDownWithDrain() {
	q.TypedRateLimitingInterface.ShutDownWithDrain()
	q.Guard.Close()
}
