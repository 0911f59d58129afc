package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/kubeshard/kubeshard/test/internal/workload"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

const (
	rollouts, limitedRollouts = 60, 16
	probedTenants             = 20
	probePeriod               = 200 * time.Millisecond
)

// rolloutCost is in seconds. The managers' CPU is the mean of their processes.
type rolloutCost struct{ managerCPU, serverCPU, elapsed float64 }

// await returns once a Deployment that was just written has been observed, and is as wanted.
func await(
	ctx context.Context, events watch.Interface, generation int64, wanted func(appsv1.DeploymentStatus) bool,
) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case event, open := <-events.ResultChan():
			d, ok := event.Object.(*appsv1.Deployment)
			if !open || !ok {
				return watchtools.ErrWatchClosed
			}
			if d.Status.ObservedGeneration >= generation && wanted(d.Status) {
				return nil
			}
		}
	}
}

// change patches a Deployment, and waits for its controller.
func change(
	ctx context.Context,
	t workloads.Tenant,
	events watch.Interface,
	name, spec string,
	wanted func(appsv1.DeploymentStatus) bool,
) error {
	d, err := t.Client.AppsV1().Deployments(t.Namespace).Patch(ctx, name, types.StrategicMergePatchType,
		[]byte(`{"spec":`+spec+`}`), metav1.PatchOptions{})
	if err != nil {
		return err
	}
	return await(ctx, events, d.Generation, wanted)
}

func watchOne(ctx context.Context, t workloads.Tenant, name string) (watch.Interface, error) {
	return t.Client.AppsV1().Deployments(t.Namespace).Watch(ctx, metav1.SingleObject(metav1.ObjectMeta{Name: name}))
}

// rollOut gives one Deployment in each of n namespaces a new image, all at once. Each call takes other Deployments.
func (l *managerLab) rollOut(ctx context.Context, n int) (cost rolloutCost, err error) {
	l.version++
	name := deploymentName(1 + l.version%(deploymentsEach-1))
	image := fmt.Sprintf(`{"template":{"spec":{"containers":[{"name":"app","image":"example.com/app:v%d"}]}}}`, l.version)
	before, beforeErr := l.cpu()
	start := time.Now()
	cost.serverCPU, err = l.server.cpuDuring(func() error {
		return workload.Parallel(ctx, n, min(n, len(l.tenants)), func(ctx context.Context, i int) error {
			events, err := watchOne(ctx, l.tenants[i], name)
			if err != nil {
				return err
			}
			defer events.Stop()
			return change(ctx, l.tenants[i], events, name, image, func(s appsv1.DeploymentStatus) bool {
				return s.Replicas == podsEach && s.UpdatedReplicas == podsEach && s.AvailableReplicas == podsEach
			})
		})
	})
	cost.elapsed = time.Since(start).Seconds()
	after, afterErr := l.cpu()
	cost.managerCPU = (after - before).Seconds() / float64(len(l.running))
	return cost, errors.Join(beforeErr, err, afterErr)
}

// pauses returns, for some namespaces, the longest time between two answers to a probe while restart runs.
func (l *managerLab) pauses(ctx context.Context, run int, restart func() error) ([]float64, error) {
	longest := make([]float64, min(probedTenants, len(l.tenants)))
	probes, ctx := errgroup.WithContext(ctx)
	restarted := make(chan struct{})
	for i := range longest {
		probes.Go(func() error {
			t := l.tenants[(run*probedTenants+i)%len(l.tenants)]
			events, err := watchOne(ctx, t, deploymentName(0))
			if err != nil {
				return err
			}
			defer events.Stop()
			for answered := time.Now(); ; {
				select {
				case <-restarted:
					return nil
				case <-time.After(probePeriod):
				}
				spec := fmt.Sprintf(`{"revisionHistoryLimit":%d}`, 20+time.Now().UnixMilli()%1000000)
				if err := change(ctx, t, events, deploymentName(0), spec, func(appsv1.DeploymentStatus) bool {
					return true
				}); err != nil {
					return err
				}
				longest[i], answered = max(longest[i], time.Since(answered).Seconds()), time.Now()
			}
		})
	}
	time.Sleep(time.Second)
	err := restart()
	time.Sleep(time.Second)
	close(restarted)
	return longest, errors.Join(err, probes.Wait())
}

