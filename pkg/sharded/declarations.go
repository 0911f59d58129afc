package sharded

import (
	"context"

	"sigs.k8s.io/controller-runtime/pkg/handler"

	"github.com/kubeshard/kubeshard/internal/objectcache"
)

// ShardOnly limits the reads of sharded types that are made with the returned context to this replica's own objects,
// through the manager's client or its cache. They then cost nothing, and another replica's object is NotFound. Given to
// GetInformer, it limits that informer's handlers and its indexer in the same way.
//
// If replicas own namespaces, it has no effect in the handler of a builder's watch, unless that is WithinShard. Other
// replicas rely on that handler to find their objects too.
func ShardOnly(ctx context.Context) context.Context { return objectcache.ShardOnly(ctx) }

// OwnChildren declares that reads made with the returned context are looking only for the reconciled object's own
// children: objects whose controller it is. A Get that finds nothing, and a List by label, are then answered from the
// shard with no fallback. Pass it to single reads, or replace Reconcile's context with it.
//
// It affects only the types in Options.Owns or, if the options list none, all namespaced ones. If such a read was meant
// to find anything else, such as an orphan to adopt, the read may miss it.
func OwnChildren(ctx context.Context) context.Context { return objectcache.OwnChildren(ctx) }

// WithinShard declares that each event reaches the replica that owns the objects which the handler enqueues for it.
// That is so if the handler enqueues the event's own object, or the controller of an object in Options.Owns, or under
// the Namespace key anything in the same namespace. It is also so for a type that is not sharded, and for a channel
// that gets the same events in every replica.
//
// The watched type then stays sharded, unless Owns would cache it whole too, and requests for other replicas' objects
// are not forwarded. Without it, a watch of a listed type caches that type whole. If replicas own namespaces, no watch
// needs it.
func WithinShard[object any, request comparable](
	h handler.TypedEventHandler[object, request],
) handler.TypedEventHandler[object, request] {
	return withinShard[object, request]{sharedHandler[object, request]{inner: h}}
}

type withinShard[object any, request comparable] struct{ sharedHandler[object, request] }

// StaysWithinShard implements objectcache.WithinShard.
func (withinShard[object, request]) StaysWithinShard() {}
