package sharded

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// kind is one sharded type.
type kind struct {
	object     client.Object
	resource   schema.GroupVersionResource
	namespaced bool
	locator    shard.Locator
	reconciled bool

	mu sync.Mutex
	// There is an informer for each form of the type in use, such as its metadata alone, and each namespace that the cache is limited to.
	informers   []*informer.Informer
	controllers []*guard // those that have started
}

func resolveKinds(mgr manager.Manager, options Options) (map[schema.GroupKind]*kind, error) {
	kinds := map[schema.GroupKind]*kind{}
	add := func(obj client.Object, key shard.Key) (*kind, error) {
		gvk, err := apiutil.GVKForObject(obj, mgr.GetScheme())
		if err != nil {
			return nil, err
		}
		mapping, err := mgr.GetRESTMapper().RESTMapping(gvk.GroupKind(), gvk.Version)
		if err != nil {
			return nil, fmt.Errorf("cannot shard %s; is its CRD installed? %w", gvk.Kind, err)
		}
		k := &kind{object: obj, resource: mapping.Resource, namespaced: mapping.Scope.Name() == meta.RESTScopeNameNamespace}
		if k.locator, err = shard.NewLocator(key, options.Hash); err == nil {
			_, err = k.locator.Point(obj)
		}
		switch {
		case err != nil:
			return nil, err
		case kinds[gvk.GroupKind()] != nil:
			return nil, fmt.Errorf("%s is listed twice in For, Owns and Keys, and a type has one key", gvk.Kind)
		case key == shard.Namespace && !k.namespaced:
			return nil, fmt.Errorf("%s is cluster-scoped, and cannot be sharded by namespace", gvk.Kind)
		}
		kinds[gvk.GroupKind()] = k
		return k, nil
	}

	ownerKeys := map[shard.Key]bool{}
	var ownerKey shard.Key
	for _, obj := range options.For {
		k, err := add(obj, options.Key)
		if err != nil {
			return nil, err
		}
		k.reconciled, ownerKey = true, ownerKeyFor(options.Key, k.namespaced)
		ownerKeys[ownerKey] = true
	}
	if len(ownerKeys) > 1 && len(options.Owns) > 0 {
		return nil, errors.New("the For types are both namespaced and cluster-scoped, so list owned types in Keys, with shard.OwnerNamespacedName or shard.OwnerName")
	}
	for _, obj := range options.Owns {
		if _, err := add(obj, ownerKey); err != nil {
			return nil, err
		}
	}
	for obj, key := range options.Keys {
		if _, err := add(obj, key); err != nil {
			return nil, err
		}
	}
	return kinds, nil
}

// ownerKeyFor returns the key that gives a child the point of its parent.
func ownerKeyFor(parent shard.Key, namespaced bool) shard.Key {
	switch {
	case parent == shard.UID:
		return shard.OwnerUID
	case parent == shard.Namespace:
		return shard.Namespace
	case namespaced:
		return shard.OwnerNamespacedName
	default:
		return shard.OwnerName
	}
}

// kindOf returns nil for a type that is not sharded.
func (m *shardedManager) kindOf(obj runtime.Object) *kind {
	if m.kinds == nil {
		return nil
	}
	gvk, err := apiutil.GVKForObject(obj, m.GetScheme())
	if err != nil {
		return nil
	}
	return m.kinds[gvk.GroupKind()]
}

type newInformerFunc = func(toolscache.ListerWatcher, runtime.Object, time.Duration, toolscache.Indexers) toolscache.SharedIndexInformer

func (m *shardedManager) newInformer(lw toolscache.ListerWatcher, obj runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
	k := m.kindOf(obj)
	if k == nil {
		return m.wholeInformer(lw, obj, resync, indexers)
	}
	sharded, err := informer.New(m.shard, informer.Config{
		Resource: k.resource, Source: informer.Source{ListWatch: lw, Object: obj}, Key: k.locator.Key(), Hash: k.locator.Hash(),
	}, resync, indexers)
	if err != nil {
		// Such as a metadata-only view of a type that is sharded by a field. Holding too much is safe.
		m.GetLogger().Error(err, "Caching all objects of this type")
		return m.wholeInformer(lw, obj, resync, indexers)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.informers = append(k.informers, sharded)
	return sharded
}

func (k *kind) parts() ([]*informer.Informer, []*guard) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Clone(k.informers), slices.Clone(k.controllers)
}

func (k *kind) placedByName() bool {
	_, ok := k.locator.PointOfName("", "")
	return ok
}

// cached returns any form of the object, or nil.
func (k *kind) cached(name types.NamespacedName) client.Object {
	informers, _ := k.parts()
	for _, i := range informers {
		if item, found, _ := i.GetStore().GetByKey(toolscache.NewObjectName(name.Namespace, name.Name).String()); found {
			return item.(client.Object)
		}
	}
	return nil
}

// objectsIn returns the cached objects in ranges, in all their forms.
func (k *kind) objectsIn(ranges shard.Set) (objects []client.Object) {
	informers, _ := k.parts()
	for _, i := range informers {
		for _, item := range i.GetStore().List() {
			obj := item.(client.Object)
			if point, err := k.locator.Point(obj); err == nil && ranges.Contains(point) {
				objects = append(objects, obj)
			}
		}
	}
	return objects
}

func (m *shardedManager) gained(ranges shard.Set) {
	for _, k := range m.kinds {
		_, controllers := k.parts()
		for _, g := range controllers {
			g.enqueue(ranges)
		}
	}
}

func (m *shardedManager) lost(ranges shard.Set) {
	for _, k := range m.kinds {
		if k.reconciled && m.options.OnRelease != nil {
			for _, obj := range k.objectsIn(ranges) {
				if reflect.TypeOf(obj) == reflect.TypeOf(k.object) {
					m.options.OnRelease(obj)
				}
			}
		}
	}
}
