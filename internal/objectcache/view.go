package objectcache

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// View is what the manager's GetCache returns. For a sharded type it shows only this replica's shard, even if the store
// holds more. It shows every object of other types, and of all types to a runnable that needs leader election.
type View struct{ Reader }

type onLeaderKey struct{}

// OnLeader marks the context of a runnable that runs on the leader alone.
func OnLeader(ctx context.Context) context.Context {
	return context.WithValue(ctx, onLeaderKey{}, true)
}

// shardOnly returns the store of a type if a read must be limited to the shard, and otherwise nil.
func (v View) shardOnly(ctx context.Context, obj runtime.Object) *Store {
	s, err := v.stores.Of(obj)
	if err != nil || s.Kind == nil || ctx.Value(onLeaderKey{}) != nil {
		return nil
	}
	return s
}

// inShard reports whether an object from the store is this replica's.
func (s *Store) inShard(obj runtime.Object) bool {
	point, cached := s.Point(toolscache.MetaObjectToName(obj.(client.Object)))
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.whole || cached && s.ranges.Contains(point)
}

// Get implements client.Reader.
func (v View) Get(ctx context.Context, key client.ObjectKey, obj client.Object, options ...client.GetOption) error {
	s := v.shardOnly(ctx, obj)
	if s == nil {
		return v.Reader.Get(ctx, key, obj, options...)
	}
	found := blankLike(obj)
	if err := v.Cache.Get(ctx, key, found, options...); err != nil {
		return err
	}
	if !s.inShard(found) {
		return notFound(s, key.Name)
	}
	assign(obj, found)
	return nil
}

// List implements client.Reader.
func (v View) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	s := v.shardOnly(ctx, list)
	if s == nil {
		return v.Reader.List(ctx, list, options...)
	}
	if !s.isWhole() {
		if err := v.Cache.List(ctx, list, options...); err != nil || !s.isWhole() {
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
	items = slices.DeleteFunc(items, func(obj runtime.Object) bool { return !s.inShard(obj) })
	if limit := int(new(client.ListOptions).ApplyOptions(options).Limit); limit > 0 {
		items = items[:min(limit, len(items))]
	}
	return meta.SetList(list, items)
}

// GetInformer implements cache.Informers.
func (v View) GetInformer(
	ctx context.Context, obj client.Object, options ...cache.InformerGetOption,
) (cache.Informer, error) {
	inner, err := v.Cache.GetInformer(ctx, obj, options...)
	s, unknown := v.stores.Of(obj)
	if err != nil || unknown != nil {
		return inner, err
	}
	informer := viewInformer{Informer: inner, store: s, onLeader: ctx.Value(onLeaderKey{}) != nil}
	if informer.watch, _ = ctx.Value(watchKey{}).(*Watch); informer.watch == nil {
		s.hasOwnHandlers.Store(true)
	}
	if p, ok := inner.(*part); ok {
		return viewSharedInformer{informer, deeper{p}}, nil
	}
	return informer, nil
}

// GetInformerForKind implements cache.Informers.
func (v View) GetInformerForKind(
	ctx context.Context, gvk schema.GroupVersionKind, options ...cache.InformerGetOption,
) (cache.Informer, error) {
	obj, err := v.stores.scheme.New(gvk)
	if typed, ok := obj.(client.Object); err == nil && ok {
		typed.GetObjectKind().SetGroupVersionKind(gvk)
		return v.GetInformer(ctx, typed, options...)
	}
	return v.Cache.GetInformerForKind(ctx, gvk, options...)
}

// RemoveInformer implements cache.Informers.
func (v View) RemoveInformer(ctx context.Context, obj client.Object) error {
	s, err := v.stores.Of(obj)
	if err != nil {
		return err
	}
	removed := s.partsIn("")
	if err := v.Cache.RemoveInformer(ctx, obj); err != nil {
		return err
	}
	s.removeParts(removed)
	return nil
}

// IndexField implements client.FieldIndexer.
func (v View) IndexField(ctx context.Context, obj client.Object, field string, extract client.IndexerFunc) error {
	s, err := v.stores.Of(obj)
	if err != nil || s.Kind == nil {
		return v.Cache.IndexField(ctx, obj, field, extract)
	}
	extract, accepted := s.indexes.examine(s, obj, field, extract)
	if err := v.Cache.IndexField(ctx, obj, field, extract); err != nil {
		return err
	}
	accepted()
	return nil
}
