package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
)

const (
	loadPeriod, restPeriod = 10 * time.Second, 10 * time.Second
	steadyRate             = 100
	// With these, a replica can serve at most workerLimit changes in a second, and needs little of the processor for that.
	limitedWorkers, deployTime = 2, 100 * time.Millisecond
	workerLimit                = limitedWorkers * float64(time.Second/deployTime)
)

// sitesCost is what all replicas of a group use together.
type sitesCost struct{ heap, startBytes, loadBytes, restRequests float64 }

func (l *sitesLab) cost(ctx context.Context, replicas int, idleHeap float64) (cost sitesCost, err error) {
	if cost.startBytes, err = l.receivedDuring(func() error { return l.start(ctx, replicas) }); err != nil {
		return cost, err
	}
	before, errBefore := l.requests(ctx)
	time.Sleep(restPeriod)
	after, errAfter := l.requests(ctx)
	heaps, heapErr := liveHeaps(ctx, l.metrics, l.profiles)
	cost.restRequests, cost.heap = after-before, sum(heaps)-float64(len(heaps))*idleHeap
	cost.loadBytes, err = l.receivedDuring(func() error {
		_, err := l.change(ctx, steadyRate, loadPeriod)
		return err
	})
	logf("%d replicas: %+v, heaps %.0f", replicas, cost, heaps)
	return cost, errors.Join(errBefore, errAfter, heapErr, err)
}

// idleHeap is that of one process, before there are any Sites.
func (l *sitesLab) idleHeap(ctx context.Context, replicas int) (float64, error) {
	if err := l.start(ctx, replicas, "--skip-first-wait"); err != nil {
		return 0, err
	}
	heaps, err := liveHeaps(ctx, l.metrics, l.profiles)
	return sum(heaps), err
}

// throughHandoffs changes the shared Secret during a join and during a leave, and waits until all Sites show that.
func (l *sitesLab) throughHandoffs(ctx context.Context) error {
	err := errors.Join(l.start(ctx, 4), l.addReplica(ctx), l.world.ChangeCertificate(ctx), l.awaitShares(ctx))
	if err != nil {
		return err
	}
	go l.fleet.Remove(l.fleet.Running[0]).Stop()
	return errors.Join(l.world.ChangeCertificate(ctx), l.awaitShares(ctx), l.awaitConvergence(ctx))
}

// capacity returns the highest rate of changes at which the p99 is under a second, in steps of a twentieth of the
// limit.
func (l *sitesLab) capacity(ctx context.Context, replicas int) (float64, error) {
	err := l.start(ctx, replicas, "--workers", fmt.Sprint(limitedWorkers), "--deploy-time", deployTime.String())
	for twentieths := 21; twentieths > 0 && err == nil; twentieths-- {
		rate := workerLimit * float64(max(replicas, 1)*twentieths) / 20
		var seconds []float64
		if seconds, err = l.change(ctx, rate, loadPeriod); err == nil && quantile(seconds, 0.99) < 1 {
			return rate, nil
		}
	}
	return 0, err
}

// namespacesColumn returns the results on one server, in the order of the report's rows.
func namespacesColumn(ctx context.Context, l *sitesLab, c config) (cells []string, met []bool, err error) {
	plainIdle, plainErr := l.idleHeap(ctx, plainProcess)
	idle, err := l.idleHeap(ctx, 1)
	if err := errors.Join(plainErr, err, l.world.Populate(ctx, c.pods/10), l.awaitConvergence(ctx)); err != nil {
		return nil, nil, err
	}
	costs := map[int][]sitesCost{}
	for _, replicas := range slices.Repeat([]int{plainProcess, 4, 16}, c.runs) {
		cost, err := l.cost(ctx, replicas, map[bool]float64{true: plainIdle, false: idle}[replicas == plainProcess])
		if err != nil {
			return nil, nil, err
		}
		costs[replicas] = append(costs[replicas], cost)
	}
	medianOf := func(replicas int, field func(sitesCost) float64) float64 {
		var samples []float64
		for _, cost := range costs[replicas] {
			samples = append(samples, field(cost))
		}
		return median(samples)
	}
	ratio := func(replicas int, limit float64, field func(sitesCost) float64) {
		control := medianOf(plainProcess, field)
		times := medianOf(replicas, field) / control
		cells, met = append(cells, fmt.Sprintf("%.2f× of %.1f MB", times, control/1e6)), append(met, times <= limit)
	}
	ratio(4, 1.3, func(c sitesCost) float64 { return c.heap })
	ratio(16, 1.5, func(c sitesCost) float64 { return c.heap })
	for _, replicas := range []int{4, 16} {
		ratio(replicas, 1.5, func(c sitesCost) float64 { return c.startBytes })
		ratio(replicas, 1.5, func(c sitesCost) float64 { return c.loadBytes })
	}
	atRest := medianOf(16, func(c sitesCost) float64 { return c.restRequests })
	one, oneErr := l.capacity(ctx, plainProcess)
	five, fiveErr := l.capacity(ctx, 5)
	cells = append(cells, fmt.Sprintf("%.0f", atRest), fmt.Sprintf("%.2f× of %.0f", five/one, one), "equal")
	return cells, append(met, atRest == 0, five >= 4.5*one, true), errors.Join(oneErr, fiveErr, l.throughHandoffs(ctx))
}

