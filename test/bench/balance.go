package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// timeToBalance is how long a new group runs before it is measured.
const timeToBalance = 75 * time.Second

// A balanceRow is measured on a group by hash, and on one by load.
type balanceRow struct {
	name, format string
	tenants      *tenants
	replicas     int
	hash         shard.Hash
	measure      func(context.Context, *tenantGroup) (float64, error)
	target       func(byHash, byLoad float64) string
}

func atMost(limit float64) func(_, byLoad float64) string {
	return func(_, byLoad float64) string { return verdict(fmt.Sprint("at most ", limit), byLoad <= limit) }
}

func largestOverBest(_ context.Context, g *tenantGroup) (float64, error) {
	largest, best := g.largest(g.objects)
	return largest / best, nil
}

func largestCount(_ context.Context, g *tenantGroup) (float64, error) {
	largest, _ := g.largest(g.objects)
	return largest, nil
}

// crowded returns the namespaces of the replica that has the most, in order of size.
func (g *tenantGroup) crowded() (most []string) {
	byOwner := map[*swarmMember][]string{}
	for i := range len(g.sizes) {
		owner := g.ownerOf(g.namespace(i))
		byOwner[owner] = append(byOwner[owner], g.namespace(i))
	}
	return slices.MaxFunc(slices.Collect(maps.Values(byOwner)), func(a, b []string) int { return len(a) - len(b) })
}

// movingHotSpot makes eight namespaces of one replica busy, three times over. It returns the worst imbalance
// a minute later.
func movingHotSpot(ctx context.Context, g *tenantGroup) (worst float64, err error) {
	var busy atomic.Pointer[map[string]float64]
	busy.Store(&map[string]float64{})
	go g.keepBusy(ctx, func() map[string]float64 { return *busy.Load() })
	for range 3 {
		spot := map[string]float64{}
		for _, namespace := range g.crowded()[:8] {
			spot[namespace] = 0.05
		}
		busy.Store(&spot)
		if err := sleep(ctx, time.Minute); err != nil {
			return 0, err
		}
		largest, best := g.largest(func(namespace string) float64 {
			return g.objects(namespace) + load.BusyWorker*spot[namespace]
		})
		worst = max(worst, largest/best)
	}
	return worst, nil
}

// noisyLoad returns the percentage of the load that moves in ten minutes.
func noisyLoad(ctx context.Context, g *tenantGroup) (float64, error) {
	const workerTime = 1.0 / 2000 // for each object
	go g.keepBusy(ctx, func() map[string]float64 {
		busy := map[string]float64{}
		for i := range len(g.sizes) {
			// A draw lasts for five seconds, which is one measurement.
			noise := rand.New(rand.NewPCG(uint64(time.Now().Unix()/5), uint64(i))).Float64()
			busy[g.namespace(i)] = workerTime * g.objects(g.namespace(i)) * (0.8 + 0.4*noise)
		}
		return busy
	})
	err := sleep(ctx, timeToBalance)
	owners, total, moved := map[string]*swarmMember{}, 0.0, 0.0
	for namespace := range g.sizes {
		owners[namespace], total = g.ownerOf(namespace), total+g.objects(namespace)
	}
	for end := time.Now().Add(10 * time.Minute); err == nil && time.Now().Before(end); err = sleep(ctx, 5*time.Second) {
		for namespace, before := range owners {
			if owner := g.ownerOf(namespace); owner != nil && owner != before {
				owners[namespace], moved = owner, moved+g.objects(namespace)
			}
		}
	}
	return 100 * moved / total, err
}

// skewedBurst gives twelve namespaces of one replica eight minutes of work. It returns the seconds until that is done.
func skewedBurst(ctx context.Context, g *tenantGroup) (float64, error) {
	start, crowded := time.Now(), g.crowded()[:12]
	for _, namespace := range crowded {
		for object := range g.sizes[namespace] {
			g.request(namespace, object, 8*time.Minute/time.Duration(len(crowded)*g.sizes[namespace]))
		}
	}
	err := until(ctx, func() (bool, error) { return g.unfinished.Load() == 0, nil })
	return time.Since(start).Seconds(), err
}

