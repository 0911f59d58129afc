package coordinator

import (
	"context"
	"math"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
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
		report.Load = math.Round(report.Load)
		c.report.Store(&report)
		c.metrics.objects.Set(float64(sample.Objects))
		c.metrics.waiting.Set(float64(report.Waiting))

		select {
		case <-ctx.Done():
			return
		case <-time.After(c.options.Timings.LeaseDuration / load.SamplesInLease):
		}
	}
}

func (c *Coordinator) filtering(owned shard.Set) leases.Filtering {
	cache, tells := c.options.Cache.(interface{ FiltersLocally() bool })
	switch {
	case !tells || owned.IsEmpty():
		return ""
	case owned.Equal(shard.All()):
		return leases.OwnsAll
	case c.guards.CachesWhole():
		return leases.CachedWhole
	case cache.FiltersLocally():
		return leases.FilteredInClient
	default:
		return leases.FilteredByServer
	}
}
