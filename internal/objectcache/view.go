package objectcache

import (
	"context"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// View is a cache as the program is given it. Its Cache is controller-runtime's own.
type View struct{ Reader }

// Start implements cache.Informers. The manager starts its own cache without it.
func (v View) Start(ctx context.Context) error {
	v.in.started.Store(true)
	return v.Cache.Start(ctx)
}

// GetInformer implements cache.Informers.
func (v View) GetInformer(
	ctx context.Context, obj client.Object, options ...cache.InformerGetOption,
) (cache.Informer, error) {
	inner, err := v.Cache.GetInformer(ctx, obj, options...)
	s, unknown := v.in.of(obj)
	if err != nil || unknown != nil {
		return inner, err
	}
	informer := viewInformer{Informer: inner, store: s, shardOnly: isShardOnly(ctx)}
	informer.watch, _ = ctx.Value(watchKey{}).(*Watch)
	if p, ok := inner.(*part); ok {
		return viewSharedInformer{informer, deeper{p}}, nil
	}
	return informer, nil
}

// GetInformerForKind implements cache.Informers.
func (v View) GetInformerForKind(
	ctx context.Context, gvk schema.GroupVersionKind, options ...cache.InformerGetOption,
) (cache.Informer, error) {
	obj, err := v.in.scheme.New(gvk)
	if typed, ok := obj.(client.Object); err == nil && ok {
		typed.GetObjectKind().SetGroupVersionKind(gvk)
		return v.GetInformer(ctx, typed, options...)
	}
	return v.Cache.GetInformerForKind(ctx, gvk, options...)
}

// RemoveInformer implements cache.Informers.
func (v View) RemoveInformer(ctx context.Context, obj client.Object) error {
	s, err := v.in.of(obj)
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
	s, err := v.in.of(obj)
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
