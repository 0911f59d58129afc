package main

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
)

// compactionSuite pages through 16 shards of pods that nobody has written since etcd was compacted.
func compactionSuite(ctx context.Context, c config) (*report, error) {
	result := newReport(versusHeader...)
	return result, withPair(ctx, c, defaultPair, false, func(theirs, mine *server) error {
		if err := errors.Join(awaitCompaction(ctx, theirs), awaitCompaction(ctx, mine)); err != nil {
			return err
		}
		_, _, cells, err := c.versus(ctx, theirs, mine, podPages, 16, conditions{})
		result.add(cells...)
		return err
	}, "--etcd-compaction-interval=10s")
}

func awaitCompaction(ctx context.Context, s *server) error {
	pods := s.client.CoreV1().Pods("")
	before, err := pods.List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return err
	}
	return wait.PollUntilContextTimeout(ctx, time.Second, 2*time.Minute, false, func(ctx context.Context) (bool, error) {
		_, err := pods.List(ctx, metav1.ListOptions{Limit: 1, ResourceVersion: before.ResourceVersion})
		return apierrors.IsResourceExpired(err), nil
	})
}
