package clientgo

import (
	"context"

	"k8s.io/client-go/util/workqueue"

	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Queue is a work queue whose Get returns only the objects that this replica owns. An object is not handed over between
// Get and Done. An item for another replica's object is forwarded to it through a Lease.
type Queue[T comparable] struct {
	workqueue.TypedRateLimitingInterface[T]
	guard *guard.Guard[T]
}

// Guard wraps a controller's queue. The workers must use the result. Event handlers may go on adding to the queue
// itself, but only an item that was added through the result keeps its delay at a handoff.
//
// The name identifies the queue across replicas. A replica gets a share once a worker of each queue has called Get.
func Guard[T coordinator.QueueItem](r *Replica, name string, queue workqueue.TypedRateLimitingInterface[T]) *Queue[T] {
	items := coordinator.NamedItems[T]()
	g := guard.New(r.caches.guards, guard.Config[T]{
		Name: name, Duty: name, Scope: r.caches.scope, PointOf: pointOf, NameOf: items.NameOf, ItemOf: items.ItemOf,
		Enqueue: guard.EnqueueTo(queue), Forget: queue.Forget,
		Gained: func(guard.Gain) {}, Released: func(shard.Set, []T) {}, // The informers tell the handlers.
	})
	g.Join()
	r.hasQueue.Store(true)
	return &Queue[T]{guard.Queue[T]{TypedRateLimitingInterface: queue, Guard: g}, g}
}

// Context returns a context for the work on an item from Get, which lasts while the replica owns the object. It carries
// the fencing token, and ends if the work holds up a handoff for longer than DrainTimeout.
func (q *Queue[T]) Context(ctx context.Context, item T) context.Context {
	ctx, _, _ = q.guard.Context(ctx, item)
	return ctx
}
