package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// A method fetches one shard and returns its size.
type method struct {
	name  string
	fetch func(ctx context.Context, s *server, selector string) (int, error)
}

var (
	plainList = method{"LIST", func(ctx context.Context, s *server, selector string) (int, error) { return list(ctx, s, selector, 0) }}
	pagedList = method{"paged LIST", func(ctx context.Context, s *server, selector string) (int, error) { return list(ctx, s, selector, 500) }}
	methods   = []method{plainList, pagedList, {"WatchList", watchList}}
)

func list(ctx context.Context, s *server, selector string, limit int64) (pods int, err error) {
	for options := (metav1.ListOptions{ShardSelector: selector, Limit: limit}); ; {
		page, err := s.client.CoreV1().Pods("").List(ctx, options)
		if err != nil {
			return 0, err
		}
		if pods, options.Continue = pods+len(page.Items), page.Continue; options.Continue == "" {
			return pods, nil
		}
	}
}

func watchList(ctx context.Context, s *server, selector string) (pods int, err error) {
	stream, err := s.client.CoreV1().Pods("").Watch(ctx, metav1.ListOptions{
		ShardSelector: selector, SendInitialEvents: new(true), AllowWatchBookmarks: true, ResourceVersionMatch: metav1.ResourceVersionMatchNotOlderThan,
	})
	if err != nil {
		return 0, err
	}
	defer stream.Stop()
	for event := range stream.ResultChan() {
		if event.Type == watch.Bookmark {
			return pods, nil
		}
		pods++
	}
	return 0, errors.New("the watch ended before its initial events did")
}

// uidShard returns the selector of shard i of n, or none for n = 0.
func uidShard(i, n int) string {
	if n == 0 {
		return ""
	}
	return keyspace.Selector{Ranges: []keyspace.Range{keyspace.Shard(uint64(i), uint64(n))}}.String()
}

// samples holds the seconds that each run took.
type samples struct{ cpu, wall []float64 }

// syncAll fetches every shard, four at a time, and adds the cost to into.
func syncAll(ctx context.Context, s *server, m method, shards, pods int, into *samples) error {
	if err := s.CollectGarbage(ctx); err != nil {
		return err
	}
	var fetched atomic.Int64
	began := time.Now()
	cpu, err := s.cpuDuring(func() error {
		return workload.Parallel(ctx, 4, max(1, shards), func(ctx context.Context, i int) error {
			n, err := m.fetch(ctx, s, uidShard(i, shards))
			fetched.Add(int64(n))
			return err
		})
	})
	if err == nil && int(fetched.Load()) != pods {
		err = fmt.Errorf("%s of %d shards fetched %d of %d pods", m.name, shards, fetched.Load(), pods)
	}
	into.cpu, into.wall = append(into.cpu, cpu), append(into.wall, time.Since(began).Seconds())
	return err
}

// compareSync alternates between the two servers.
func compareSync(ctx context.Context, c config, pair [2]*server, m method, shards int) (theirs, mine samples, err error) {
	runs := c.runs
	if shards <= 16 {
		runs = 2*c.runs + 1 // These are short, and the two servers are close.
	}
	for range runs {
		if err := errors.Join(syncAll(ctx, pair[0], m, shards, c.pods, &theirs), syncAll(ctx, pair[1], m, shards, c.pods, &mine)); err != nil {
			return theirs, mine, err
		}
	}
	logf("%s, %d shards: stock %.2f, ours %.2f", m.name, shards, theirs.cpu, mine.cpu)
	return theirs, mine, nil
}

// startPair starts stock and ours.
func startPair(ctx context.Context, l *lab, flags ...string) (pair [2]*server, err error) {
	for i, binary := range []string{stock, ours} {
		if pair[i], err = l.start(ctx, binary, l.pods, flags...); err != nil {
			break
		}
	}
	return pair, err
}

func syncCells(theirs, mine samples) []string {
	seconds := func(values []float64) string { return fmt.Sprintf("%.2f s", median(values)) }
	return []string{seconds(theirs.cpu), seconds(mine.cpu), fmt.Sprintf("%.2f×", median(theirs.cpu)/median(mine.cpu)), seconds(theirs.wall), seconds(mine.wall)}
}

var syncHeader = []string{"stock CPU", "our CPU", "stock ÷ ours", "stock latency", "our latency"}

func syncSuite(ctx context.Context, c config) (*report, error) {
	l, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer l.close()
	pair, err := startPair(ctx, l)
	if err != nil {
		return nil, err
	}
	result := newReport(append(append([]string{"method", "shards"}, syncHeader...), "target")...)
	var panels []panel
	for _, m := range methods {
		p := panel{title: m.name}
		for _, shards := range append([]int{0}, c.shards...) {
			theirs, mine, err := compareSync(ctx, c, pair, m, shards)
			if err != nil {
				return nil, err
			}
			label, target := "unsharded", ""
			if shards > 0 {
				want := max(1, map[int]float64{64: 2.5, 256: 8, 1024: 20}[shards])
				label, target = strconv.Itoa(shards), verdict(fmt.Sprintf("%v×", want), median(theirs.cpu) >= want*median(mine.cpu))
				p.stock, p.ours = append(p.stock, median(theirs.cpu)), append(p.ours, median(mine.cpu))
			}
			result.add(append(append([]string{m.name, label}, syncCells(theirs, mine)...), target)...)
		}
		panels = append(panels, p)
	}
	result.svg = plot(fmt.Sprintf("Server CPU to sync all shards of %d pods", c.pods), c.shards, panels)
	return result, nil
}