// managerFigures is what was measured of one program.
type managerFigures struct {
	idleHeap                             float64
	heap, cpu, serverCPU, elapsed, pause []float64
	limited                              float64
}

func (l *managerLab) measure(ctx context.Context, program string, run int, into *managerFigures) error {
	flags := noLimit
	if program == workloads.Stock {
		flags = append([]string{"--leader-elect=true"}, noLimit...)
	}
	if err := l.replace(ctx, program, flags...); err != nil {
		return err
	}
	heap, heapErr := l.heap(ctx)
	cost, err := l.rollOut(ctx, rollouts)
	if err := errors.Join(heapErr, err); err != nil {
		return err
	}
	pauses, err := l.pauses(ctx, run, func() error {
		for range len(l.running) {
			if err := l.add(ctx, program, flags...); err != nil {
				return err
			}
			l.stopOldest()
		}
		return nil
	})
	logf("%s: %.1f MB, %+v, the longest pause %.2f s", program, heap, cost, slices.Max(pauses))
	into.heap, into.cpu, into.serverCPU = append(into.heap, heap-into.idleHeap), append(into.cpu,
		cost.managerCPU), append(into.serverCPU, cost.serverCPU)
	into.elapsed, into.pause = append(into.elapsed, cost.elapsed), append(into.pause, pauses...)
	return err
}

func workloadsSuite(ctx context.Context, c config) (*report, error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	l, err := newManagerLab(ctx, base)
	if err != nil {
		return nil, err
	}
	defer l.killAll()
	go workloads.RunKubelet(ctx, l.server.client)
	programs := []string{workloads.Sharded, workloads.Stock}
	figures := map[string]*managerFigures{workloads.Sharded: {}, workloads.Stock: {}}
	for _, program := range programs {
		if err := l.replace(ctx, program, noLimit...); err != nil {
			return nil, err
		}
		figures[program].idleHeap, err = l.heap(ctx)
		if err != nil {
			return nil, err
		}
	}
	if err := l.fill(ctx); err != nil {
		return nil, err
	}
	for run := range c.runs {
		for _, program := range programs {
			if err := l.measure(ctx, program, run, figures[program]); err != nil {
				return nil, err
			}
		}
	}
	for _, program := range programs {
		if err := l.replace(ctx, program); err != nil {
			return nil, err
		}
		cost, err := l.rollOut(ctx, limitedRollouts)
		if err != nil {
			return nil, err
		}
		figures[program].limited = limitedRollouts * podsEach / cost.elapsed
	}
	return workloadsReport(figures[workloads.Stock], figures[workloads.Sharded]), nil
}

func workloadsReport(theirs, own *managerFigures) *report {
	result := newReport("measure", "stock", "four replicas", "target")
	add := func(name, format string, stock, sharded float64, target string) {
		result.add(name, fmt.Sprintf(format, stock), fmt.Sprintf(format, sharded), target)
	}
	addShare := func(name, format string, stock, sharded []float64, most float64) {
		quarters := managerReplicas * median(sharded) / median(stock)
		add(name, format, median(stock), median(sharded),
			verdict(fmt.Sprintf("%.2f/4, at most %v/4", quarters, most), quarters <= most))
	}
	addShare("live heap of a process, above an idle one", "%.1f MB", theirs.heap, own.heap, 1.25)
	addShare("CPU of a process for the rollouts", "%.2f s", theirs.cpu, own.cpu, 1.4)
	ratio, pause := median(own.serverCPU)/median(theirs.serverCPU), quantile(own.pause, 0.99)
	add("the API server's CPU for them", "%.1f s", median(theirs.serverCPU), median(own.serverCPU),
		verdict(fmt.Sprintf("%.2f×, at most 1.1×", ratio), ratio <= 1.1))
	add("a namespace's longest pause in a rolling restart, median", "%.2f s", median(theirs.pause), median(own.pause), "")
	add("the same, p99", "%.2f s", quantile(theirs.pause, 0.99), pause, verdict("under 1 s", pause < 1))
	add("pods replaced in a second, with no rate limit", "%.0f",
		rollouts*podsEach/median(theirs.elapsed), rollouts*podsEach/median(own.elapsed), "")
	add("the same, at the default 20 requests a second", "%.1f", theirs.limited, own.limited, "")
	return result
}
