package objectcache

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// getInShard is get for a read that sees the replica's own objects alone, whatever else the store holds.
func (r *read) getInShard(
	ctx context.Context, name toolscache.ObjectName, example client.Object, options []client.GetOption,
) (placed, error) {
	found, _, err := r.getCached(ctx, name, example, options)
	if !r.holding.State().Own.Contains(found.point) {
		found.object = nil
	}
	return found, err
}

// listInShard is the same for a List.
func (r *read) listInShard(ctx context.Context, list client.ObjectList, options []client.ListOption) error {
	if err := r.in.inner.List(ctx, list, append(slices.Clip(options), client.Limit(0))...); err != nil {
		return err
	}
	items, err := meta.ExtractList(list)
	if err != nil {
		return err
	}
	own := r.holding.State().Own
	items = slices.DeleteFunc(items, func(obj runtime.Object) bool {
		point, cached := r.Point(toolscache.MetaObjectToName(obj.(client.Object)))
		return !cached || !own.Contains(point)
	})
	if limit := int(new(client.ListOptions).ApplyOptions(options).Limit); limit > 0 {
		items = items[:min(limit, len(items))]
	}
	return meta.SetList(list, items)
}
