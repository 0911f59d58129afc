package main

import (
	"context"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// Stock v1.38 starts new watches only ten times a second. With few at a time, its idle work would be counted too.
const overheadRequests, overheadClients = 4000, 64

// costOf returns the server's CPU in milliseconds for one of many requests.
func (s *server) costOf(ctx context.Context, request func(context.Context) error) (float64, error) {
	cpu, err := s.cpuDuring(func() error {
		return workload.Parallel(ctx, overheadClients, overheadRequests, func(ctx context.Context, _ int) error {
			return request(ctx)
		})
	})
	return 1e3 * cpu / overheadRequests, err
}

// overheadSuite measures requests that return no object. Those without a selector run none of our code, and so show the
// floor that upstream's filters and its consistent read set.
func overheadSuite(ctx context.Context, c config) (*report, error) {
	result := newReport("server CPU for a request that returns nothing", "ours", "the floor", "ours above it")
	return result, withPair(ctx, c, nextPair, false, func(theirs, mine *server) error {
		empty := split{shard.NamespacedName, 1 << 40}.selector(0)
		for _, m := range []method{podPages, podWatchList} {
			var sharded, floor []float64
			for range c.runs + 2 {
				ours, err := mine.costOf(ctx, func(ctx context.Context) error {
					_, err := m.fetch(ctx, mine, empty)
					return err
				})
				stock, stockErr := theirs.costOf(ctx, func(ctx context.Context) error {
					_, err := m.fetch(ctx, theirs.in(metav1.NamespacePublic), "")
					return err
				})
				if err := errors.Join(err, stockErr); err != nil {
					return err
				}
				sharded, floor = append(sharded, ours), append(floor, stock)
			}
			result.add(m.name, fmt.Sprintf("%.3f ms", median(sharded)), fmt.Sprintf("%.3f ms", median(floor)),
				fmt.Sprintf("%+.3f ms", median(sharded)-median(floor)))
		}
		return nil
	})
}
