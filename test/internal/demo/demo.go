// Package demo shows sharding on a real API server, and verifies what it shows.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"text/tabwriter"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/test/internal/controlplane"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// Options sizes the demo.
type Options struct{ Pods, Shards int }

const writers = 16

type replica struct {
	selector       keyspace.Selector
	synced         int
	syncTime       time.Duration
	events, strays atomic.Int64
}

// Run needs a server with no pods.
func Run(ctx context.Context, out io.Writer, server *controlplane.Server, options Options) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	client, err := workload.Client(server.Config())
	if err != nil {
		return err
	}
	book := newLedger()
	bar := newProgress(out, "Creating pods", options.Pods)
	if err := workload.Parallel(ctx, writers, options.Pods, func(ctx context.Context, i int) error {
		defer bar.step()
		return create(ctx, client, book, i)
	}); err != nil {
		return err
	}
	replicas := make([]*replica, options.Shards)
	for i := range replicas {
		replicas[i] = &replica{selector: keyspace.Selector{Ranges: []keyspace.Range{keyspace.Shard(uint64(i), uint64(options.Shards))}}}
		if err := replicas[i].start(ctx, client, book); err != nil {
			return err
		}
	}
	if err := churn(ctx, out, client, book, options.Pods); err != nil {
		return err
	}
	var writes int
	var verdict error
	_ = wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, 20*time.Second, false, func(context.Context) (bool, error) {
		writes, verdict = book.check()
		return verdict == nil, nil
	})
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "SHARD\tSTARTS AT\tSYNCED\tSYNC TIME\tEVENTS\t")
	for i, r := range replicas {
		start, _ := r.selector.Ranges[0].Bounds()
		fmt.Fprintf(table, "%d\t%s\t%d\t%v\t%d\t\n", i, start, r.synced, r.syncTime.Round(time.Millisecond), r.events.Load())
		if r.strays.Load() > 0 {
			verdict = errors.Join(verdict, fmt.Errorf("shard %d received %d objects of other shards", i, r.strays.Load()))
		}
	}
	if err := errors.Join(table.Flush(), verdict); err != nil {
		return err
	}
	fmt.Fprintf(out, "Verified: each of %d writes reached exactly one shard, exactly once.\n", writes)
	return reportIndex(ctx, out, server)
}

func (r *replica) start(ctx context.Context, client kubernetes.Interface, book *ledger) error {
	receive := func(pod *corev1.Pod, d delivery) {
		book.receive(d)
		if !keyspace.Set(r.selector.Ranges).Contains(r.selector.Locate(pod, nil, nil)) {
			r.strays.Add(1)
		}
	}
	began, pods := time.Now(), client.CoreV1().Pods("")
	list, err := pods.List(ctx, metav1.ListOptions{ShardSelector: r.selector.String()})
	if err != nil {
		return err
	}
	r.synced, r.syncTime = len(list.Items), time.Since(began)
	for i := range list.Items {
		receive(&list.Items[i], versionOf(&list.Items[i]))
	}
	stream, err := pods.Watch(ctx, metav1.ListOptions{ShardSelector: r.selector.String(), ResourceVersion: list.ResourceVersion})
	if err != nil {
		return err
	}
	go func() {
		for event := range stream.ResultChan() {
			if pod, ok := event.Object.(*corev1.Pod); ok {
				r.events.Add(1)
				if event.Type == watch.Deleted {
					receive(pod, deletionOf(pod))
				} else {
					receive(pod, versionOf(pod))
				}
			}
		}
	}()
	return nil
}
