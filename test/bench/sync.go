package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// sweep is one way to fetch a whole collection from one server, and what its runs took.
type sweep struct {
	*server
	method
	split
	conditions
	cpu, wall []float64 // seconds
}

// run fetches every shard, four at a time.
func (s *sweep) run(ctx context.Context, objects int) error {
	if err := s.CollectGarbage(ctx); err != nil {
		return err
	}
	began := time.Now()
	cpu, err := s.cpuDuring(func() error { return s.fetchAll(ctx, objects) })
	s.cpu, s.wall = append(s.cpu, cpu), append(s.wall, time.Since(began).Seconds())
	return err
}

// fetchAll fetches every shard, and fails unless together they hold that many objects.
func (s *sweep) fetchAll(ctx context.Context, objects int) error {
	var fetched atomic.Int64
	err := workload.Parallel(ctx, 4, max(1, s.shards), func(ctx context.Context, i int) error {
		client, err := s.under(s.conditions)
		if err != nil {
			return err
		}
		n, err := s.fetch(ctx, client, s.selector(i))
		fetched.Add(int64(n))
		return err
	})
	if err == nil && int(fetched.Load()) != objects {
		err = fmt.Errorf("%s of %d shards fetched %d of %d %s", s.name, s.shards, fetched.Load(), objects, s.kind)
	}
	return err
}

// inTurn runs the sweeps one after the other, so that the machine's drift hits all alike.
func (c config) inTurn(ctx context.Context, runs int, sweeps ...*sweep) error {
	for range runs {
		for _, s := range sweeps {
			if err := s.run(ctx, c.pods); err != nil {
				return err
			}
		}
	}
	for _, s := range sweeps {
		logf("%s, %s, %d shards: %.2f", s.kind, s.name, s.shards, s.cpu)
	}
	return nil
}

func seconds(values []float64) string { return fmt.Sprintf("%.2f s", median(values)) }

// withPair runs a suite on stock and ours, which have the same pods, and custom resources too if asked.
func withPair(
	ctx context.Context, c config, binaries pair, withRecords bool, measure func(theirs, mine *server) error,
	flags ...string,
) error {
	l, err := newLab(ctx, c)
	if err != nil {
		return err
	}
	defer l.close()
	var servers [2]*server
	for i, binary := range binaries {
		servers[i], err = l.start(ctx, binary, l.pods, flags...)
		if err == nil && withRecords {
			err = l.addRecords(ctx, servers[i])
		}
		if err != nil {
			return err
		}
	}
	return measure(servers[0], servers[1])
}

// syncLimits are the targets, in times one unsharded sync on stock.
var syncLimits = map[string]float64{
	"custom resources 64": 0.25, "custom resources 1024": 0.5, "pods 64": 0.7, "pods 1024": 1,
}

// restTime is longer than our server keeps an encoding that nobody reads, and than any server keeps an ended watch.
const restTime = 65 * time.Second

func syncSuite(ctx context.Context, c config) (*report, error) {
	result := newReport("objects", "method", "shards", "stock, unsharded", "the index alone", "with our encoder",
		"ours ÷ stock", "target")
	result.headline = newReport("server CPU to fetch everything", "stock v1.38, one client",
		"ours, 64 shards, first read", "64 shards, read again", "1,024 shards, read again")
	return result, withPair(ctx, c, nextPair, true, func(theirs, mine *server) error {
		indexOnly, err := mine.lab.start(ctx, oursNext, c.pods, "--feature-gates=ShardedResponseEncoding=false")
		if err != nil {
			return err
		}
		if err := mine.lab.addRecords(ctx, indexOnly); err != nil {
			return err
		}
		for _, methods := range [][2]method{{recordPages, podPages}, {recordWatchList, podWatchList}} {
			for _, m := range methods {
				if err := c.addSyncs(ctx, result, m, theirs, indexOnly, mine); err != nil {
					return err
				}
			}
			time.Sleep(restTime) // The next first read is then cold, and the heap at rest.
		}
		stockHeap, stockErr := theirs.LiveHeap(ctx)
		heap, err := mine.LiveHeap(ctx)
		result.add("both", "live heap afterwards", "", fmt.Sprintf("%.0f MB", stockHeap/1e6), "",
			fmt.Sprintf("%.0f MB", heap/1e6), fmt.Sprintf("%.3f×", heap/stockHeap), verdict("1.05×", heap <= 1.05*stockHeap))
		return errors.Join(stockErr, err)
	})
}

