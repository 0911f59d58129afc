package coordinator

import (
	"cmp"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kubeshard/kubeshard/internal/guard"
	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/internal/leases"
	"github.com/kubeshard/kubeshard/internal/load"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Balancing makes a group divide its objects by load. The zero value is fine.
//
// By default a key's load is its cached objects, the time spent in work on them, and the work that waits. A
// worker that is always busy counts as 10,000 objects. Objects and waiting work are seen through GuardQueue,
// or the sharded manager.
type Balancing struct {
	// Weight is this replica's capacity beside the others'. The default is 1, and a small one makes a canary.
	Weight float64
	// Measure, if set, replaces the default. It is called three times in a Lease duration, and adds the load of
	// each key that the replica owns, in any unit in which 2 is too little to move. A key is the value that is
	// hashed, such as a namespace.
	Measure func(add func(key string, load float64))

	// Pool, if set, gives this replica the keys that are pinned to that pool, and nothing else.
	Pool string
	// Pins of all the replicas hold together. Of two pins of one key, the younger replica's holds.
	Pins []Pin
}

// Pin gives some keys to a pool alone.
type Pin struct {
	Pool string
	// Keys are values that are hashed: namespaces under shard.Namespace, or "namespace/name" under shard.NamespacedName.
	Keys []string
	// WaitIfEmpty leaves the keys without a worker while no replica of the pool can work. Otherwise they go to
	// the replicas that are in no pool. Give such a pin to those replicas too, since it ends with the last
	// replica that has it.
	WaitIfEmpty bool
}

// maxPinnedKeys keeps the ranges around them within one selector.
const maxPinnedKeys = 200

func (b *Balancing) validate() error {
	if b == nil {
		return nil
	}
	var problems []error
	if b.Weight != 0 && !(b.Weight >= 0.001 && b.Weight <= 1000) {
		problems = append(problems, fmt.Errorf("Balancing.Weight is %v, and must be from 0.001 to 1000", b.Weight))
	}
	pools, poolOf := []string{cmp.Or(b.Pool, "none")}, map[string]string{}
	for _, pin := range b.Pins {
		pools = append(pools, pin.Pool)
		for _, key := range pin.Keys {
			if other, pinned := poolOf[key]; pinned && other != pin.Pool {
				problems = append(problems, fmt.Errorf("the key %q is pinned to both %q and %q", key, other, pin.Pool))
			}
			poolOf[key] = pin.Pool
		}
	}
	for _, pool := range pools {
		if len(validation.IsDNS1123Label(pool)) > 0 {
			problems = append(problems,
				fmt.Errorf("the pool %q must have 1 to 63 lower-case letters, digits and inner hyphens", pool))
		}
	}
	if len(poolOf) > maxPinnedKeys {
		problems = append(problems, fmt.Errorf("%d keys are pinned, and the limit is %d", len(poolOf), maxPinnedKeys))
	}
	return errors.Join(problems...)
}

func pointOfKey(locator shard.Locator, key string) uint64 {
	if locator.Hash() == shard.XXH64 {
		return keyspace.XXH64.Sum(key)
	}
	return keyspace.FNV1a.Sum(key)
}

func (b *Balancing) record(locator shard.Locator) *leases.Balance {
	if b == nil {
		return nil
	}
	record := &leases.Balance{Weight: cmp.Or(b.Weight, 1), Pool: b.Pool}
	for _, pin := range b.Pins {
		var points []shard.Range
		for _, key := range pin.Keys {
			point := pointOfKey(locator, key)
			points = append(points, shard.Range{First: point, Last: point})
		}
		record.Pins = append(record.Pins,
			leases.Pin{Pool: pin.Pool, Points: leases.Ranges{Set: shard.NewSet(points...)}, Wait: pin.WaitIfEmpty})
	}
	return record
}

// summarize stores the summary of the replica's load after one more sample, and returns its total.
func (c *Coordinator) summarize(meter *load.Meter, sample load.Sample, owned shard.Set, stores []guard.Stores) float64 {
	keys := map[uint64]string{}
	if measure := c.options.Balancing.Measure; measure != nil {
		clear(sample.Load)
		measure(func(key string, load float64) {
			point := pointOfKey(c.locator, key)
			sample.Load[point], keys[point] = sample.Load[point]+load, key
		})
	}
	summary, heaviest := meter.Observe(sample, owned)
	if c.options.Balancing.Measure != nil {
		summary.Heaviest = keys[heaviest]
	} else {
		summary.Heaviest = keyAt(heaviest, stores)
	}
	record := *c.balance.Load()
	record.Load = summary
	c.balance.Store(&record)
	total, _ := summary.Total()
	return total
}

// keyAt returns the key of any cached object at a point, or "".
func keyAt(point uint64, stores []guard.Stores) string {
	for _, s := range stores {
		for obj := range guard.ObjectsIn(s.Stores, s.Locator, shard.NewSet(shard.Range{First: point, Last: point})) {
			key, _ := s.Locator.Value(obj) // It has just been located.
			return key
		}
	}
	return ""
}
