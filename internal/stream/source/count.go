package source

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/tools/pager"
)

// Count adds the number of objects of all shards at each point to counts. It lists only their metadata, through a
// client of the same resource and namespace, with the selectors of options.
func (s *Source) Count(
	ctx context.Context, client metadata.ResourceInterface, options metav1.ListOptions, counts map[uint64]float64,
) error {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return client.List(ctx, options)
	})
	return pages.EachListItem(ctx, options, func(obj runtime.Object) error {
		item, err := s.Locate(obj)
		counts[item.Point]++
		return err
	})
}
