package objectcache

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/validate/content"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/internal/stream/holding"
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
	ctx context.Context, name toolscache.ObjectName, where holding.Region, example client.Object,
) (found placed, answered bool, err error) {
	s := r.Store
	if name.Name == "" || s.Kind.Namespaced && name.Namespace == "" ||
		len(content.IsPathSegmentName(name.Name))+len(content.IsPathSegmentName(name.Namespace)) > 0 {
		return found, true, nil // No object has such a name, and client-go would refuse to ask.
	}
	if err := r.beginLive(where, getElsewhere); err != nil {
		return found, false, err
	}
	for _, p := range s.partsIn(name.Namespace) {
		item, err := p.fetch(ctx, name, example)
		switch {
		case errors.Is(err, source.ErrNotByName):
			return found, false, s.borrowAll(getTooCostly)
		case err != nil:
			return found, false, fmt.Errorf("reading %s %s from the API server: %w", s.form, name, err)
		case item.Object == nil:
			continue
		}
		obj, err := r.transformed(ctx, p, item)
		if err == nil && reflect.TypeOf(obj) != reflect.TypeOf(example) {
			err = fmt.Errorf("the cache's transform turned a %T into a %T", example, obj)
		}
		return placed{obj, item.Point}, err == nil, err
	}
	return found, true, nil
}

// beginLive must be called before a live read. If it returns an error, the read is forbidden.
func (r *read) beginLive(where holding.Region, why cause) error {
	if !r.cache.ByNamespace() {
		return r.cache.fallbacks.note(r.form, r.Kind, toLive, why)
	}
	if why = readElsewhere; where == holding.Anywhere {
		why = listAcross
	}
	err := r.cache.fallbacks.note(r.form, r.Kind, toLive, why)
	if err == nil && !where.IsIn(r.holding.State().Own) {
		r.borrow(where)
	}
	return err
}

// transformed returns an object from the server as a part would hold it.
func (r *read) transformed(ctx context.Context, p *part, item source.Item) (client.Object, error) {
	obj, err := p.Feed.Transformed(ctx, item.Object, r.unlessStalled(stallWait))
	if err != nil {
		return nil, err
	}
	obj.GetObjectKind().SetGroupVersionKind(r.gvk)
	return obj.(client.Object), nil
}

// listLive answers a List from the API server, through the selectors, the transform and the index functions of the
// informers. It keeps only the objects that match. The cache must have accepted the options.
func (r *read) listLive(
	ctx context.Context, where holding.Region, list client.ObjectList, options *client.ListOptions,
) error {
	if err := r.beginLive(where, listAcross); err != nil {
		return err
	}
	var items []runtime.Object
	for _, p := range r.partsIn(options.Namespace) {
		indexers := p.Store().GetIndexers()
		err := p.Feed.Source.ListUnsharded(ctx, options.Namespace, func(page source.Page) error {
			for _, item := range page.Items {
				obj, err := r.transformed(ctx, p, item)
				if err != nil {
					return err
				}
				if matched, err := matches(obj, options, indexers); err != nil {
					return err
				} else if matched {
					items = append(items, obj)
				}
				if options.Limit > 0 && int64(len(items)) == options.Limit {
					return errEnough
				}
			}
			return nil
		})
		if errors.Is(err, errEnough) {
			break
		} else if err != nil {
			return fmt.Errorf("listing %s from the API server: %w", r.form, err)
		}
	}
	return meta.SetList(list, items)
}

var errEnough = errors.New("the list has reached its limit")

// matches reports whether controller-runtime's cache would give an object for a List. That cache has an index for each
// field, whose values begin with the object's namespace.
func matches(obj client.Object, options *client.ListOptions, indexers toolscache.Indexers) (bool, error) {
	if options.Namespace != "" && options.Namespace != obj.GetNamespace() ||
		options.LabelSelector != nil && !options.LabelSelector.Matches(labels.Set(obj.GetLabels())) {
		return false, nil
	}
	if options.FieldSelector == nil {
		return true, nil
	}
	for _, requirement := range options.FieldSelector.Requirements() {
		index := indexers["field:"+requirement.Field]
		if index == nil {
			return false, fmt.Errorf("the cache has no index of the field %q", requirement.Field)
		}
		if values, err := index(obj); err != nil || !slices.Contains(values, obj.GetNamespace()+"/"+requirement.Value) {
			return false, err
		}
	}
	return true, nil
}

// fetch prefers a GET, since a consistent list waits for the server's cache. A list by name is still needed to apply
// selectors, and for a program that may list and watch but not get.
func (p *part) fetch(ctx context.Context, name toolscache.ObjectName, example client.Object) (source.Item, error) {
	if selected := p.selection.Load(); selected != nil && !p.store.mayNotGet.Load() {
		obj := blankLike(example)
		switch err := p.store.in.server.Get(ctx, name.AsNamespacedName(), obj); {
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
