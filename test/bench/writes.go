package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

const writesPerRound = 200

// writer churns one server. Every server gets the same writes.
type writer struct {
	*server
	pods, written int
	watched       bool
	undelivered   atomic.Int64
	cpu, latency  []float64 // seconds per write, for each round
}

// write updates a pod. One time in ten it deletes and creates it instead, which makes three events.
func (w *writer) write(ctx context.Context, n int) (err error) {
	i, events := n*7919%w.pods, int64(1)
	if n%10 == 0 {
		pods := w.client.CoreV1().Pods(workload.Namespace)
		events, err = 3, pods.Delete(ctx, workload.PodName(i), metav1.DeleteOptions{})
		if err == nil {
			_, err = pods.Create(ctx, workload.Pod(i), metav1.CreateOptions{})
		}
	} else {
		_, err = workload.Touch(ctx, w.client, i, n)
	}
	if w.watched {
		w.undelivered.Add(events)
	}
	return err
}

func (w *writer) round(ctx context.Context) error {
	const workers, requests = 2, writesPerRound * 1.1
	var wall time.Duration
	cpu, err := w.cpuDuring(func() error {
		began := time.Now()
		err := workload.Parallel(ctx, workers, writesPerRound, func(ctx context.Context, i int) error {
			return w.write(ctx, w.written+i)
		})
		wall = time.Since(began)
		return errors.Join(err, wait.PollUntilContextTimeout(ctx, time.Millisecond, time.Minute, true,
			func(context.Context) (bool, error) {
				return w.undelivered.Load() == 0, nil
			}))
	})
	w.written += writesPerRound
	w.cpu, w.latency = append(w.cpu, cpu/requests), append(w.latency, wall.Seconds()*workers/requests)
	return err
}

// watch opens a watch on each shard, or one unsharded watch for 0.
func (w *writer) watch(ctx context.Context, shards int, under conditions) error {
	now, err := w.client.CoreV1().Pods("").List(ctx, metav1.ListOptions{LabelSelector: "none"})
	if err != nil {
		return err
	}
	w.watched = true
	for i := range max(1, shards) {
		watcher, err := w.under(under)
		if err != nil {
			return err
		}
		stream, err := watcher.client.CoreV1().Pods("").Watch(ctx,
			metav1.ListOptions{ShardSelector: split{shard.UID, shards}.selector(i), ResourceVersion: now.ResourceVersion})
		if err != nil {
			return err
		}
		go func() {
			for event := range stream.ResultChan() {
				if event.Type != watch.Error {
					w.undelivered.Add(-1)
				}
			}
		}()
	}
	return nil
}

// phase is the medians of one stretch of churn.
type phase struct{ cpu, latency, heap float64 }

// churn takes the servers in turn, in short rounds, so that the machine's drift hits all alike.
func churn(ctx context.Context, rounds int, writers ...*writer) ([]phase, error) {
	for round := range rounds {
		for i := range writers {
			if err := writers[(i+round)%len(writers)].round(ctx); err != nil {
				return nil, err
			}
		}
	}
	phases := make([]phase, len(writers))
	for i, w := range writers {
		heap, err := w.LiveHeap(ctx)
		if err != nil {
			return nil, err
		}
		phases[i], w.cpu, w.latency = phase{median(w.cpu), median(w.latency), heap}, nil, nil
	}
	logf("%+v", phases)
	return phases, nil
}

// warmChurn is churn twice, with a stretch between. New watchers make the heap grow, and until the collector has made a
// round or two, writes pay for touching new memory.
func warmChurn(ctx context.Context, rounds int, writers ...*writer) (first, warm []phase, err error) {
	if first, err = churn(ctx, rounds, writers...); err != nil {
		return nil, nil, err
	}
	if _, err = churn(ctx, rounds, writers...); err != nil {
		return nil, nil, err
	}
	warm, err = churn(ctx, rounds, writers...)
	return first, warm, err
}

