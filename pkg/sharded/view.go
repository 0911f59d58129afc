package sharded

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// view is what the manager's GetCache returns. For a sharded type it shows only this replica's shard, even if the store
// holds more. It shows every object of other types, and of all types to a runnable that needs leader election.
type view struct {
	reader
	manager *shardedManager
}

type (
	// onLeaderKey marks the context of a runnable that runs on the leader alone.
	onLeaderKey struct{}
	// vouchedKey marks the context of a source from Builder, which has already widened the source's store if needed.
	vouchedKey struct{}
)

// shardOnly returns the store of a type if a read must be limited to the shard, and otherwise nil.
func (v *view) shardOnly(ctx context.Context, obj runtime.Object) *store {
	s, err := v.stores.of(obj)
	if err != nil || s.kind == nil || ctx.Value(onLeaderKey{}) != nil {
		return nil
	}
	return s
}

// inShard reports whether an object from the store is this replica's.
func (s *store) inShard(obj client.Object) bool {
	if !s.whole.Load() {
		return true // The point cannot be computed again if a transform has dropped the hashed field.
	}
	point, err := s.kind.locator.Point(obj)
	return err == nil && s.replicaRanges().Contains(point)
}

// Get implements client.Reader.
func (v *view) Get(ctx context.Context, key client.ObjectKey, obj client.Object, options ...client.GetOption) error {
	s := v.shardOnly(ctx, obj)
	if s == nil {
		return v.reader.Get(ctx, key, obj, options...)
	}
	found := blankLike(obj)
	if err := v.Cache.Get(ctx, key, found, options...); err != nil {
		return err
	}
	if !s.inShard(found) {
		return notFound(s, key)
	}
	assign(obj, found)
	return nil
}

// List implements client.Reader.
func (v *view) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	s := v.shardOnly(ctx, list)
	if s == nil {
		return v.reader.List(ctx, list, options...)
	}
	if !s.whole.Load() {
		if err := v.Cache.List(ctx, list, options...); err != nil || !s.whole.Load() {
			return err
		}
	}
	if err := v.Cache.List(ctx, list, append(slices.Clip(options), client.Limit(0))...); err != nil {
		return err
	}
	items, err := meta.ExtractList(list)
	if err != nil {
		return err
	}
	items = slices.DeleteFunc(items, func(obj runtime.Object) bool { return !s.inShard(obj.(client.Object)) })
	if limit := int(new(client.ListOptions).ApplyOptions(options).Limit); limit > 0 {
		items = items[:min(limit, len(items))]
	}
	return meta.SetList(list, items)
}

// GetInformer implements cache.Informers.
func (v *view) GetInformer(
	ctx context.Context, obj client.Object, options ...cache.InformerGetOption,
) (cache.Informer, error) {
	s, err := v.stores.of(obj)
	if err != nil || s.kind == nil || ctx.Value(vouchedKey{}) != nil {
		return v.Cache.GetInformer(ctx, obj, options...)
	}
	onLeader := ctx.Value(onLeaderKey{}) != nil
	informer, err := v.Cache.GetInformer(ctx, obj, options...)
	if err != nil {
		return nil, err
	}
	return newViewInformer(informer, s, onLeader), nil
}

// GetInformerForKind implements cache.Informers.
func (v *view) GetInformerForKind(
	ctx context.Context, gvk schema.GroupVersionKind, options ...cache.InformerGetOption,
) (cache.Informer, error) {
	obj, err := v.stores.scheme.New(gvk)
	if typed, ok := obj.(client.Object); err == nil && ok && v.stores.kinds[gvk.GroupKind()] != nil {
		return v.GetInformer(ctx, typed, options...)
	}
	return v.Cache.GetInformerForKind(ctx, gvk, options...)
}

// RemoveInformer implements cache.Informers.
func (v *view) RemoveInformer(ctx context.Context, obj client.Object) error {
	s, err := v.stores.of(obj)
	if err != nil {
		return err
	}
	removed := s.currentParts()
	if err := v.Cache.RemoveInformer(ctx, obj); err != nil {
		return err
	}
	s.removeParts(removed)
	return nil
}

// IndexField implements client.FieldIndexer.
func (v *view) IndexField(ctx context.Context, obj client.Object, field string, extract client.IndexerFunc) error {
	s, err := v.stores.of(obj)
	if err != nil || s.kind == nil {
		return v.Cache.IndexField(ctx, obj, field, extract)
	}
	extract, accepted := s.indexes.examine(s, obj, field, extract)
	if err := v.Cache.IndexField(ctx, obj, field, extract); err != nil {
		return err
	}
	accepted()
	return nil
}
