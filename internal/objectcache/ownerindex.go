package objectcache

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/randfill"

	"github.com/kubeshard/kubeshard/internal/stream/holding"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// ownerIndexes finds out which of a store's field indexes are owner indexes: those whose values identify an object's
// controller and nothing else. A List by such an index for the reconciled object's children can be answered from the
// shard, because the children have the same point.
type ownerIndexes struct {
	mu      sync.Mutex // guards byField; no other lock is taken under it
	byField map[string]*ownerIndex
}

type ownerIndex struct {
	example client.Object
	extract client.IndexerFunc
	// names says, for each kind of parent for which this is an owner index, which parts of the parent's identity the
	// index values contain.
	names map[*Kind]naming
	// refutation is the notice that is announced to the group if a real object has an index value that does not name
	// its controller. Every replica then stops treating this as an owner index.
	refutation string
	announce   func(notice string)
}

type naming struct{ uid, name, namespace bool }

// owner is the controller of a probe object.
type owner struct {
	kind *Kind
	name types.NamespacedName
	uid  types.UID
}

// examine finds out whether an index is an owner index, by calling its function on made-up probe objects. It returns
// the index function to register, and a function to call once the cache has accepted the index.
func (x *ownerIndexes) examine(
	s *Store, example client.Object, field string, extract client.IndexerFunc,
) (client.IndexerFunc, func()) {
	index := &ownerIndex{example: blankLike(example), extract: extract, names: map[*Kind]naming{}}
	index.refutation = fmt.Sprintf("the index %q of %s has values that name no controller", field, s.form)
	index.announce = s.cache.group.Announce
	for _, parent := range s.cache.listed {
		if !parent.Reconciled {
			continue
		}
		if names, ok := index.namesOnly(parent); ok {
			index.names[parent] = names
		}
	}
	accepted := func() {
		x.mu.Lock()
		defer x.mu.Unlock()
		if x.byField == nil {
			x.byField = map[string]*ownerIndex{}
		}
		x.byField[field] = index
	}
	if len(index.names) == 0 {
		return extract, accepted
	}
	return index.extractAndCheck, accepted
}

// namesOnly reports whether the index values of a child contain its controller's name or UID and none of its own
// fields, while an object with no controller has no values.
func (x *ownerIndex) namesOnly(parent *Kind) (naming, bool) {
	probe := owner{parent, types.NamespacedName{Namespace: "probe-namespace", Name: "probe-parent"}, "probe-uid"}
	values := x.valuesOf(x.childOf(probe))
	allContain := func(part string) bool {
		return len(values) > 0 && !slices.ContainsFunc(values, func(value string) bool {
			return !strings.Contains(value, part)
		})
	}
	names := naming{
		uid:       allContain(string(probe.uid)),
		name:      allContain(probe.name.Name),
		namespace: allContain(probe.name.Namespace),
	}

	coOwned := x.childOf(probe)
	references := coOwned.GetOwnerReferences()
	references[0].Controller = nil
	coOwned.SetOwnerReferences(references)
	if !names.uid && !names.name || len(x.valuesOf(coOwned)) > 0 || len(x.valuesOf(x.filledOrphan())) > 0 {
		return names, false
	}

	filled := x.filledOrphan()
	filled.SetNamespace(probe.name.Namespace)
	filled.SetOwnerReferences(x.childOf(probe).GetOwnerReferences())
	return names, sets.New(values...).HasAll(x.valuesOf(filled)...)
}

func (x *ownerIndex) childOf(o owner) client.Object {
	return x.probeWith(o.name.Namespace, metav1.OwnerReference{
		APIVersion: o.kind.GVK.GroupVersion().String(), Kind: o.kind.GVK.Kind, Name: o.name.Name, UID: o.uid,
		Controller: new(true),
	})
}

