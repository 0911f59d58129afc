package coordinator

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/internal/stream/mirror"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// QueueItem is the name of an object, in one of the forms that controllers put in their queues.
// A string is "namespace/name", or "name" for a cluster-scoped object.
type QueueItem interface {
	string | cache.ObjectName | types.NamespacedName
}

// Queue is a work queue whose Get returns only the objects that this replica owns. An object's range is not handed over
// between Get and Done. When a range is gained, its objects are added to the queue. When a range is lost, its unserved
// requests are forwarded to the next owner, with their delays.
type Queue[T comparable] struct {
	workqueue.TypedRateLimitingInterface[T]
	guard *guard.Guard[T]
}

// GuardQueue wraps a controller's queue. Use only the result from then on. The items name objects of the informer,
// which must be sharded by the Coordinator's key and hash, or not at all. Otherwise Run fails.
//
// The name identifies the queue across replicas. A replica that lacks a queue which another has gets no share. Nor does
// a replica get a share before a worker has called Get.
//
// An item for another replica's object is forwarded to it through a Lease. To spare that for the handlers of informers
// that are not sharded, see InEveryReplica.
func GuardQueue[T QueueItem](
	c *Coordinator, name string, objects cache.SharedInformer, queue workqueue.TypedRateLimitingInterface[T],
) *Queue[T] {
	return GuardQueueWith(c, name, objects, queue, NamedItems[T]())
}

// QueueOptions describes the items of a queue. NameOf and ItemOf are required.
type QueueOptions[T comparable] struct {
	// NameOf says which object an item is about, and so which replica owns it. ItemOf is its inverse. It is needed
	// because only the object's name is sent when an item is forwarded to another replica.
	NameOf func(T) cache.ObjectName
	ItemOf func(cache.ObjectName) T
	// Wanted, if set, says which objects of a gained range are added to the queue. By default all are.
	Wanted func(metav1.Object) bool
	// OnRelease, if set, should drop what the controller remembers about an item whose range was lost, such as its
	// expectations. It is called after the last work in the range, while the objects are still cached. The next
	// owner waits for it.
	OnRelease func(T)
}

// NamedItems returns the options that GuardQueue uses.
func NamedItems[T QueueItem]() QueueOptions[T] {
	return QueueOptions[T]{NameOf: nameOf[T], ItemOf: itemOf[T]}
}

// GuardQueueWith is GuardQueue with options, for items of any type.
func GuardQueueWith[T comparable](
	c *Coordinator,
	name string,
	objects cache.SharedInformer,
	queue workqueue.TypedRateLimitingInterface[T],
	options QueueOptions[T],
) *Queue[T] {
	// Only the store of a sharded informer knows its objects' points, which a transform may have made unreadable.
	var stored guard.Objects = wholeStore{objects.GetStore(), &c.locator}
	sharded, isSharded := objects.GetStore().(*mirror.Store)
	if isSharded {
		stored = sharded
		c.requireKey(name, sharded.Locator())
	}
	wanted := func(obj metav1.Object) bool { return options.Wanted == nil || options.Wanted(obj) }
	itemsIn := func(ranges shard.Set) (items []T) {
		for obj := range stored.In(ranges) {
			if wanted(obj) {
				items = append(items, options.ItemOf(cache.MetaObjectToName(obj)))
			}
		}
		return items
	}
	var g *guard.Guard[T]
	gained := func(gain guard.Gain) {
		for _, item := range itemsIn(gain.Ranges) {
			g.Add(item, guard.Request{}, guard.Origin{Shared: true, Initial: true})
		}
	}
	config := guard.Config[T]{
		Name: name, Duty: name, Locator: c.locator, Objects: stored, NameOf: options.NameOf, ItemOf: options.ItemOf,
		Enqueue: guard.EnqueueTo(queue), Forget: queue.Forget, Gained: gained,
		ComesAgain: func(name cache.ObjectName) bool {
			obj, found, _ := objects.GetStore().GetByKey(name.String())
			return found && wanted(obj.(metav1.Object))
		},
		Released: func(ranges shard.Set, unserved []T) {
			for item := range sets.New(itemsIn(ranges)...).Insert(unserved...) {
				queue.Forget(item)
				if options.OnRelease != nil {
					options.OnRelease(item)
				}
			}
		},
	}
	if isSharded {
		config.Scope = sharded.Selectors
		config.Others = func() (all []guard.Cached) {
			for _, sibling := range sharded.Siblings() {
				all = append(all, guard.Cached{Objects: sibling, Locator: sibling.Locator()})
			}
			return all
		}
	}
	g = guard.New(c.guards, config)
	gained(guard.Gain{Ranges: g.Join()})
	if _, byName := c.locator.PointOfName("", ""); !byName && !isSharded {
		addDeletions(objects, g, c.locator, wanted, options.ItemOf)
	}
	return &Queue[T]{guard.Queue[T]{TypedRateLimitingInterface: queue, Guard: g}, g}
}

// InEveryReplica returns the queue for event handlers that get the same events in every replica, such as those of an
// informer that is not sharded. Items that are added through it are not forwarded, because their owner adds them too.
func (q *Queue[T]) InEveryReplica() workqueue.TypedRateLimitingInterface[T] {
	shared := q.TypedRateLimitingInterface.(guard.Queue[T])
	shared.Origin.Shared = true
	return shared
}

// Context returns the context in which to work on an item from Get. It carries the fencing token, and lasts until ctx
// ends or the replica stops owning the object, even after Done. With Balancing it may also end when a nearby range is
// lost, and the object is then enqueued again.
func (q *Queue[T]) Context(ctx context.Context, item T) context.Context {
	ctx, _, _ = q.guard.Context(ctx, item)
	return ctx
}

func nameOf[T QueueItem](item T) cache.ObjectName {
	switch item := any(item).(type) {
	case cache.ObjectName:
		return item
	case types.NamespacedName:
		return cache.NamespacedNameAsObjectName(item)
	default:
		name, err := cache.ParseObjectName(item.(string))
		if err != nil {
			return cache.NewObjectName("", item.(string)) // It names no object, and still has one owner.
		}
		return name
	}
}

func itemOf[T QueueItem](name cache.ObjectName) (item T) {
	switch item := any(&item).(type) {
	case *cache.ObjectName:
		*item = name
	case *types.NamespacedName:
		*item = name.AsNamespacedName()
	case *string:
		*item = name.String()
	}
	return item
}
