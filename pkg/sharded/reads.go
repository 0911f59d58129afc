package sharded

import (
	"context"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// reader is the cache behind the manager's client. It answers as a cache of every object would.
//
// It reads the cache first, so that errors are controller-runtime's own. It returns that answer if, both before and
// after the read, the store was up to date wherever in the hash space a matching object could lie. Otherwise it waits
// for the store to catch up, or falls back to a live read or a whole cache.
type reader struct {
	cache.Cache
	stores *stores
}

// neededBy returns the epoch as of which a read must be fresh. A read without a reconcile's context could be on behalf
// of any reconcile, so it needs the latest.
func (r reader) neededBy(scope *scope) epoch {
	if scope == nil {
		return r.stores.epoch()
	}
	return scope.gained
}

func refreshWhole(ctx context.Context, s *store, needed epoch) error {
	for !s.fresh.Load().covers(anywhere, needed) {
		if err := s.refresh(ctx, needed); err != nil {
			return err
		}
	}
	return nil
}

// Get implements client.Reader.
func (r reader) Get(ctx context.Context, key client.ObjectKey, obj client.Object, options ...client.GetOption) error {
	s, err := r.stores.of(obj)
	if err != nil {
		return err
	}
	scope := r.stores.scopeOf(ctx)
	needed := r.neededBy(scope)
	if s.kind == nil {
		if err := refreshWhole(ctx, s, needed); err != nil {
			return err
		}
		return r.Cache.Get(ctx, key, obj, options...)
	}
	if !s.kind.namespaced {
		key.Namespace = ""
	}
	for {
		fresh := s.fresh.Load()
		found := blankLike(obj) // obj must stay as it is if the true answer is NotFound.
		err := r.Cache.Get(ctx, key, found, options...)
		if apierrors.IsNotFound(err) {
			found = nil
		} else if err != nil {
			return err
		}
		where := regionOfGet(ctx, s.kind, scope, key, found)
		switch {
		case s.fresh.Load() != fresh:
			continue
		case fresh.covers(where, needed):
			return r.answer(s, scope, key, found, obj)
		case ctx.Err() != nil:
			return ctx.Err() // Do not fall back for a cancelled reconcile, whose range may just have been lost.
		case s.whole.Load() || fresh.covers(where, 0):
			err = s.refresh(ctx, needed)
		default:
			var answered bool
			found, answered, err = getLive(ctx, s, key)
			if answered {
				return r.answer(s, scope, key, found, obj)
			}
		}
		if err != nil {
			return err
		}
	}
}

// regionOfGet returns where the object lies or, if it was not found, where it would lie.
func regionOfGet(ctx context.Context, k *kind, scope *scope, key types.NamespacedName, found client.Object) region {
	if point, known := k.locator.PointOfName(key.Namespace, key.Name); known {
		return at(point)
	}
	if scope.isOf(k, key) || scope.declaresChildren(ctx, k) && found == nil {
		return at(scope.point)
	}
	if found != nil {
		if point, err := k.locator.Point(found); err == nil {
			return at(point)
		}
	}
	return anywhere
}

func (r reader) answer(s *store, scope *scope, key types.NamespacedName, found, out client.Object) error {
	if found != nil && scope.isOf(s.kind, key) {
		// Under the UID key, the name may by now be that of a new object. That gets a reconcile of its own: even if it
		// is this replica's now, its range could move without waiting for this one.
		point, _ := s.kind.locator.Point(found)
		if point == scope.point || s.kind.locator.Key() != shard.UID && r.stores.guards.Owns(point) {
			scope.noteUID(found.GetUID())
		} else {
			found = nil
		}
	}
	if found == nil {
		return notFound(s, key)
	}
	assign(out, found)
	return nil
}

// notFound is the error of controller-runtime's cache, which names the kind and not the resource.
func notFound(s *store, key types.NamespacedName) error {
	return apierrors.NewNotFound(schema.GroupResource{Group: s.gvk.Group, Resource: s.gvk.Kind}, key.Name)
}

// List implements client.Reader.
func (r reader) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	s, err := r.stores.of(list)
	if err != nil {
		return err
	}
	scope := r.stores.scopeOf(ctx)
	needed := r.neededBy(scope)
	if s.kind == nil {
		if err := refreshWhole(ctx, s, needed); err != nil {
			return err
		}
		return r.Cache.List(ctx, list, options...)
	}
	where := regionOfList(ctx, s, scope, new(client.ListOptions).ApplyOptions(options))
	for {
		fresh := s.fresh.Load()
		err := r.Cache.List(ctx, list, options...)
		switch {
		case err != nil:
		case s.fresh.Load() != fresh:
		case fresh.covers(where, needed):
			return nil
		case ctx.Err() != nil:
			err = ctx.Err()
		case s.whole.Load() || fresh.covers(where, 0):
			err = s.refresh(ctx, needed)
		case scope == nil:
			err = s.widen(listOutsideReconcile)
		default:
			err = s.widen(listInReconcile)
		}
		if err != nil {
			return err
		}
	}
}

func regionOfList(ctx context.Context, s *store, scope *scope, options *client.ListOptions) region {
	locator := s.kind.locator
	// The namespace and label selector may determine the key value. If so, an example object that has only those has
	// the same point as every match. A value that ends in a slash is a namespaced name that still lacks the name.
	example := &metav1.ObjectMeta{Namespace: options.Namespace, Labels: map[string]string{}}
	if options.LabelSelector != nil {
		requirements, _ := options.LabelSelector.Requirements()
		for _, requirement := range requirements {
			example.Labels[requirement.Key()], _ = options.LabelSelector.RequiresExactMatch(requirement.Key())
		}
	}
	if value, _ := locator.Value(example); value != "" && !strings.HasSuffix(value, "/") {
		point, _ := locator.Point(example)
		return at(point)
	}
	if scope == nil {
		return anywhere
	}
	if scope.declaresChildren(ctx, s.kind) {
		return at(scope.point)
	}
	return s.indexes.regionOf(s, scope, options)
}
