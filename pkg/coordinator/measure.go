package coordinator

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A replica that is still working through the objects of a gained range is not treated as overloaded. absorbingLimit
// ends that exemption after so many Lease durations, because those objects may be queued behind real changes, and an
// overloaded replica may never reach them.
const absorbingLimit = 4

// measure keeps the replica's report up to date, and the summary of its load if it balances. The next renewal
// publishes them. It also has the guards forget the requests that they no longer need.
func (c *Coordinator) measure(ctx context.Context) {
	var meter load.Meter
	for last := time.Now(); ; {
		owned := c.Owned()
		c.guards.Sweep(*c.coveredAt.Load(), c.options.Timings.LeaseDuration)
		waiting := c.guards.Waiting(time.Now().Add(-absorbingLimit * c.options.Timings.LeaseDuration))
		sample := load.Sample{Load: map[uint64]float64{}, Absorbing: waiting.Backlog > 0}
		stores := c.guards.Cached()
		for _, s := range stores {
			for _, point := range s.In(owned) {
				sample.Objects++
				if c.options.Balancing != nil {
					sample.Load[point]++
				}
			}
		}
		usage := c.admitter.Load().TakeUsage()
		sample.AddWork(usage.Spent, usage.Pieces, time.Since(last), waiting.ByPoint)
		last = time.Now()

		report := leases.Report{
			Version: c.options.Version, Share: owned.Fraction(), Waiting: waiting.Total, Filtering: c.filtering(owned),
		}
		if len(stores) > 0 {
			report.Objects = new(sample.Objects)
		}
		if c.options.Balancing != nil {
			report.Load = c.summarize(&meter, sample, owned, stores)
		} else {
			report.Load = float64(sample.Objects)
			for _, work := range sample.Load {
				report.Load += work
			}
		}
		report.Load, report.Whole = math.Round(report.Load), c.measureWholeCaches()
		_ = memory.Adopt() // The pod may have been resized. An error has been logged at the start.
		report.Memory = math.Round(1000*memory.Read().Live) / 1000
		c.report.Store(&report)
		c.metrics.memory.Set(report.Memory)
		c.metrics.objects.Set(float64(sample.Objects))
		c.metrics.waiting.Set(float64(report.Waiting))

		select {
		case <-ctx.Done():
			return
		case <-time.After(c.options.Timings.LeaseDuration / load.SamplesInLease):
		}
	}
}

// maxWholeCaches is how many of them a replica's Lease names.
const maxWholeCaches = 5

// measureWholeCaches sets the metrics of the types that are cached for all shards, and returns the largest.
func (c *Coordinator) measureWholeCaches() []leases.WholeCache {
	if c.guards.Host() == nil {
		return nil
	}
	byResource := map[string]leases.WholeCache{} // A resource may be cached in several forms.
	for _, w := range c.guards.Host().WholeCaches() {
		sum := byResource[w.Resource]
		w.Objects, w.Bytes = w.Objects+sum.Objects, w.Bytes+sum.Bytes
		byResource[w.Resource] = w
	}
	all := slices.SortedFunc(maps.Values(byResource), func(a, b leases.WholeCache) int {
		return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Resource, b.Resource))
	})
	c.metrics.whole.Store(&all)
	return all[:min(len(all), maxWholeCaches)]
}

func (c *Coordinator) filtering(owned shard.Set) leases.Filtering {
	cache, tells := c.options.Cache.(interface{ FiltersLocally() bool })
	switch {
	case !tells || owned.IsEmpty():
		return ""
	case owned.Equal(shard.All()):
		return leases.OwnsAll
	case c.guards.Host() != nil && c.guards.Host().CachesWhole():
		return leases.CachedWhole
	case cache.FiltersLocally():
		return leases.FilteredInClient
	default:
		return leases.FilteredByServer
	}
}
