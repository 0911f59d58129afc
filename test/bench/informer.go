package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/kubeshard/kubeshard/internal/devcluster/process"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// until polls for up to five minutes.
func until(ctx context.Context, done func() (bool, error)) error {
	return wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, 5*time.Minute, true,
		func(context.Context) (bool, error) { return done() })
}

// nthUsage waits for a client's n-th report.
func nthUsage(ctx context.Context, p *process.Process, log string, n int) (usage clientUsage, err error) {
	err = until(ctx, func() (bool, error) {
		select {
		case <-p.Done():
			return false, p.Failure()
		default:
		}
		data, err := os.ReadFile(log)
		reports := 0
		for line := range strings.Lines(string(data)) {
			if json.Unmarshal([]byte(line), &usage) == nil {
				reports++
			}
		}
		return reports == n, err
	})
	return usage, err
}

// measureClients syncs one client of each kind, and runs them all through the same writes.
func measureClients(ctx context.Context, l *lab, w *writer, into map[string][]clientUsage) error {
	self, selfErr := os.Executable()
	kubeconfig, err := w.WriteKubeconfig()
	if err := errors.Join(selfErr, err); err != nil {
		return err
	}
	clients := map[string]*process.Process{}
	for _, kind := range []string{idleClient, wholeClient, localClient, shardedClient} {
		if clients[kind], err = process.Start(self, []string{clientCommand, kind, kubeconfig},
			filepath.Join(l.dir, kind)); err != nil {
			return err
		}
		defer clients[kind].Kill()
		if _, err := nthUsage(ctx, clients[kind], filepath.Join(l.dir, kind), 1); err != nil {
			return err
		}
	}
	for range max(1, l.pods/10/writesPerRound) {
		if err := w.round(ctx); err != nil {
			return err
		}
	}
	time.Sleep(time.Second)
	for kind, p := range clients {
		p.Signal(syscall.SIGUSR1)
		usage, err := nthUsage(ctx, p, filepath.Join(l.dir, kind), 2)
		if err != nil {
			return err
		}
		into[kind] = append(into[kind], usage)
	}
	return nil
}

// measureReshard returns the objects received for each one gained, when a shard of 1/16 doubles under churn
// and catches up.
func measureReshard(ctx context.Context, w *writer) (ratio float64, err error) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()
	running.Go(func() {
		for w.round(ctx) == nil {
		}
	})
	var received atomic.Int64
	parts := shard.All().Split(16)
	s := informer.NewShard(w.client.Discovery(), parts[0], informer.Options{})
	pods, err := informer.New(s, podConfig(countingPods(w.server, &received)), 0, nil)
	if err != nil {
		return 0, err
	}
	running.Go(func() { pods.RunWithContext(ctx) })
	if err := s.WaitForSync(ctx, parts[0]); err != nil {
		return 0, err
	}
	time.Sleep(time.Second)
	held, before := len(pods.GetStore().ListKeys()), received.Load()
	s.SetRanges(parts[0].Union(parts[9]))
	err = s.CatchUp(ctx, parts[9])
	return float64(received.Load()-before) / float64(len(pods.GetStore().ListKeys())-held), err
}

func informerSuite(ctx context.Context, c config) (*report, error) {
	l, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer l.close()
	s, err := l.start(ctx, ours, c.pods)
	if err != nil {
		return nil, err
	}
	w, usages := &writer{server: s, pods: c.pods}, map[string][]clientUsage{}
	for range c.runs {
		if err := measureClients(ctx, l, w, usages); err != nil {
			return nil, err
		}
	}
	logf("%+v", usages)
	if whole, local, sharded := usages[wholeClient][0].Pods, usages[localClient][0].Pods,
		usages[shardedClient][0].Pods; whole != c.pods || local != sharded {
		return nil, fmt.Errorf("the clients hold %d, %d and %d pods", whole, local, sharded)
	}
	var reshards []float64
	for range c.runs {
		ratio, err := measureReshard(ctx, w)
		if err != nil {
			return nil, err
		}
		reshards, w.written = append(reshards, ratio), w.written+writesPerRound
	}

	result := newReport("above an idle process", "unsharded informer", "1/16, filtered in the client",
		"1/16, filtered by the server", "target")
	for _, measure := range []struct {
		name, format string
		of           func(clientUsage) float64
	}{
		{"bytes received", "%.2f MB", func(u clientUsage) float64 { return u.Bytes / 1e6 }},
		{"CPU", "%.3f s", func(u clientUsage) float64 { return u.CPU }},
		{"live heap", "%.1f MB", func(u clientUsage) float64 { return u.Heap / 1e6 }},
	} {
		medianOf := func(kind string) float64 {
			var values []float64
			for _, usage := range usages[kind] {
				values = append(values, measure.of(usage))
			}
			return median(values)
		}
		above := func(kind string) float64 { return medianOf(kind) - medianOf(idleClient) }
		sixteenths := 16 * above(shardedClient) / above(wholeClient)
		target := verdict(fmt.Sprintf("%.2f/16 of unsharded, at most 1.25/16", sixteenths), sixteenths <= 1.25)
		if saving := above(localClient) / above(shardedClient); measure.name == "CPU" {
			target += "; " + verdict(fmt.Sprintf("%.1f× less than in the client, at least 10×", saving), saving >= 10)
		}
		result.add(measure.name, fmt.Sprintf(measure.format, above(wholeClient)),
			fmt.Sprintf(measure.format, above(localClient)), fmt.Sprintf(measure.format, above(shardedClient)), target)
	}
	result.add("objects received in a handoff, for each gained", "", "", fmt.Sprintf("%.3f", median(reshards)),
		verdict("at most 1.1", median(reshards) <= 1.1))
	return result, nil
}
