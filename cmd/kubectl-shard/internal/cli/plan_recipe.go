package cli

import (
	"fmt"
	"maps"
	"slices"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// tolerableShare is the largest share, over the mean, at which dividing the namespaces is still recommended.
const tolerableShare = 1.5

// recipe says how a controller of the objects should be sharded.
type recipe struct {
	// ByNamespace is set if the replicas can divide the namespaces, and so need no list of types.
	ByNamespace bool `json:"byNamespace"`
	Namespaces  int  `json:"namespaces"`
	// Largest is the largest share over the mean, if they do.
	Largest float64 `json:"largest"`
	// Fullest is the namespace with the most objects, and FullestShare its fraction of them.
	Fullest      string  `json:"fullest"`
	FullestShare float64 `json:"fullestShare"`
}

// recommend takes the number of objects in each namespace. It returns nil if there is nothing to go by.
func recommend(byNamespace map[string]int, shards int) *recipe {
	locator, _ := shard.NewLocator(shard.Namespace, shard.FNV1a) // These are valid.
	points, r, total := &histogram{counts: map[uint64]float64{}}, &recipe{Namespaces: len(byNamespace)}, 0
	for _, namespace := range slices.Sorted(maps.Keys(byNamespace)) {
		point, _ := locator.PointOfName(namespace, "")
		points.counts[point] += float64(byNamespace[namespace])
		if total += byNamespace[namespace]; byNamespace[namespace] > byNamespace[r.Fullest] {
			r.Fullest = namespace
		}
	}
	balanced := points.balance(shards)
	if balanced == nil {
		return nil
	}
	r.Largest, r.FullestShare = balanced.Largest, float64(byNamespace[r.Fullest])/float64(total)
	r.ByNamespace = r.Largest <= tolerableShare
	return r
}

func (a *app) printRecipe(r *recipe) {
	switch {
	case r == nil:
	case r.ByNamespace:
		fmt.Fprintf(a.out, "\nFor a controller, list no types in sharded.Options. Its replicas then divide the\n"+
			"%d namespaces by load, and the largest share has %.2f times the mean.\n", r.Namespaces, r.Largest)
	default:
		fmt.Fprintf(a.out, "\nFor a controller, list its types in sharded.Options.For and Owns. If its\n"+
			"replicas divided the namespaces, the largest share would have %.2f times the\n"+
			"mean: %s of the objects are in %s.\n", r.Largest, percent(r.FullestShare), r.Fullest)
	}
}

// keepsTogether says which objects a key puts in one shard.
func keepsTogether(key shard.Key) string {
	switch key {
	case shard.Namespace:
		return "all objects of a namespace together, of every type"
	case shard.NamespacedName, shard.Name, shard.UID, shard.OwnerNamespacedName, shard.OwnerName, shard.OwnerUID:
		return "an object with those that it controls, but not with others it reads"
	default:
		return "the objects with the same value together"
	}
}