// namespacesSuite measures the example that lists no types, beside the same program on a plain manager.
func namespacesSuite(ctx context.Context, c config) (*report, error) {
	rows := [][]string{
		{"heap above idle, all of 4 replicas", "at most 1.3×"}, {"the same, 16 replicas", "at most 1.5×"},
		{"bytes received by 4 replicas: the start", "at most 1.5×"}, {"a steady load", "at most 1.5×"},
		{"bytes received by 16 replicas: the start", "at most 1.5×"}, {"a steady load", "at most 1.5×"},
		{"requests of 16 replicas at rest, other than for Leases", "none"},
		{"changes a second with a p99 under 1 s, 5 replicas", "at least 4.5×"},
		{"the end state, after a join and a leave", "equal"}, // The suite fails if it is not.
	}
	var columns [][]string
	for _, s := range [][]string{{stockNext}, {ours}, {ours, controlplane.GateOff}} {
		cells, met, err := measureNamespaces(ctx, c, s[0], s[1:]...)
		if err != nil {
			return nil, fmt.Errorf("%v: %w", s, err)
		}
		logf("%v: %q", s, cells)
		if columns = append(columns, cells); s[0] == stockNext {
			for i := range rows {
				rows[i][1] = verdict(rows[i][1], met[i])
			}
		}
	}
	result := newReport("beside one plain process", "stock v1.38", "ours", "gate off", "target on stock v1.38")
	for i, row := range rows {
		result.add(row[0], columns[0][i], columns[1][i], columns[2][i], row[1])
	}
	result.headline = newReport("all replicas together, beside one plain process", "stock v1.38",
		"a server that cannot filter")
	for _, row := range []struct {
		name  string
		index int
	}{
		{"memory of 16 replicas", 1}, {"bytes that they receive for the same changes", 5},
		{"changes that 5 replicas serve in a second", 7},
	} {
		result.headline.add(row.name, columns[0][row.index], columns[2][row.index])
	}
	return result, nil
}

func measureNamespaces(ctx context.Context, c config, binary string, flags ...string) ([]string, []bool, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, nil, err
	}
	defer base.close()
	l, err := newSitesLab(ctx, base, binary, flags...)
	if err != nil {
		return nil, nil, err
	}
	defer l.close()
	return namespacesColumn(ctx, l, c)
}

// recipeSuite measures what the start of the example costs the server.
func recipeSuite(ctx context.Context, c config) (*report, error) {
	result := newReport("server CPU for a start", "one plain process", "16 replicas", "ratio")
	for i, binary := range nextPair {
		cpu, err := measureStarts(ctx, c, binary)
		if err != nil {
			return nil, err
		}
		result.add([]string{"stock v1.38", "ours"}[i], seconds(cpu[plainProcess]), seconds(cpu[16]),
			fmt.Sprintf("%.1f×", median(cpu[16])/median(cpu[plainProcess])))
	}
	return result, nil
}

// measureStarts returns the seconds of CPU, by the number of replicas.
func measureStarts(ctx context.Context, c config, binary string) (map[int][]float64, error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	l, err := newSitesLab(ctx, base, binary)
	if err != nil {
		return nil, err
	}
	defer l.close()
	if err := errors.Join(l.world.Populate(ctx, c.pods/10), l.start(ctx, plainProcess)); err != nil {
		return nil, err
	}
	samples := map[int][]float64{}
	for _, replicas := range slices.Repeat([]int{plainProcess, 16}, c.runs) {
		cpu, err := l.cpuDuring(func() error { return l.start(ctx, replicas) })
		if err != nil {
			return nil, err
		}
		samples[replicas] = append(samples[replicas], cpu)
	}
	return samples, nil
}
