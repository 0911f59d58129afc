package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// openWatches returns the CPU seconds in which 1,024 watches open at a resourceVersion, and receive the events since.
func openWatches(ctx context.Context, s *server, from string, events int) (float64, error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if err := errors.Join(awaitWatches(ctx, s, 0), s.CollectGarbage(ctx)); err != nil {
		return 0, err
	}
	var undelivered sync.WaitGroup
	undelivered.Add(events)
	shards := split{shard.NamespacedName, 1024}
	return s.cpuDuring(func() error {
		err := workload.Parallel(ctx, 4, shards.shards, func(_ context.Context, i int) error {
			stream, err := s.client.CoreV1().Pods("").Watch(ctx,
				metav1.ListOptions{ShardSelector: shards.selector(i), ResourceVersion: from})
			if err != nil {
				return err
			}
			go func() {
				for event := range stream.ResultChan() {
					if event.Type == watch.Modified {
						undelivered.Done()
					}
				}
			}()
			return nil
		})
		if err == nil {
			undelivered.Wait()
			time.Sleep(100 * time.Millisecond) // A watch may still be walking past others' events.
		}
		return err
	})
}

func awaitWatches(ctx context.Context, s *server, n float64) error {
	return until(ctx, func() (bool, error) {
		time.Sleep(time.Second) // A scrape costs the server tens of milliseconds.
		metrics, err := s.Metrics(ctx)
		return err == nil && metrics.Sum("apiserver_watch_shards_total") == n, nil
	})
}

func measureResume(ctx context.Context, c config, s *server, result *report) error {
	events := c.pods / 5
	first, err := workload.Touch(ctx, s.client, 0, 0)
	if err != nil {
		return err
	}
	if err := workload.Parallel(ctx, 4, events-1, func(ctx context.Context, i int) error {
		_, err := workload.Touch(ctx, s.client, i+1, 1)
		return err
	}); err != nil {
		return err
	}
	last, err := workload.Touch(ctx, s.client, 0, 1)
	if err != nil {
		return err
	}
	var fresh, resumed []float64
	for range c.runs + 2 {
		a, errFresh := openWatches(ctx, s, last.ResourceVersion, 0)
		b, errResumed := openWatches(ctx, s, first.ResourceVersion, events)
		if err := errors.Join(errFresh, errResumed); err != nil {
			return err
		}
		fresh, resumed = append(fresh, a), append(resumed, b)
	}
	addRatio(result, fmt.Sprintf("1,024 watches that resume %d events back, and receive them", events), "new watches",
		resumed, fresh, 1.3)
	return nil
}

func addRatio(result *report, name, baseline string, values, base []float64, limit float64) {
	ratio, target := median(values)/median(base), ""
	if limit > 0 {
		target = verdict(fmt.Sprintf("%v×", limit), ratio <= limit)
	}
	result.add(name, seconds(values), baseline, seconds(base), fmt.Sprintf("%.2f×", ratio), target)
}

// restartCost returns the CPU seconds and the wall time from a server's start until all its informers watch again.
func restartCost(ctx context.Context, s *server, informers int) (cpu, wall float64, err error) {
	// Any cluster has had some write since a shard's last event, so the new cache cannot resume from that.
	_, err = s.client.CoreV1().ConfigMaps(workload.Namespace).Create(ctx,
		&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "write-"}}, metav1.CreateOptions{})
	began := time.Now()
	if err := errors.Join(err, s.Restart(ctx, serverFlags(s.prefix)...), s.awaitPods(ctx),
		awaitWatches(ctx, s, float64(informers))); err != nil {
		return 0, 0, err
	}
	used, err := s.CPU()
	return used.Seconds(), time.Since(began).Seconds(), err
}

func measureRestarts(ctx context.Context, c config, s *server, informers int) (cpu, wall []float64, err error) {
	ctx, stop := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	for _, ranges := range shard.All().Split(informers) {
		mine := informer.NewShard(s.client.Discovery(), ranges, informer.Options{})
		config := informer.Config{
			Resource: corev1.SchemeGroupVersion.WithResource("pods"),
			Source:   informer.From(s.client.CoreV1().Pods("")),
			Key:      shard.UID,
		}
		pods, err := informer.New(mine, config, 0, nil)
		if err != nil {
			return nil, nil, err
		}
		if err := pods.SetWatchErrorHandler(func(*cache.Reflector, error) {}); err != nil {
			return nil, nil, err
		}
		running.Go(func() { pods.RunWithContext(ctx) })
	}
	err = awaitWatches(ctx, s, float64(informers))
	for run := 0; run < c.runs && err == nil; run++ {
		var used, took float64
		used, took, err = restartCost(ctx, s, informers)
		cpu, wall = append(cpu, used), append(wall, took)
	}
	return cpu, wall, err
}

func cliffsSuite(ctx context.Context, c config) (*report, error) {
	result := newReport("server CPU for", "ours", "baseline", "baseline's", "ratio", "target")
	return result, withPair(ctx, c, defaultPair, false, func(theirs, mine *server) error {
		byLabel := &sweep{server: mine, method: podPages, split: split{shard.Label("app"), 64}}
		byUID := &sweep{server: mine, method: podPages, split: split{shard.UID, 64}}
		if err := c.inTurn(ctx, c.runs+2, byLabel, byUID); err != nil {
			return err
		}
		addRatio(result, "a paged list of 64 shards by a label", "by UID", byLabel.cpu, byUID.cpu, 1.3)
		if err := measureResume(ctx, c, mine, result); err != nil {
			return err
		}
		idle, _, errIdle := measureRestarts(ctx, c, mine, 0)
		cpu, wall, err := measureRestarts(ctx, c, mine, 256)
		stockCPU, stockWall, errStock := measureRestarts(ctx, c, theirs, 256)
		if err := errors.Join(errIdle, err, errStock); err != nil {
			return err
		}
		addRatio(result, "a restart under 256 informers", "ours with none", cpu, idle, 0)
		addRatio(result, "the same", "stock", cpu, stockCPU, 0)
		addRatio(result, "the same, in wall time until all watch again", "stock", wall, stockWall, 0)
		return nil
	})
}
