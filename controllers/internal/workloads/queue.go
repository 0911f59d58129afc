package workloads

import (
	"context"
	"sync"

	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
)

// guard puts a controller's queue behind the coordinator, and tells the controller's client of each sync.
func guard[T comparable](r *Replica, c *client, name string, objects cache.SharedInformer,
	queue *workqueue.TypedRateLimitingInterface[T], options coordinator.QueueOptions[T],
) {
	if r.options.Unguarded {
		return
	}
	*queue = &syncQueue[T]{
		Queue: coordinator.GuardQueueWith(r.group, name, objects, *queue, options),
		ctx:   r.working, fence: c.fence, nameOf: options.NameOf, ends: map[T]func(){},
	}
}

// syncQueue opens a fence for an item's namespace from Get to Done.
type syncQueue[T comparable] struct {
	*coordinator.Queue[T]
	ctx    context.Context
	fence  *fence
	nameOf func(T) cache.ObjectName

	mu   sync.Mutex
	ends map[T]func()
}

func (q *syncQueue[T]) Get() (item T, shutdown bool) {
	item, shutdown = q.Queue.Get()
	if shutdown {
		return item, true
	}
	owned := q.Context(q.ctx, item)
	end := q.fence.open(q.nameOf(item).Namespace, owned, coordinator.UntilHandoff(owned))
	q.mu.Lock()
	defer q.mu.Unlock()
	q.ends[item] = end
	return item, false
}

func (q *syncQueue[T]) Done(item T) {
	q.mu.Lock()
	end := q.ends[item]
	delete(q.ends, item)
	q.mu.Unlock()
	end()
	q.Queue.Done(item)
}
