package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/test/internal/cgroup"
	"github.com/kubeshard/kubeshard/test/internal/history"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// firstReconcile starts a new group of one replica, and returns the seconds until it works.
func (l *controllerLab) firstReconcile(ctx context.Context, binary string, wrapper []string) (float64, error) {
	defer l.fleet.Kill()
	l.fleet.Binary = binary
	err := errors.Join(l.forget(), l.forgetGroup(ctx, bundles.LeaseNamespace))
	began := time.Now()
	_, startErr := l.fleet.AddAs("only", "", wrapper)
	var started []history.Event
	if err := errors.Join(err, startErr, until(ctx, func() (_ bool, err error) {
		started, err = l.events(history.Started)
		return len(started) > 0, errors.Join(err, l.fleet.Crashed())
	})); err != nil {
		return 0, err
	}
	return started[0].Time.Sub(began).Seconds(), nil
}

// firstStartSuite compares a lone replica with one of the last release, both within a memory limit that is enough.
func firstStartSuite(ctx context.Context, c config) (_ *report, err error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	l, err := newControllerLab(ctx, base, stockNext)
	if err != nil {
		return nil, err
	}
	defer l.Kill()
	group, err := cgroup.New(256 << 20)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, group.Remove()) }()
	err = bundles.Create(ctx, l.objects, workload.Namespace, l.parents, 0)
	var released, present []float64
	for run := 0; run < c.runs && err == nil; run++ {
		before, beforeErr := l.firstReconcile(ctx, c.binary("../tools/replica-released"), group.Wrapper())
		now, nowErr := l.firstReconcile(ctx, c.binary("../tools/replica"), group.Wrapper())
		released, present, err = append(released, before), append(present, now), errors.Join(beforeErr, nowErr)
	}
	if err != nil {
		return nil, err
	}
	result := newReport("case", "result", "target")
	result.add("a single replica's first start, to its first reconcile",
		fmt.Sprintf("%.2f s, against %.2f s for the last release", median(present), median(released)),
		verdict("no slower", median(present) <= median(released)))
	return result, nil
}
