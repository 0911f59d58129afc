package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/test/internal/history"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// heapAlone starts one process, and returns its heap once it has reconciled that many objects.
func (l *controllerLab) heapAlone(ctx context.Context, objects int, flags ...string) (float64, error) {
	l.fleet.Kill()
	l.fleet.Args = slices.Concat([]string{"--history", l.file, "--childless"}, flags)
	if err := errors.Join(l.forgetGroup(ctx, bundles.LeaseNamespace), l.forget(),
		l.fleet.Grow(1)); err != nil {
		return 0, err
	}
	return l.heapAfter(ctx, objects)
}

// heapAfter returns the heap of the oldest process, once that many more reconciles have ended.
func (l *controllerLab) heapAfter(ctx context.Context, reconciles int) (float64, error) {
	if err := until(ctx, func() (bool, error) {
		time.Sleep(2 * time.Second)
		ended, err := l.events(history.Ended)
		return len(ended) >= reconciles, errors.Join(err, l.fleet.Crashed())
	}); err != nil {
		return 0, err
	}
	time.Sleep(2 * time.Second)
	heap, err := l.heaps(ctx, l.fleet.Running[0])
	if err != nil {
		return 0, err
	}
	return heap[0], nil
}

// heapDrained gives all objects of the one replica to a second, and returns the first's heap.
func (l *controllerLab) heapDrained(ctx context.Context, objects int) (float64, error) {
	group := l.client.CoordinationV1().Leases(bundles.LeaseNamespace)
	list, err := group.List(ctx, metav1.ListOptions{LabelSelector: leases.GroupLabel})
	if err != nil {
		return 0, err
	}
	for _, lease := range list.Items {
		if member, _ := leases.Read[leases.Member](&lease); member.Identity != "" {
			_, err = group.Patch(ctx, lease.Name, types.MergePatchType,
				fmt.Appendf(nil, `{"metadata":{"annotations":{%q:"true"}}}`, leases.DrainAnnotation), metav1.PatchOptions{})
		}
	}
	if err := errors.Join(err, l.forget(), l.fleet.Grow(1)); err != nil {
		return 0, err
	}
	return l.heapAfter(ctx, objects)
}

// heapSuite measures what sharding adds to a process that holds everything, and what is left when it holds nothing.
func heapSuite(ctx context.Context, c config) (*report, error) {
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
	objects := 2 * l.parents
	idle, err := l.heapAlone(ctx, 0, "--plain")
	l.fleet.Kill()
	if err := errors.Join(err, bundles.Create(ctx, l.objects, workload.Namespace, objects, 0)); err != nil {
		return nil, err
	}
	plain, alone, drained := make([]float64, c.runs), make([]float64, c.runs), make([]float64, c.runs)
	for i := range c.runs {
		var errs [3]error
		plain[i], errs[0] = l.heapAlone(ctx, objects, "--plain")
		alone[i], errs[1] = l.heapAlone(ctx, objects)
		drained[i], errs[2] = l.heapDrained(ctx, objects)
		if err := errors.Join(errs[:]...); err != nil {
			return nil, err
		}
	}
	result := newReport("live heap, above an idle plain manager", "result", "target")
	control, full, empty := median(plain)-idle, median(alone)-idle, median(drained)-idle
	result.add("a plain manager", fmt.Sprintf("%.1f MB", control), "")
	result.add("one replica alone", fmt.Sprintf("%.1f MB: %.2f×", full, full/control),
		verdict("at most 1.25×", full <= 1.25*control))
	result.add("the same, once it has been drained", fmt.Sprintf("%.1f MB: %.2f of that", empty, empty/full),
		verdict("under a fifth", empty < full/5))
	return result, nil
}