func writesSuite(ctx context.Context, c config) (*report, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	l, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer l.close()
	var writers []*writer
	for _, binary := range []string{stockNext, oursNext, oursNext} {
		s, err := l.start(ctx, binary, c.pods)
		if err != nil {
			return nil, err
		}
		writers = append(writers, &writer{server: s, pods: c.pods})
	}
	theirs, plain, sharded := writers[0], writers[1], writers[2]
	rounds := 15 * c.runs

	idle, err := churn(ctx, rounds, writers...)
	if err != nil {
		return nil, err
	}
	if _, err := podList.fetch(ctx, sharded.server, split{shard.UID, 1024}.selector(0)); err != nil {
		return nil, err
	}
	indexed, err := churn(ctx, rounds, plain, sharded)
	if err != nil {
		return nil, err
	}
	sharing, stopSharing := context.WithCancel(ctx)
	defer stopSharing()
	if err := errors.Join(theirs.watch(ctx, 1024, conditions{}), plain.watch(ctx, 0, conditions{}),
		sharded.watch(sharing, 1024, conditions{})); err != nil {
		return nil, err
	}
	_, watched, err := warmChurn(ctx, rounds/2, writers...)
	if err != nil {
		return nil, err
	}

	stopSharing()
	instead := func(shards int, under conditions) (first, warm []phase, err error) {
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		if err := errors.Join(awaitWatches(ctx, sharded.server, 0), sharded.watch(ctx, shards, under)); err != nil {
			return nil, nil, err
		}
		if first, warm, err = warmChurn(ctx, rounds/2, plain, sharded); err != nil {
			return nil, nil, err
		}
		defer func() { sharded.cpu, sharded.latency = nil, nil }()
		return first, warm, sharded.profile(ctx, fmt.Sprint("writes ", shards), func() error { return sharded.round(ctx) })
	}
	_, connected, connectedErr := instead(1024, conditions{uncompressed: true, ownConnection: true})
	manyAtFirst, many, err := instead(10000, conditions{})
	if err := errors.Join(connectedErr, err); err != nil {
		return nil, err
	}

	result := newReport("case", "baseline", "measure", "baseline's", "case's", "change", "target")
	add := func(name, baseline, measure, format string, scale, base, value, limit float64) {
		change, target := (value/base-1)*100, ""
		if limit > 0 {
			target = verdict(fmt.Sprintf("+%v%%", limit), change <= limit)
		}
		result.add(name, baseline, measure, fmt.Sprintf(format, base*scale), fmt.Sprintf(format, value*scale),
			fmt.Sprintf("%+.1f%%", change), target)
	}
	for _, row := range []struct {
		name, baseline      string
		base, value         phase
		cpuLimit, heapLimit float64
	}{
		{"no sharded client", "stock", idle[0], idle[1], 2, 2},
		{"the same (the noise)", "a second server of ours", idle[2], idle[1], 0, 0},
		{"index in use", "ours without", indexed[0], indexed[1], 3, 5},
		{"1,024 sharded watchers", "ours, one unsharded watcher", watched[1], watched[2], 15, 0},
		{"the same, with a connection each", "ours, one unsharded watcher", connected[0], connected[1], 15, 0},
		{"10,000 sharded watchers", "ours, one unsharded watcher", many[0], many[1], 15, 0},
		{"the same, just after they have connected", "ours, one unsharded watcher", manyAtFirst[0], manyAtFirst[1], 15, 0},
		{"1,024 sharded watchers", "stock, the same watchers", watched[0], watched[2], 0, 0},
	} {
		add(row.name, row.baseline, "CPU per write", "%.3f ms", 1e3, row.base.cpu, row.value.cpu, row.cpuLimit)
		if row.heapLimit > 0 {
			add("", "", "live heap", "%.1f MB", 1e-6, row.base.heap, row.value.heap, row.heapLimit)
		} else {
			add("", "", "latency", "%.2f ms", 1e3, row.base.latency, row.value.latency, 0)
		}
	}
	return result, nil
}