func (x *ownerIndex) probeWith(namespace string, controller metav1.OwnerReference) client.Object {
	child := blankLike(x.example)
	child.SetNamespace(namespace)
	child.SetName("probe-child")
	child.SetOwnerReferences([]metav1.OwnerReference{controller})
	return child
}

// filledOrphan returns a probe object with no owner and a value in every other field. It exposes an index function that
// also reads those fields.
func (x *ownerIndex) filledOrphan() (orphan client.Object) {
	orphan = blankLike(x.example)
	defer func() {
		_ = recover() // A field that cannot be filled, such as an interface, leaves the rest empty.
		orphan.SetOwnerReferences(nil)
	}()
	if _, isUnstructured := orphan.(runtime.Unstructured); !isUnstructured {
		randfill.NewWithSeed(1).NilChance(0).NumElements(1, 1).MaxDepth(12).Funcs(
			func(s *string, _ randfill.Continue) { *s = "probe" },
			func(*runtime.RawExtension, randfill.Continue) {},
		).Fill(orphan)
	}
	return orphan
}

// valuesOf returns the non-empty index values of a probe object. It returns none if the index function panics, as it
// may on an object with so few fields.
func (x *ownerIndex) valuesOf(probe client.Object) []string {
	defer func() { _ = recover() }()
	return slices.DeleteFunc(slices.Clone(x.extract(probe)), func(value string) bool { return value == "" })
}

func (x *ownerIndex) extractAndCheck(obj client.Object) []string {
	values := x.extract(obj)
	for _, value := range values {
		if value != "" && !x.namesController(obj, value) {
			x.announce(x.refutation)
		}
	}
	return values
}

// namesController reports whether an index value stands for the object's controller, and no other.
func (x *ownerIndex) namesController(obj client.Object, value string) bool {
	controller := metav1.GetControllerOfNoCopy(obj)
	if controller == nil {
		return false
	}
	if value == controller.Name || controller.UID != "" && strings.Contains(value, string(controller.UID)) {
		return true // Such a value cannot be another controller's. A part of a name could: "web" is in "web-canary".
	}
	return slices.Contains(x.valuesOf(x.probeWith(obj.GetNamespace(), *controller)), value)
}

// regionOf returns the point of the reconciled object's children, if a List selects them by an owner index. Otherwise
// it returns anywhere.
func (x *ownerIndexes) regionOf(s *Store, scope *scope, options *client.ListOptions) holding.Region {
	child := s.Kind
	if options.FieldSelector == nil {
		return holding.Anywhere
	}
	for _, requirement := range options.FieldSelector.Requirements() {
		x.mu.Lock()
		index := x.byField[requirement.Field]
		x.mu.Unlock()
		if index == nil || s.cache.group.Knows(index.refutation) {
			continue
		}
		names, known := index.names[scope.kind]
		if !known || !names.locates(child, scope, options.Namespace) {
			continue
		}
		for _, uid := range append(scope.knownUIDs(), "") {
			probe := index.childOf(owner{scope.kind, scope.name.AsNamespacedName(), uid})
			if !scope.kind.Namespaced {
				probe.SetNamespace(options.Namespace)
			}
			if slices.Contains(index.valuesOf(probe), requirement.Value) {
				point, _ := child.Locator.Point(probe)
				return holding.At(point)
			}
		}
	}
	return holding.Anywhere
}

// locates reports whether all objects with the same index value have the same point, given the namespace that is
// listed.
func (n naming) locates(child *Kind, scope *scope, namespace string) bool {
	inParentsNamespace := scope.kind.Namespaced && (n.uid || n.namespace || namespace == scope.name.Namespace)
	switch child.Locator.Key() {
	case shard.OwnerUID:
		return n.uid // A name could also be that of an earlier object, whose children lie elsewhere.
	case shard.OwnerName:
		return true
	case shard.OwnerNamespacedName:
		return inParentsNamespace || !scope.kind.Namespaced && (namespace != "" || !child.Namespaced)
	case shard.Namespace:
		return inParentsNamespace
	default:
		return false
	}
}
