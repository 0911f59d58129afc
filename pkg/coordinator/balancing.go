package coordinator

import (
	"cmp"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Balancing makes a group divide its objects by load. The zero value is fine.
//
// By default the load of a key value is the sum of its cached objects, the time spent working on them, and its queued
// work. A worker that is always busy counts as 10,000 objects. Cached objects and queued work are counted only if the
// program uses GuardQueue or the sharded manager.
type Balancing struct {
	// Weight is this replica's capacity relative to the others. The default is 1. A small weight suits a canary.
	Weight float64
	// Measure, if set, replaces the default measure of load. It is called three times in a Lease duration, and should
	// call add for each key value (such as a namespace) that the replica owns. Any unit will do, as long as a load of 2
	// is too small to be worth a handoff.
	Measure func(add func(key string, load float64))

	// Pool, if set, gives this replica only key values that are pinned to that pool.
	Pool string
	// The Pins of all replicas are combined. If two replicas pin the same key value, the younger replica wins.
	Pins []Pin
}

// Pin reserves some key values for the replicas of one pool.
type Pin struct {
	Pool string
	// Keys are key values: namespaces under shard.Namespace, or "namespace/name" under shard.NamespacedName.
	Keys []string
	// WaitIfEmpty leaves the key values without a worker while no replica of the pool can work. Otherwise they go to
	// the replicas that are in no pool. Configure such a pin on those replicas too, because a pin applies only while
	// some running replica has it.
	WaitIfEmpty bool
}

// Each pinned key value splits another replica's range in two. maxPinnedKeys keeps those ranges within its Lease.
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
	if pinned := max(len(poolOf), len(b.Pins)); pinned > maxPinnedKeys {
		problems = append(problems, fmt.Errorf("%d keys are pinned, and the limit is %d", pinned, maxPinnedKeys))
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
func (c *Coordinator) summarize(meter *load.Meter, sample load.Sample, owned shard.Set, stores []guard.Cached) float64 {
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
		summary.Heaviest = fmt.Sprintf("%.*s", maxNameBytes, keys[heaviest])
	} else {
		summary.Heaviest = keyAt(heaviest, stores)
	}
	record := *c.balance.Load()
	record.Load = summary
	c.balance.Store(&record)
	total, _ := summary.Total()
	return total
}

// keyAt returns the key value of any cached object at a point, or "".
func keyAt(point uint64, stores []guard.Cached) string {
	for _, s := range stores {
		for obj := range s.In(shard.NewSet(shard.Range{First: point, Last: point})) {
			if at, err := s.Locator.Point(obj); err == nil && at == point { // A transform may have dropped the key value.
				key, _ := s.Locator.Value(obj)
				return key
			}
		}
	}
	return ""
}
