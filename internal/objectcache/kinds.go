package objectcache

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Kind is one sharded type.
type Kind struct {
	GVK        schema.GroupVersionKind
	Resource   schema.GroupVersionResource
	Namespaced bool
	Locator    shard.Locator
	Reconciled bool // it is in Options.For

	object client.Object
	owned  bool // it is in Options.Owns
}

// childKey returns the key under which a child has the same point as its controller, if that is of this kind.
func (k *Kind) childKey() shard.Key {
	switch key := k.Locator.Key(); {
	case key == shard.UID:
		return shard.OwnerUID
	case key == shard.Namespace:
		return shard.Namespace
	case k.Namespaced:
		return shard.OwnerNamespacedName
	default:
		return shard.OwnerName
	}
}

// follows reports whether an object of this kind has the same point as its controller, if that is of the parent kind.
func (k *Kind) follows(parent *Kind) bool {
	key := k.Locator.Key()
	return key == parent.childKey() || key == shard.OwnerNamespacedName && !k.Namespaced &&
		parent.childKey() == shard.OwnerName
}

// kindResolver turns the types in Options into kinds.
type kindResolver struct {
	scheme *runtime.Scheme
	mapper meta.RESTMapper
	hash   shard.Hash
	kinds  map[schema.GroupKind]*Kind
}

// resolveKinds returns the types of For, Owns and Keys, and those of Whole.
func resolveKinds(
	scheme *runtime.Scheme, mapper meta.RESTMapper, options Options,
) (listed map[schema.GroupKind]*Kind, whole sets.Set[schema.GroupKind], err error) {
	r := kindResolver{scheme: scheme, mapper: mapper, hash: options.Hash, kinds: map[schema.GroupKind]*Kind{}}
	whole = sets.New[schema.GroupKind]()
	for _, obj := range options.Whole {
		k, err := r.describe(obj)
		if err != nil {
			return nil, nil, err
		}
		whole.Insert(k.GVK.GroupKind())
	}
	return r.kinds, whole, r.addListed(options)
}

func (r kindResolver) addListed(options Options) error {
	var parents []*Kind
	for _, obj := range options.For {
		k, err := r.describe(obj)
		if err != nil {
			return err
		}
		key := options.Key
		if key == shard.Namespace && !k.Namespaced {
			key = shard.Name
		}
		if err := r.add(k, key); err != nil {
			return err
		}
		k.Reconciled = true
		parents = append(parents, k)
	}
	for _, obj := range options.Owns {
		k, err := r.describe(obj)
		if err != nil {
			return err
		}
		if listed := r.kinds[k.GVK.GroupKind()]; listed != nil && listed.Reconciled {
			listed.owned = true
			continue // It keeps the key of a For type. A controller that Owns it may then cache it in full.
		}
		k.owned = true
		if err := r.add(k, keyOfChild(k, parents)); err != nil {
			return err
		}
	}
	for obj, key := range options.Keys {
		k, err := r.describe(obj)
		if err != nil {
			return err
		}
		if err := r.add(k, key); err != nil {
			return err
		}
	}
	return nil
}

// keyOfChild returns the key of an Owns type. If there are several For types, it prefers one with the child's scope,
// namespaced or cluster-wide.
func keyOfChild(child *Kind, parents []*Kind) shard.Key {
	sameScope := slices.IndexFunc(parents, func(parent *Kind) bool { return parent.Namespaced == child.Namespaced })
	key := parents[max(sameScope, 0)].childKey()
	if key == shard.Namespace && !child.Namespaced {
		return shard.OwnerName
	}
	return key
}

func (r kindResolver) describe(obj client.Object) (*Kind, error) {
	gvk, err := apiutil.GVKForObject(obj, r.scheme)
	if err != nil {
		return nil, err
	}
	k, err := describe(r.mapper, gvk)
	if err != nil {
		return nil, fmt.Errorf("cannot shard %s; is its CRD installed? %w", gvk.Kind, err)
	}
	k.object = obj
	return k, nil
}

func describe(mapper meta.RESTMapper, gvk schema.GroupVersionKind) (*Kind, error) {
	mapping, err := mapper.RESTMapping(gvk.GroupKind(), gvk.Version)
	if err != nil {
		return nil, err
	}
	namespaced := mapping.Scope.Name() == meta.RESTScopeNameNamespace
	return &Kind{GVK: gvk, Resource: mapping.Resource, Namespaced: namespaced}, nil
}

// kindByNamespace returns any type as it is sharded when the options list none. A Namespace object so has the same
// point as the objects in it.
func kindByNamespace(mapper meta.RESTMapper, gvk schema.GroupVersionKind, hash shard.Hash) (*Kind, error) {
	k, err := describe(mapper, gvk)
	if err != nil {
		return nil, err
	}
	key := shard.Name
	if k.Namespaced {
		key = shard.Namespace
	}
	k.Locator, err = shard.NewLocator(key, hash)
	return k, err
}

func (r kindResolver) add(k *Kind, key shard.Key) (err error) {
	k.Locator, err = shard.NewLocator(key, r.hash)
	if err != nil {
		return err
	}
	if _, err := k.Locator.Point(k.object); err != nil {
		return err
	}
	switch {
	case r.kinds[k.GVK.GroupKind()] != nil:
		return fmt.Errorf("%s is listed twice in For, Owns and Keys, and a type has one key", k.GVK.Kind)
	case key == shard.Namespace && !k.Namespaced:
		return fmt.Errorf("%s is cluster-scoped, and cannot be sharded by namespace; take it out of sharded.Options.Keys",
			k.GVK.Kind)
	}
	r.kinds[k.GVK.GroupKind()] = k
	return nil
}