func (c config) addSyncs(ctx context.Context, result *report, m method, theirs, indexOnly, mine *server) error {
	control := &sweep{server: theirs, method: m}
	sweeps := []*sweep{control}
	for _, shards := range []int{64, 1024} {
		for _, s := range []*server{indexOnly, mine} {
			sweeps = append(sweeps, &sweep{server: s, method: m, split: split{shard.NamespacedName, shards}})
		}
	}
	coldIndex, cold := *sweeps[1], *sweeps[2]
	err := errors.Join(coldIndex.run(ctx, c.pods), cold.run(ctx, c.pods), c.inTurn(ctx, c.runs+2, sweeps...))
	if err != nil {
		return err
	}
	add := func(index, s *sweep, shards string, limit float64) {
		ratio, target := median(s.cpu)/median(control.cpu), ""
		if limit > 0 {
			target = verdict(fmt.Sprintf("%v×", limit), ratio <= limit)
		}
		result.add(m.kind, m.name, shards, seconds(control.cpu), seconds(index.cpu), seconds(s.cpu),
			fmt.Sprintf("%.2f×", ratio), target)
	}
	add(&coldIndex, &cold, "64, the first read (one run)", 0)
	result.headline.add(m.kind+", "+m.name, seconds(control.cpu), seconds(cold.cpu), seconds(sweeps[2].cpu),
		seconds(sweeps[4].cpu))
	for i := 2; i < len(sweeps); i += 2 {
		s := sweeps[i]
		add(sweeps[i-1], s, fmt.Sprint(s.shards), syncLimits[fmt.Sprint(m.kind, " ", s.shards)])
		name := fmt.Sprint(s.kind, " ", s.name, " ", s.shards)
		if err := s.profile(ctx, name, func() error { return s.fetchAll(ctx, c.pods) }); err != nil {
			return err
		}
	}
	return nil
}

var versusHeader = []string{"stock CPU", "our CPU", "stock ÷ ours", "stock latency", "our latency"}

// versus runs one sweep on both servers. Stock shards by UID alone.
func (c config) versus(
	ctx context.Context, theirs, mine *server, m method, shards int, under conditions,
) (a, b *sweep, cells []string, err error) {
	a = &sweep{server: theirs, method: m, split: split{shard.UID, shards}, conditions: under}
	b = &sweep{server: mine, method: m, split: a.split, conditions: under}
	runs := c.runs
	if shards > 256 {
		runs = 1 // Stock takes more than a minute.
	}
	if err := c.inTurn(ctx, runs, a, b); err != nil {
		return nil, nil, nil, err
	}
	return a, b, []string{
		seconds(a.cpu), seconds(b.cpu), fmt.Sprintf("%.1f×", median(a.cpu)/median(b.cpu)), seconds(a.wall), seconds(b.wall),
	}, nil
}

func shardsSuite(ctx context.Context, c config) (*report, error) {
	result := newReport(append([]string{"objects", "method", "shards"}, versusHeader...)...)
	return result, withPair(ctx, c, nextPair, true, func(theirs, mine *server) error {
		var panels []panel
		for _, m := range []method{recordPages, podPages} {
			p := panel{title: m.kind}
			for _, shards := range c.shards {
				a, b, cells, err := c.versus(ctx, theirs, mine, m, shards, conditions{})
				if err != nil {
					return err
				}
				p.stock, p.ours = append(p.stock, median(a.cpu)), append(p.ours, median(b.cpu))
				result.add(append([]string{m.kind, m.name, fmt.Sprint(shards)}, cells...)...)
			}
			panels = append(panels, p)
		}
		result.svg = plot(fmt.Sprintf("Server CPU to list all shards of %d objects", c.pods), c.shards, panels)
		for _, under := range []conditions{{}, {uncompressed: true}, {uncompressed: true, ownConnection: true}} {
			_, _, cells, err := c.versus(ctx, theirs, mine, podList, 256, under)
			if err != nil {
				return err
			}
			result.add(append([]string{podList.kind, fmt.Sprint(podList.name, "; ", under), "256"}, cells...)...)
		}
		return nil
	})
}
