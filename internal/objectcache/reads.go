package objectcache

import (
	"context"
	"errors"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/holding"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Reader is a cache as the program reads it. It answers as a cache of every object would.
//
// It reads the cache first, so that errors are controller-runtime's own. It returns that answer if, throughout the
// read, the store was up to date wherever in the hash space a matching object could lie. Otherwise it waits for the
// store, or falls back: to a live read, or to a loan of more than the shard.
type Reader struct {
	cache.Cache
	in *instance
}

// read is one Get or List.
type read struct {
	*Store
	// scope is nil outside a reconcile.
	scope *scope
	// event is nil outside the handlers of a builder's watches.
	event  *Event
	needed epoch
}

func (s *Store) newRead(ctx context.Context) *read {
	r := &read{Store: s, scope: s.cache.scopeOf(ctx), event: eventOf(ctx), needed: epoch(s.mustCatchUp.Load())}
	if r.scope != nil {
		r.needed = max(r.needed, r.scope.gained)
	} else {
		// It could be on behalf of any reconcile, so it needs the latest epoch.
		r.needed = epoch(s.cache.clock.Load())
	}
	return r
}

// A read that is not part of a reconcile may come from a transform or an index function, and so from the very call that
// an informer is waiting for. After selfWait in one such call, it goes on without that informer. If it can then only
// fail, it waits for stallWait.
const selfWait, stallWait = time.Second, holding.StallLimit

// unlessStalled returns the patience of a read.
func (r *read) unlessStalled(limit time.Duration) feed.Patience {
	if r.scope != nil {
		return nil
	}
	return func(trouble feed.Trouble) bool { return trouble.InProgram < limit }
}

func (r *read) catchUp(ctx context.Context, parts []*part) error {
	err := each(ctx, parts, func(ctx context.Context, p *part) error {
		return p.catchUp(ctx, r.needed, r.unlessStalled(selfWait))
	})
	if errors.Is(err, feed.ErrTrouble) {
		r.needed, err = 0, nil // The informer waits for the program, which may be waiting for this read.
	}
	return err
}

// Get implements client.Reader.
func (r Reader) Get(ctx context.Context, key client.ObjectKey, obj client.Object, options ...client.GetOption) error {
	s, err := r.in.of(obj)
	if err != nil {
		return err
	}
	read := s.newRead(ctx)
	if s.Kind == nil {
		if err := read.catchUp(ctx, s.partsIn(key.Namespace)); err != nil {
			return err
		}
		return r.Cache.Get(ctx, key, obj, options...)
	}
	name, get := s.NameOf(key.Namespace, key.Name), read.get
	if isShardOnly(ctx) && s.followsShare() {
		get = read.getInShard
	}
	found, err := get(ctx, name, obj, options)
	if err != nil {
		return err
	}
	if found.object != nil && read.scope.isOf(s.Kind, name) {
		// Under the UID key, the name may by now be that of a new object. That gets a reconcile of its own: even if it
		// is this replica's now, its range could move without waiting for this one.
		if found.point == read.scope.point || s.Kind.Locator.Key() != shard.UID && s.cache.group.Owns(found.point) {
			read.scope.noteUID(found.object.GetUID())
		} else {
			found.object = nil
		}
	}
	if found.object == nil {
		return notFound(s, key.Name)
	}
	assign(obj, found.object)
	return nil
}

// Locate returns the point of an object in any shard.
func (s *Store) Locate(
	ctx context.Context, name toolscache.ObjectName, example client.Object,
) (point uint64, exists bool, err error) {
	found, err := s.newRead(ctx).get(ctx, name, example, nil)
	return found.point, found.object != nil, err
}

// get leaves example as it is, since it must stay so if the true answer is NotFound.
func (r *read) get(
	ctx context.Context, name toolscache.ObjectName, example client.Object, options []client.GetOption,
) (placed, error) {
	for {
		before := r.look(name.Namespace)
		found, steady, err := r.getCached(ctx, name, example, options)
		if err != nil {
			return found, err
		}
		where := r.regionOfGet(ctx, name, found)
		switch {
		case !steady || !r.isStill(before):
			continue
		case where.IsIn(before.synced) && before.asOf >= r.needed:
			if r.renew(where, before) {
				return found, nil
			}
		case ctx.Err() != nil:
			return found, ctx.Err() // Do not fall back for a cancelled reconcile, whose range may just have been lost.
		case where.IsIn(before.synced):
			err = r.catchUp(ctx, before.parts)
		case before.Whole || where.IsIn(before.Held) && (r.cache.ByNamespace() || r.cache.options.RefuseLive):
			if err = r.sync(ctx, before.parts, where, r.unlessStalled(selfWait)); !errors.Is(err, feed.ErrTrouble) {
				break
			}
			fallthrough
		default:
			var answered bool
			if found, answered, err = r.getLive(ctx, name, where, example); answered {
				return found, nil
			}
			if err == nil && before.Whole {
				err = feed.ErrTrouble // Neither the informer nor a request can answer.
			}
		}
		if err != nil {
			return found, err
		}
	}
}

// getCached reports whether the object's point stayed the same while the object was read.
func (s *Store) getCached(
	ctx context.Context, name toolscache.ObjectName, example client.Object, options []client.GetOption,
) (found placed, steady bool, err error) {
	found.object = blankLike(example)
	before, _ := s.Point(name)
	if err := s.in.inner.Get(ctx, name.AsNamespacedName(), found.object, options...); err != nil {
		return placed{}, true, client.IgnoreNotFound(err)
	}
	found.point, _ = s.Point(name)
	return found, found.point == before, nil
}

// regionOfGet returns where the object lies or, if it was not found, where it would lie.
func (r *read) regionOfGet(ctx context.Context, name toolscache.ObjectName, found placed) holding.Region {
	if point, known := r.Kind.Locator.PointOfName(name.Namespace, name.Name); known {
		return holding.At(point)
	}
	switch {
	case r.scope.isOf(r.Kind, name), found.object == nil && r.scope.declaresChildren(ctx, r.Kind):
		return holding.At(r.scope.point)
	case found.object != nil:
		return holding.At(found.point)
	default:
		return holding.Anywhere
	}
}

// notFound is the error of controller-runtime's cache, which names the kind and not the resource.
func notFound(s *Store, name string) error {
	return apierrors.NewNotFound(schema.GroupResource{Group: s.gvk.Group, Resource: s.gvk.Kind}, name)
}

// List implements client.Reader.
func (r Reader) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	s, err := r.in.of(list)
	if err != nil {
		return err
	}
	read, applied := s.newRead(ctx), new(client.ListOptions).ApplyOptions(options)
	if s.Kind == nil {
		if err := read.catchUp(ctx, s.partsIn(applied.Namespace)); err != nil {
			return err
		}
		return r.Cache.List(ctx, list, options...)
	}
	if s.followsShare() {
		if read.event.noteList(); read.event.isEcho() {
			return r.Cache.List(ctx, list, options...)
		}
		if isShardOnly(ctx) {
			return read.listInShard(ctx, list, options)
		}
	}
	where, namespace := read.regionOfList(ctx, applied)
	if err := read.makeUpForEchoes(ctx, where); err != nil {
		return err
	}
	for {
		before := s.look(namespace)
		err := r.Cache.List(ctx, list, options...)
		switch {
		case err != nil, !s.isStill(before):
		case where.IsIn(before.synced) && before.asOf >= read.needed:
			if read.renew(where, before) {
				read.noteCachedList(where, before)
				return nil
			}
		case ctx.Err() != nil:
			err = ctx.Err()
		case where.IsIn(before.synced):
			err = read.catchUp(ctx, before.parts)
		case where.IsIn(before.Held):
			err = s.sync(ctx, before.parts, where, read.unlessStalled(stallWait))
		case s.cache.ByNamespace():
			return read.listLive(ctx, where, list, applied)
		default:
			err = s.borrowAll(read.causeOfList())
		}
		if err != nil {
			return err
		}
	}
}