func requestsAtRest(ctx context.Context, g *tenantGroup) (float64, error) {
	before := g.requests.Load()
	err := sleep(ctx, time.Minute)
	return float64(g.requests.Load() - before), err
}

func (row *balanceRow) run(ctx context.Context, name string, byLoad int) (result float64, err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	g, err := row.tenants.startGroup(ctx, name, row.replicas, row.hash, []*coordinator.Balancing{nil, {}}[byLoad])
	defer g.end()
	if err := errors.Join(err, sleep(ctx, timeToBalance)); err != nil {
		return 0, err
	}
	result, err = row.measure(ctx, g)
	logf("%s, %s: %v", row.name, []string{"by hash", "by load"}[byLoad], result)
	if g.overlaps > 0 {
		return 0, fmt.Errorf("%d gains were of ranges that had an owner", g.overlaps)
	}
	return result, err
}

// balanceSuite runs all its groups at once. Their work is sleep, so they leave the processor mostly idle.
func balanceSuite(ctx context.Context, c config) (*report, error) {
	l, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer l.close()
	mine, errMine := l.start(ctx, ours, 0)
	theirs, errTheirs := l.start(ctx, stock, 0)
	if err := errors.Join(errMine, errTheirs); err != nil {
		return nil, err
	}
	zipf, errZipf := newTenants(ctx, mine, "team", 200, func(i int) int { return int(math.Round(600 / float64(i+1))) })
	equal, errEqual := newTenants(ctx, mine, "shop", 200, func(int) int { return 20 })
	similar, errSimilar := newTenants(ctx, theirs, "ns", 100, func(int) int { return 1 })
	if err := errors.Join(errZipf, errEqual, errSimilar); err != nil {
		return nil, err
	}
	rows := []*balanceRow{
		{"200 namespaces of Zipf sizes on 8 replicas: the largest load, over the best", "%.2f",
			zipf, 8, shard.XXH64, largestOverBest, atMost(1.15)},
		{"`ns-0` to `ns-99` by FNV1a on 3 replicas and a stock server: the most on one", "%.0f",
			similar, 3, shard.FNV1a, largestCount, atMost(38)},
		{"a hot spot that moves: the largest load over the best, 60 s later", "%.2f",
			zipf, 8, shard.XXH64, movingHotSpot, atMost(1.15)},
		{"load moved in ten minutes with 20% noise", "%.2f%%",
			zipf, 8, shard.XXH64, noisyLoad, func(_, byLoad float64) string { return verdict("under 1%", byLoad < 1) }},
		{"working off a skewed burst", "%.0f s", equal, 8, shard.XXH64, skewedBurst, func(byHash, byLoad float64) string {
			return verdict("at most half", byLoad <= byHash/2)
		}},
		// A minute holds one write more or less of each replica, and of the bulletin.
		{"requests for Leases in a minute at rest", "%.0f", zipf, 8, shard.XXH64, requestsAtRest,
			func(byHash, byLoad float64) string { return verdict("no more", byLoad <= byHash+9) }},
	}
	running, ctx := errgroup.WithContext(ctx)
	results := make([][2]float64, len(rows))
	for i, row := range rows {
		for byLoad := range 2 {
			running.Go(func() (err error) {
				results[i][byLoad], err = row.run(ctx, fmt.Sprint("balance-", i, "-", byLoad), byLoad)
				return err
			})
		}
	}
	err = running.Wait()
	result := newReport("measure", "by hash", "by load", "target")
	for i, row := range rows {
		byHash, byLoad := results[i][0], results[i][1]
		result.add(row.name, fmt.Sprintf(row.format, byHash), fmt.Sprintf(row.format, byLoad), row.target(byHash, byLoad))
	}
	return result, err
}
