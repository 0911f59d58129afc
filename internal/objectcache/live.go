package objectcache

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validate/content"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/internal/stream/source"
)

// placed is an object as the cache would hold it, and its point. The object is nil if there is none.
type placed struct {
	object client.Object
	point  uint64
}

// getLive reads one object from the API server, through the selectors and the transform of the informer that would hold
// it. If the cache's requests bypass Transport that cannot be done, and it starts to cache the type in full instead.
func (r *read) getLive(
	ctx context.Context, name toolscache.ObjectName, example client.Object,
) (found placed, answered bool, err error) {
	s := r.Store
	if name.Name == "" || s.Kind.Namespaced && name.Namespace == "" ||
		len(content.IsPathSegmentName(name.Name))+len(content.IsPathSegmentName(name.Namespace)) > 0 {
		return found, true, nil // No object has such a name, and client-go would refuse to ask.
	}
	if err := s.cache.fallbacks.note(s.form, s.Kind, toLive, getElsewhere); err != nil {
		return found, false, err
	}
	for _, p := range s.partsIn(name.Namespace) {
		item, err := p.fetch(ctx, name, example)
		switch {
		case errors.Is(err, source.ErrNotByName):
			return found, false, s.widen(getTooCostly)
		case err != nil:
			return found, false, fmt.Errorf("reading %s %s from the API server: %w", s.form, name, err)
		case item.Object == nil:
			continue
		}
		transformed, err := p.Feed.Transformed(ctx, item.Object, r.unlessStalled(stallWait))
		if err != nil {
			return found, false, err
		}
		if reflect.TypeOf(transformed) != reflect.TypeOf(example) {
			return found, false, fmt.Errorf("the cache's transform turned a %T into a %T", example, transformed)
		}
		transformed.GetObjectKind().SetGroupVersionKind(s.gvk)
		return placed{transformed.(client.Object), item.Point}, true, nil
	}
	return found, true, nil
}

// fetch prefers a GET, since a consistent list waits for the server's cache. A list by name is still needed to apply
// selectors, and for a program that may list and watch but not get.
func (p *part) fetch(ctx context.Context, name toolscache.ObjectName, example client.Object) (source.Item, error) {
	if selected := p.selection.Load(); selected != nil && !p.store.mayNotGet.Load() {
		obj := blankLike(example)
		switch err := p.store.cache.server.Get(ctx, name.AsNamespacedName(), obj); {
		case apierrors.IsNotFound(err):
			return source.Item{}, nil
		case apierrors.IsForbidden(err):
			p.store.mayNotGet.Store(true)
		case err != nil:
			return source.Item{}, err
		case *selected == selection{} || *selected == selection{namespace: name.Namespace}:
			return p.Feed.Source.Locate(obj)
		}
	}
	return p.Feed.Source.ByName(ctx, name, 0)
}
