package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// handoffCost is what an informer receives as it gains an eighth of a quiet collection.
type handoffCost struct{ gained, syncing, pausing, pauseSeconds float64 }

// countingPods counts the pods in every list and watch.
func countingPods(s *server, received *atomic.Int64) informer.Source {
	pods := s.client.CoreV1().Pods("")
	return informer.Source{Object: &corev1.Pod{}, ListWatch: &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			list, err := pods.List(ctx, options)
			received.Add(int64(len(list.Items)))
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			stream, err := pods.Watch(ctx, options)
			if err != nil {
				return nil, err
			}
			return watch.Filter(stream, func(e watch.Event) (watch.Event, bool) {
				if e.Type != watch.Bookmark {
					received.Add(1)
				}
				return e, true
			}), nil
		},
	}}
}

func measureHandoff(ctx context.Context, s *server, key shard.Key, hash shard.Hash) (cost handoffCost, err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var received atomic.Int64
	eighths := shard.All().Split(8)
	mine := informer.NewShard(s.client.Discovery(), eighths[0], informer.Options{})
	pods, err := informer.New(mine, informer.Config{
		Resource: corev1.SchemeGroupVersion.WithResource("pods"), Source: countingPods(s, &received), Key: key, Hash: hash,
	}, 0, nil)
	if err != nil {
		return cost, err
	}
	go pods.RunWithContext(ctx)
	if err := mine.WaitForSync(ctx, eighths[0]); err != nil {
		return cost, err
	}
	before := len(pods.GetStore().ListKeys())
	received.Store(0)
	mine.SetRanges(eighths[0].Union(eighths[1]))
	err = mine.WaitForSync(ctx, eighths[1])
	cost.gained, cost.syncing = float64(len(pods.GetStore().ListKeys())-before), float64(received.Swap(0))
	// A handoff's claim is such a write. It moves the revision, and brings no event for pods.
	_, writeErr := s.client.CoreV1().ConfigMaps(workload.Namespace).Create(ctx,
		&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{GenerateName: "claim-"}}, metav1.CreateOptions{})
	start := time.Now()
	err = errors.Join(err, writeErr, mine.CatchUp(ctx, eighths[1]))
	cost.pausing, cost.pauseSeconds = float64(received.Load()), time.Since(start).Seconds()
	return cost, err
}

func catchUpSuite(ctx context.Context, c config) (*report, error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	result := newReport("server and key", "received for each object gained", "objects received in the pause",
		"the pause's catch-up", "target")
	for _, row := range []struct {
		name, binary string
		key          shard.Key
		hash         shard.Hash
		local        bool
	}{
		{"ours, the default key", ours, shard.NamespacedName, "", false},
		{"stock v1.38, UID with FNV1a, which it filters", stockNext, shard.UID, shard.FNV1a, false},
		{"stock v1.38, the default key, filtered in the client", stockNext, shard.NamespacedName, "", true},
	} {
		s, err := base.start(ctx, row.binary, c.pods/5)
		if err != nil {
			return nil, err
		}
		var ratios, pausing, seconds []float64
		for range 2*c.runs + 1 {
			cost, err := measureHandoff(ctx, s, row.key, row.hash)
			if err != nil {
				return nil, err
			}
			ratios, pausing, seconds = append(ratios, (cost.syncing+cost.pausing)/cost.gained), append(pausing,
				cost.pausing), append(seconds, cost.pauseSeconds)
		}
		s.Kill()
		target := verdict("at most 1.1", median(ratios) <= 1.1)
		if row.local {
			target = verdict("no full list in the pause", median(pausing) < float64(c.pods/5))
		}
		result.add(row.name, fmt.Sprintf("%.3f", median(ratios)), fmt.Sprintf("%.0f", median(pausing)),
			fmt.Sprintf("%.2f s", median(seconds)), target)
	}
	return result, nil
}
