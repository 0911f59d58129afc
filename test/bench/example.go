package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/test/internal/workload"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

const (
	exampleCopies = 2
	// exampleRequeue makes the example check every Bundle within the time that its reads are counted.
	exampleRequeue = 10 * time.Second
)

// exampleLab runs the example controller as it is shipped.
type exampleLab struct {
	*server
	fleet *bundles.Fleet
}

// exampleCost is what a group of the example's replicas uses at rest.
type exampleCost struct {
	heapMB            float64 // the median of the replicas
	reads, reconciles float64 // in all
}

func freeAddress(ctx context.Context) (string, error) {
	port, err := controlplane.FreePort(ctx, 0)
	return fmt.Sprint("127.0.0.1:", port), err
}

// scrape returns one metric's value in each replica.
func scrape(ctx context.Context, addresses []string, name string) (values []float64, err error) {
	for _, address := range addresses {
		body, err := workloads.Fetch(ctx, "http://"+address+"/metrics")
		if err != nil {
			return nil, err
		}
		metrics, err := controlplane.ParseMetrics(body)
		if err != nil {
			return nil, err
		}
		values = append(values, metrics.Sum(name))
	}
	return values, nil
}

// liveHeaps collects each replica's garbage, and returns the bytes that are left.
func liveHeaps(ctx context.Context, metrics, profiles []string) ([]float64, error) {
	for _, address := range slices.Repeat(profiles, 2) {
		if _, err := workloads.Fetch(ctx, "http://"+address+"/debug/pprof/heap?gc=1"); err != nil {
			return nil, err
		}
	}
	return scrape(ctx, metrics, "go_gc_heap_live_bytes")
}

// counts returns the server's GETs and LISTs of the example's types, and the replicas' reconciles.
func (l *exampleLab) counts(ctx context.Context, addresses []string) (reads, reconciles float64, err error) {
	metrics, err := l.Metrics(ctx)
	each, scrapeErr := scrape(ctx, addresses, "controller_runtime_reconcile_total")
	for _, value := range each {
		reconciles += value
	}
	for _, resource := range []string{"resource=bundles", "resource=configmaps"} {
		reads += metrics.Sum("apiserver_request_total", resource,
			"verb=GET") + metrics.Sum("apiserver_request_total", resource, "verb=LIST")
	}
	return reads, reconciles, errors.Join(err, scrapeErr)
}

// start replaces the group with one of n replicas, and returns the addresses of their metrics and profiles.
func (l *exampleLab) start(ctx context.Context, n, parents int) (metrics, profiles []string, err error) {
	l.fleet.Kill()
	if err := l.forgetGroup(ctx, bundles.LeaseNamespace); err != nil {
		return nil, nil, err
	}
	for i := range n {
		metricsAddress, metricsErr := freeAddress(ctx)
		profileAddress, profileErr := freeAddress(ctx)
		metrics, profiles = append(metrics, metricsAddress), append(profiles, profileAddress)
		l.fleet.Args = []string{
			"--requeue-interval", exampleRequeue.String(), "--metrics-address", metrics[i], "--pprof-address", profiles[i],
		}
		if err := errors.Join(metricsErr, profileErr, l.fleet.Grow(1)); err != nil {
			return nil, nil, err
		}
	}
	return metrics, profiles, until(ctx, func() (bool, error) {
		time.Sleep(3 * time.Second)
		_, err := bundles.Shares(ctx, l.client, l.fleet.Identities())
		return err == nil && bundles.Converged(ctx, l.client, workload.Namespace, parents) == nil, l.fleet.Crashed()
	})
}

func (l *exampleLab) cost(ctx context.Context, n, parents int) (cost exampleCost, err error) {
	metrics, profiles, err := l.start(ctx, n, parents)
	if err != nil {
		return cost, err
	}
	time.Sleep(3 * time.Second) // The last handoff may still be catching up.
	readsBefore, reconcilesBefore, errBefore := l.counts(ctx, metrics)
	time.Sleep(exampleRequeue + 2*time.Second)
	reads, reconciles, err := l.counts(ctx, metrics)
	heaps, heapErr := liveHeaps(ctx, metrics, profiles)
	if err := errors.Join(errBefore, err, heapErr); err != nil {
		return cost, err
	}
	cost = exampleCost{median(heaps) / 1e6, reads - readsBefore, reconciles - reconcilesBefore}
	logf("%d replicas of the example: %+v", n, cost)
	return cost, nil
}

func exampleSuite(ctx context.Context, c config) (*report, error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	s, err := base.start(ctx, ours, 0)
	if err != nil {
		return nil, err
	}
	l := &exampleLab{s, &bundles.Fleet{Binary: c.binary("example-controller"), Dir: base.dir, Server: s.Server}}
	defer l.fleet.Kill()
	objects, err := bundles.Client(l.Config())
	if err := errors.Join(err, bundles.Install(ctx, l.Config())); err != nil {
		return nil, err
	}
	parents := c.pods / 10
	idle, err := l.cost(ctx, 1, 0)
	if err := errors.Join(err, bundles.Create(ctx, objects, workload.Namespace, parents, exampleCopies)); err != nil {
		return nil, err
	}
	if err := until(ctx, func() (bool, error) {
		time.Sleep(5 * time.Second)
		return bundles.Converged(ctx, l.client, workload.Namespace, parents) == nil, l.fleet.Crashed()
	}); err != nil {
		return nil, err
	}
	heaps := map[int][]float64{}
	var reads, reconciles float64
	for _, n := range slices.Repeat([]int{1, 8}, c.runs) {
		cost, err := l.cost(ctx, n, parents)
		if err != nil {
			return nil, err
		}
		heaps[n] = append(heaps[n], cost.heapMB-idle.heapMB)
		if n == 8 {
			reads, reconciles = reads+cost.reads, reconciles+cost.reconciles
		}
	}
	result, eighths := newReport("measure", "result", "target"), 8*median(heaps[8])/median(heaps[1])
	result.add("live heap of one of 8 replicas, above an idle one",
		fmt.Sprintf("%.1f MB, against %.1f MB alone: %.2f/8",
			median(heaps[8]), median(heaps[1]), eighths), verdict("at most 1.25/8", eighths <= 1.25))
	result.add("GETs and LISTs by 8 replicas at rest", fmt.Sprintf("%.0f, in %.0f reconciles", reads, reconciles),
		verdict("none", reads == 0 && reconciles > 0))
	return result, nil
}
