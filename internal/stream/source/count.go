package source

import (
	"cmp"
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/tools/pager"
)

// Count calls add for each object of all shards, with its point and its namespace, or its name if it has none. It lists
// only their metadata, through a client of the same resource and namespace, with the selectors of options.
func (s *Source) Count(
	ctx context.Context, client metadata.ResourceInterface, options metav1.ListOptions, add func(uint64, string),
) error {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return client.List(ctx, options)
	})
	pages.PageBufferSize = 0 // The process may be short of memory.
	return pages.EachListItem(ctx, options, func(obj runtime.Object) error {
		item, err := s.Locate(obj)
		if err == nil {
			add(item.Point, cmp.Or(item.Name.Namespace, item.Name.Name))
		}
		return err
	})
}
