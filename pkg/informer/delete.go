package informer

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/kubeshard/kubeshard/internal/stream/source"
)

// DeleteFunc deletes one object, and must pass the options on.
type DeleteFunc func(ctx context.Context, namespace, name string, options metav1.DeleteOptions) error

// DeleteCollection deletes the objects of config that lie in the Shard's ranges, and returns their number.
//
// It never sends DELETECOLLECTION: a stock server with the gate off would ignore the selector and
// delete everything. Each object is deleted by name, on condition that it has not changed since
// it was listed, so one that was replaced or has moved to another shard is left alone.
func DeleteCollection(
	ctx context.Context, s *Shard, config Config, options metav1.DeleteOptions, remove DeleteFunc,
) (int, error) {
	from, err := s.source(config)
	if err != nil {
		return 0, err
	}
	deleted := map[string]bool{} // An object with finalizers is listed again after its deletion.
	err = retry.RetryOnConflict(retry.DefaultRetry, func() error {
		ranges := s.Ranges()
		if ranges.IsEmpty() {
			return nil
		}
		// Deleting between pages could outlast the continue token.
		var targets []metav1.ObjectMeta
		var points []uint64
		if err := from.List(ctx, ranges, source.PageSize, func(page source.Page) error {
			for _, item := range page.Items {
				obj := item.Object.(metav1.Object)
				targets = append(targets, metav1.ObjectMeta{
					Namespace:       item.Name.Namespace,
					Name:            item.Name.Name,
					UID:             obj.GetUID(),
					ResourceVersion: obj.GetResourceVersion(),
				})
				points = append(points, item.Point)
			}
			return nil
		}); err != nil {
			return err
		}
		var conflict error
		for i, target := range targets {
			id := target.Namespace + "/" + target.Name + "/" + string(target.UID)
			if deleted[id] || !s.Ranges().Contains(points[i]) {
				continue
			}
			options.Preconditions = &metav1.Preconditions{UID: &target.UID, ResourceVersion: &target.ResourceVersion}
			switch err := remove(ctx, target.Namespace, target.Name, options); {
			case err == nil:
				deleted[id] = true
			case apierrors.IsConflict(err):
				conflict = err
			case !apierrors.IsNotFound(err):
				return err
			}
		}
		return conflict
	})
	if err != nil {
		err = fmt.Errorf("deleting the shard of %s: %w", config.Resource.GroupResource(), err)
	}
	return len(deleted), err
}
