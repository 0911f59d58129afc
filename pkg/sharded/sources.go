package sharded

import (
	"context"
	"fmt"
	"reflect"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/internal/objectcache"
	"github.com/kubeshard/kubeshard/internal/queue/guard"
)

// A queue's Add has no context. So each source, or each event, is handed a copy of the controller's queue that says
// where its requests come from. A request that comes with no such word is forwarded if its object is another replica's.

// sharedHandler is the handler of events that reach the owner of each object that they concern.
type sharedHandler[object any, request comparable] struct {
	inner handler.TypedEventHandler[object, request]
	// watch is nil unless the handler is a builder's.
	watch *objectcache.Watch
}

func (h sharedHandler[object, request]) Create(
	ctx context.Context, e event.TypedCreateEvent[object], q workqueue.TypedRateLimitingInterface[request],
) {
	ctx, q = h.share(ctx, q, e.IsInInitialList, e.Object)
	h.inner.Create(ctx, e, q)
}

func (h sharedHandler[object, request]) Update(
	ctx context.Context, e event.TypedUpdateEvent[object], q workqueue.TypedRateLimitingInterface[request],
) {
	ctx, q = h.share(ctx, q, false, e.ObjectNew, e.ObjectOld)
	h.inner.Update(ctx, e, q)
}

func (h sharedHandler[object, request]) Delete(
	ctx context.Context, e event.TypedDeleteEvent[object], q workqueue.TypedRateLimitingInterface[request],
) {
	ctx, q = h.share(ctx, q, false, e.Object)
	h.inner.Delete(ctx, e, q)
}

func (h sharedHandler[object, request]) Generic(
	ctx context.Context, e event.TypedGenericEvent[object], q workqueue.TypedRateLimitingInterface[request],
) {
	ctx, q = h.share(ctx, q, false, e.Object)
	h.inner.Generic(ctx, e, q)
}

// share returns the context and the queue for one event. Its own object is the first.
func (h sharedHandler[object, request]) share(
	ctx context.Context, q workqueue.TypedRateLimitingInterface[request], initial bool, objects ...object,
) (context.Context, workqueue.TypedRateLimitingInterface[request]) {
	own, isOurs := q.(queue[request])
	if !isOurs || own.settled {
		return ctx, q
	}
	var origin guard.Origin
	if obj, ok := any(objects[0]).(runtime.Object); ok && h.watch != nil {
		if own.event, origin.Initial = h.watch.Hearing(obj), initial; own.event != nil {
			origin.Only = own.event.Only
		}
	}
	var children []metav1.Object
	for _, obj := range objects {
		if child, ok := any(obj).(metav1.Object); ok && own.placesByOwner() {
			children = append(children, child)
		}
	}
	origin.Shared, origin.Place = true, own.placeOfOwners(children)
	own.settled = h.watch != nil
	return own.event.Context(ctx), own.from(func(guard.Request) guard.Origin { return origin })
}

// rawSource hands a source the queue for its kind.
type rawSource struct {
	source.Source
	guarded *guarded[reconcile.Request]
	// late is set for a source that was added after the manager's start, which other replicas may not have.
	late bool
}

// sourceKind returns the name of a source's type if that is one of controller-runtime's, without its type arguments.
func sourceKind(src source.Source) string {
	t := reflect.Indirect(reflect.ValueOf(src))
	if !t.IsValid() || !strings.HasPrefix(t.Type().PkgPath(), "sigs.k8s.io/controller-runtime/") {
		return ""
	}
	name, _, _ := strings.Cut(t.Type().Name(), "[")
	return name
}

func (s rawSource) Start(ctx context.Context, q workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
	own, origin := q.(queue[reconcile.Request]), func(guard.Request) guard.Origin { return guard.Origin{} }
	own.settled = s.late
	kind := sourceKind(s.Source)
	switch {
	case kind == "channel":
		origin = func(guard.Request) guard.Origin { return guard.Origin{Local: true} }
	case kind == "Kind" && s.late:
		ctx = objectcache.WithWatch(ctx, &objectcache.Watch{Late: true, Controller: s.guarded.name})
	case kind == "Kind":
		watch := s.guarded.addWatch(&objectcache.Watch{})
		ctx = objectcache.WithWatch(ctx, watch)
		origin = func(how guard.Request) guard.Origin { return originOfKind(watch, how) }
	}
	if kind != "channel" {
		s.guarded.hasMappedWatch.Store(true)
	}
	return s.Source.Start(ctx, own.from(origin))
}

// originOfKind describes a request of a source.Kind that every replica has.
func originOfKind(watch *objectcache.Watch, how guard.Request) guard.Origin {
	switch {
	case watch.IsRelayed():
		return guard.Origin{}
	case !isOfInitialList(how) || !watch.IsAttached():
		return guard.Origin{Shared: true}
	}
	origin := guard.Origin{Shared: true, Initial: true}
	if e := watch.Hearing(nil); e != nil {
		origin.Only = e.Only
	}
	return origin
}

// WaitForSync implements source.SyncingSource.
func (s rawSource) WaitForSync(ctx context.Context) error {
	if syncing, ok := s.Source.(source.SyncingSource); ok {
		return syncing.WaitForSync(ctx)
	}
	return nil
}

// String is for the controller's log.
func (s rawSource) String() string {
	if described, ok := s.Source.(fmt.Stringer); ok {
		return described.String()
	}
	return fmt.Sprintf("%T", s.Source)
}

// isOfInitialList reads the mark that controller-runtime's handlers put on the requests of an initial list or a resync.
func isOfInitialList(how guard.Request) bool {
	return how.Priority <= handler.LowPriority && how.Delay == 0 && !how.Backoff
}

// builtController is the controller that a Builder returns.
type builtController struct {
	controller.Controller
	guarded *guarded[reconcile.Request]
}

func (c builtController) Watch(src source.Source) error {
	return c.Controller.Watch(rawSource{src, c.guarded, c.guarded.manager.started.Load()})
}