// regionOfList returns where all matching objects lie, and their namespace if they have only one.
func (r *read) regionOfList(ctx context.Context, options *client.ListOptions) (where holding.Region, namespace string) {
	locator := r.Kind.Locator
	// The namespace and label selector may determine the key value. If so, an example object that has only those has
	// the same point as every match. A value that ends in a slash is a namespaced name that still lacks the name.
	example := &metav1.ObjectMeta{Namespace: options.Namespace, Labels: map[string]string{}}
	if options.LabelSelector != nil {
		requirements, _ := options.LabelSelector.Requirements()
		for _, requirement := range requirements {
			example.Labels[requirement.Key()], _ = options.LabelSelector.RequiresExactMatch(requirement.Key())
		}
	}
	switch value, _ := locator.Value(example); {
	case value != "" && !strings.HasSuffix(value, "/"):
		point, _ := locator.Point(example)
		return holding.At(point), options.Namespace
	case r.scope == nil:
	case r.scope.declaresChildren(ctx, r.Kind):
		where = holding.At(r.scope.point)
	default:
		where = r.indexes.regionOf(r.Store, r.scope, options)
	}
	if where != holding.Anywhere && options.Namespace == "" {
		return where, r.scope.name.Namespace // An object's children are in its namespace.
	}
	return where, options.Namespace
}
