package guard

import (
	"time"

	"k8s.io/client-go/util/workqueue"
)

// Queue is a client-go work queue behind a Guard. Its copies may differ in their Origin.
type Queue[T comparable] struct {
	workqueue.TypedRateLimitingInterface[T]
	Guard  *Guard[T]
	Origin Origin
}

// EnqueueTo returns the Config.Enqueue for a queue that has no priorities.
func EnqueueTo[T comparable](queue workqueue.TypedRateLimitingInterface[T]) func(T, Request) {
	return func(item T, how Request) {
		switch {
		case how.Backoff:
			queue.AddRateLimited(item)
		case how.Delay > 0:
			queue.AddAfter(item, how.Delay)
		default:
			queue.Add(item)
		}
	}
}

// Add implements workqueue.TypedInterface.
func (q Queue[T]) Add(item T) { q.Guard.Add(item, Request{}, q.Origin) }

// AddAfter implements workqueue.TypedDelayingInterface.
func (q Queue[T]) AddAfter(item T, delay time.Duration) {
	q.Guard.Add(item, Request{Delay: delay}, q.Origin)
}

// AddRateLimited implements workqueue.TypedRateLimitingInterface.
func (q Queue[T]) AddRateLimited(item T) { q.Guard.Add(item, Request{Backoff: true}, q.Origin) }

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
	admitted := q.Guard.Admit(item)
	if !admitted {
		q.TypedRateLimitingInterface.Done(item)
	}
	return admitted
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
