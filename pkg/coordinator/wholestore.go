package coordinator

import (
	"iter"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// wholeStore is the guard.Objects of a stock informer, whose points are computed when they are needed.
type wholeStore struct {
	store   cache.Store
	locator *shard.Locator
}

func (s wholeStore) Point(name cache.ObjectName) (point uint64, found bool) {
	obj, found, _ := s.store.GetByKey(name.String())
	if !found {
		return 0, false
	}
	point, err := s.locator.Point(obj.(metav1.Object))
	return point, err == nil
}

func (s wholeStore) In(ranges shard.Set) iter.Seq2[metav1.Object, uint64] {
	return func(yield func(metav1.Object, uint64) bool) {
		if ranges.IsEmpty() {
			return
		}
		for _, stored := range s.store.List() {
			obj := stored.(metav1.Object)
			point, err := s.locator.Point(obj)
			if err == nil && ranges.Contains(point) && !yield(obj, point) {
				return
			}
		}
	}
}

// addDeletions enqueues each object that a stock informer deletes, at its last point. If that does not follow from the
// name, it is known only from the event.
func addDeletions[T comparable](
	objects cache.SharedInformer, g *guard.Guard[T], locator shard.Locator,
	wanted func(metav1.Object) bool, itemOf func(cache.ObjectName) T,
) {
	_, err := objects.AddEventHandlerWithResyncPeriod(cache.ResourceEventHandlerFuncs{DeleteFunc: func(deleted any) {
		if tombstone, ok := deleted.(cache.DeletedFinalStateUnknown); ok {
			deleted = tombstone.Obj
		}
		obj := deleted.(metav1.Object)
		if point, err := locator.Point(obj); err == nil && wanted(obj) {
			g.Add(itemOf(cache.MetaObjectToName(obj)), guard.Request{}, guard.Origin{
				Shared: true, Place: func(cache.ObjectName) (uint64, bool) { return point, true },
			})
		}
	}}, 0)
	if err != nil {
		utilruntime.HandleError(err) // The informer has stopped, so it will report no deletion to anyone.
	}
}
