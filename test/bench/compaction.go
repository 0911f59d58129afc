package main

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
)

// compactionSuite pages through 16 shards of pods that nobody has written since etcd was compacted.
func compactionSuite(ctx context.Context, c config) (*report, error) {
	l, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer l.close()
	pair, err := startPair(ctx, l, "--etcd-compaction-interval=10s")
	if err != nil {
		return nil, err
	}
	for _, s := range pair {
		pods := s.client.CoreV1().Pods("")
		before, err := pods.List(ctx, metav1.ListOptions{Limit: 1})
		if err != nil {
			return nil, err
		}
		if err := wait.PollUntilContextTimeout(ctx, time.Second, 2*time.Minute, false, func(ctx context.Context) (bool, error) {
			_, err := pods.List(ctx, metav1.ListOptions{Limit: 1, ResourceVersion: before.ResourceVersion})
			return apierrors.IsResourceExpired(err), nil
		}); err != nil {
			return nil, err
		}
	}
	var theirs, mine samples
	for range c.runs {
		for i, into := range []*samples{&theirs, &mine} {
			if err := syncAll(ctx, pair[i], pagedList, 16, c.pods, into); err != nil {
				return nil, err
			}
		}
	}
	result := newReport(syncHeader...)
	result.add(syncCells(theirs, mine)...)
	return result, nil
}
