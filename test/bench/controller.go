package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"k8s.io/client-go/dynamic"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/test/internal/history"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

const leaseDuration = 15 * time.Second // the default

// controllerLab runs the recording controller with the default timings.
type controllerLab struct {
	*server
	objects dynamic.NamespaceableResourceInterface
	fleet   *bundles.Fleet
	log     *history.Log
	file    string
	parents int
	message int
	// idle turns off the writes during handoffs.
	idle bool
}

// events returns those so far, of one kind or of all for "".
func (l *controllerLab) events(kind history.Kind) ([]history.Event, error) {
	events, err := l.log.Read()
	return slices.DeleteFunc(events, func(e history.Event) bool { return kind != "" && e.Kind != kind }), err
}

// forget empties the history, while no reconcile is running.
func (l *controllerLab) forget() error { return os.Truncate(l.file, 0) }

func (l *controllerLab) settled(ctx context.Context) error {
	return until(ctx, func() (bool, error) {
		time.Sleep(200 * time.Millisecond)
		_, err := bundles.Shares(ctx, l.client, l.fleet.Identities())
		return err == nil, l.fleet.Crashed()
	})
}

// quiet waits until the shares are even and nothing has been recorded for two seconds.
func (l *controllerLab) quiet(ctx context.Context) error {
	size := int64(-1)
	return errors.Join(l.settled(ctx), until(ctx, func() (bool, error) {
		time.Sleep(2 * time.Second)
		info, err := os.Stat(l.file)
		if err != nil || info.Size() == size {
			return true, err
		}
		size = info.Size()
		return false, nil
	}))
}

func (l *controllerLab) write(ctx context.Context, i, message int) error {
	sent := time.Now()
	generation, err := bundles.SetMessage(ctx, l.objects.Namespace(workload.Namespace), i, message)
	if err == nil {
		l.log.Record(history.Event{Kind: history.Wrote, Time: sent, Object: bundles.Name(i), Generation: generation})
	}
	return err
}

// cost starts a new group of n replicas, lets it sync and reconcile everything, and changes
// some parents. It returns the CPU seconds and the megabytes of heap of each replica.
func (l *controllerLab) cost(ctx context.Context, n, changes int) (cpu, heap []float64, err error) {
	l.fleet.Kill()
	if err := errors.Join(l.forgetGroup(ctx, bundles.LeaseNamespace), l.forget(),
		l.fleet.Grow(n), l.quiet(ctx)); err != nil {
		return nil, nil, err
	}
	l.message++
	if err := errors.Join(workload.Parallel(ctx, 4, changes, func(ctx context.Context, i int) error {
		return l.write(ctx, i, l.message)
	}), l.quiet(ctx)); err != nil {
		return nil, nil, err
	}
	for _, replica := range l.fleet.Running {
		used, err := replica.CPU()
		if err != nil {
			return nil, nil, err
		}
		cpu = append(cpu, used.Seconds())
	}
	heap, err = l.heaps(ctx, l.fleet.Running...)
	logf("%d replicas: CPU %.2f, heap %.1f", n, cpu, heap)
	return cpu, heap, err
}

// heaps returns the megabytes of live heap of some replicas, in no order.
func (l *controllerLab) heaps(ctx context.Context, replicas ...*bundles.Replica) (heap []float64, err error) {
	if err := l.forget(); err != nil {
		return nil, err
	}
	for _, replica := range replicas {
		replica.Signal(syscall.SIGUSR1)
	}
	err = until(ctx, func() (bool, error) {
		events, err := l.events(history.Heap)
		heap = nil
		for _, e := range events {
			heap = append(heap, float64(e.Bytes)/1e6)
		}
		return len(heap) == len(replicas), err
	})
	return heap, err
}

func newControllerLab(ctx context.Context, base *lab, binary string) (l *controllerLab, err error) {
	l = &controllerLab{file: filepath.Join(base.dir, "history"), parents: base.pods / 5}
	l.server, err = base.start(ctx, binary, 0)
	if err != nil {
		return nil, err
	}
	l.log, err = history.Open(l.file)
	if err != nil {
		return nil, err
	}
	l.fleet = &bundles.Fleet{
		Binary: base.binary("../tools/replica"),
		Args:   []string{"--history", l.file},
		Dir:    base.dir,
		Server: l.Server,
	}
	l.objects, err = bundles.Client(l.Config())
	return l, errors.Join(err, bundles.Install(ctx, l.Config()))
}

func controllerSuite(ctx context.Context, c config) (*report, error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	l, err := newControllerLab(ctx, base, ours)
	if err != nil {
		return nil, err
	}
	defer l.fleet.Kill()
	idleCPU, idleHeap, err := l.cost(ctx, 1, 0)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(bundles.Create(ctx, l.objects, workload.Namespace, l.parents, 0), l.quiet(ctx)); err != nil {
		return nil, err
	}
	cpu, heap := map[int][]float64{}, map[int][]float64{}
	for range c.runs {
		for _, n := range []int{1, 8} {
			cpus, heaps, err := l.cost(ctx, n, l.parents/5)
			if err != nil {
				return nil, err
			}
			cpu[n], heap[n] = append(cpu[n], median(cpus)-idleCPU[0]), append(heap[n], median(heaps)-idleHeap[0])
		}
	}
	result := newReport("measure", "result", "target")
	if err := l.handoffs(ctx, c.runs, result); err != nil {
		return nil, err
	}
	share := func(name, unit string, of map[int][]float64) {
		eighths := 8 * median(of[8]) / median(of[1])
		result.add(name+" of one of 8 replicas, above an idle one",
			fmt.Sprintf("%.2f %s, against %.2f %[2]s alone: %.2[4]f/8",
				median(of[8]), unit, median(of[1]), eighths), verdict("at most 1.25/8", eighths <= 1.25))
	}
	share("CPU", "s", cpu)
	share("live heap", "MB", heap)
	return result, nil
}
