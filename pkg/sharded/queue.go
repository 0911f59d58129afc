package sharded

import (
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"

	"github.com/kubeshard/kubeshard/internal/objectcache"
	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// queue is a controller's queue behind a guard. It is a PriorityQueue even if the inner one is not, so that requests
// arrive with their priorities, as they do in the controller's own wrapper.
type queue[request comparable] struct {
	guard.Queue[request]
	guarded *guarded[request]
	origin  func(guard.Request) guard.Origin
	// settled is set if a handler's declaration cannot change the origin.
	settled bool
	// event is nil unless the queue is for one event of a builder's watch.
	event *objectcache.Event
}

// IsGuarded implements objectcache.GuardedQueue.
func (queue[request]) IsGuarded() {}

// newInnerQueue makes the queue that the controller would have had, and describes it to the guard.
func newInnerQueue[request comparable](
	options controller.TypedOptions[request], name string, limiter workqueue.TypedRateLimiter[request],
) (inner workqueue.TypedRateLimitingInterface[request], config guard.Config[request]) {
	config.Backoff = limiter.When
	switch {
	case options.NewQueue != nil:
		inner, config.Backoff = options.NewQueue(name, limiter), nil // It may have a rate limiter of its own.
	case ptr.Deref(options.UsePriorityQueue, true):
		inner = priorityqueue.New(name, func(o *priorityqueue.Opts[request]) {
			o.RateLimiter, o.Log = limiter, options.Logger.WithValues("controller", name)
		})
	default:
		inner = workqueue.NewTypedRateLimitingQueueWithConfig(limiter,
			workqueue.TypedRateLimitingQueueConfig[request]{Name: name})
	}
	config.Enqueue, config.Forget = guard.EnqueueTo(inner), inner.Forget
	if priorities, ok := inner.(priorityqueue.PriorityQueue[request]); ok {
		config.Merges, config.Enqueue = true, func(item request, how guard.Request) {
			priorities.AddWithOpts(
				priorityqueue.AddOpts{After: how.Delay, RateLimited: how.Backoff, Priority: &how.Priority}, item)
		}
	}
	return inner, config
}

func (q queue[request]) from(origin func(guard.Request) guard.Origin) queue[request] {
	q.origin = origin
	return q
}

func (q queue[request]) add(item request, how guard.Request) {
	if !q.event.IsNew(q.guarded.nameOf(item)) {
		return
	}
	origin := q.origin(how)
	origin.Listed, origin.SharedAt = isOfInitialList(how), q.event.SharedAt()
	q.Guard.Add(item, how, origin)
}

func (q queue[request]) Add(item request)            { q.add(item, guard.Request{}) }
func (q queue[request]) AddRateLimited(item request) { q.add(item, guard.Request{Backoff: true}) }

func (q queue[request]) AddAfter(item request, delay time.Duration) {
	q.add(item, guard.Request{Delay: delay})
}

func (q queue[request]) AddWithOpts(options priorityqueue.AddOpts, items ...request) {
	how := guard.Request{Delay: options.After, Backoff: options.RateLimited, Priority: ptr.Deref(options.Priority, 0)}
	for _, item := range items {
		q.add(item, how)
	}
}

func (q queue[request]) GetWithPriority() (item request, priority int, shutdown bool) {
	priorities, hasPriorities := q.TypedRateLimitingInterface.(priorityqueue.PriorityQueue[request])
	if !hasPriorities {
		item, shutdown = q.Get()
		return item, 0, shutdown
	}
	q.Guard.NoteWorker()
	for {
		item, priority, shutdown = priorities.GetWithPriority()
		if shutdown || q.AdmitOrDrop(item) {
			return item, priority, shutdown
		}
	}
}

// placesByOwner reports whether an owner reference says more about an object's point than its name does.
func (q queue[request]) placesByOwner() bool { return q.guarded.store.Kind.Locator.Key() == shard.UID }

// placeOfOwners returns a guard.Origin.Place that knows the owners of some objects, which may be gone or not yet
// cached.
func (q queue[request]) placeOfOwners(children []metav1.Object) func(toolscache.ObjectName) (uint64, bool) {
	if len(children) == 0 {
		return nil
	}
	kind := q.guarded.store.Kind
	return func(name toolscache.ObjectName) (uint64, bool) {
		for _, child := range children {
			for _, owner := range child.GetOwnerReferences() {
				isOfKind := schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind() == kind.GVK.GroupKind()
				if isOfKind && q.guarded.store.NameOf(child.GetNamespace(), owner.Name) == name {
					point, err := kind.Locator.Point(&metav1.ObjectMeta{UID: owner.UID})
					return point, err == nil
				}
			}
		}
		return 0, false
	}
}
