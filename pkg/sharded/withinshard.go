package sharded

import (
	"context"

	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"

	"github.com/kubeshard/kubeshard/internal/queue/guard"
)

// WithinShard declares that each event reaches the replica that owns the objects which the handler enqueues for it.
// That is so if the handler enqueues the event's own object, or the controller of an object in Options.Owns, or under
// the Namespace key anything in the same namespace. It is also so for a channel that gets the same events in every
// replica.
//
// The watched type then stays sharded, unless Owns would cache it whole too. Requests for other replicas' objects are
// dropped.
// Without it, a watch of a sharded type caches that type whole, and a channel's requests are forwarded.
func WithinShard[object any, request comparable](
	h handler.TypedEventHandler[object, request],
) handler.TypedEventHandler[object, request] {
	return withinShard[object, request]{h}
}

type declaredWithinShard interface{ isWithinShard() }

type withinShard[object any, request comparable] struct {
	handler.TypedEventHandler[object, request]
}

func (withinShard[object, request]) isWithinShard() {}

// Generic is the only kind of event that does not come from an informer.
func (h withinShard[object, request]) Generic(
	ctx context.Context, e event.TypedGenericEvent[object], queue workqueue.TypedRateLimitingInterface[request],
) {
	guard.InEveryReplica(func() { h.TypedEventHandler.Generic(ctx, e, queue) })
}
