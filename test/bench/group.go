package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

const (
	renewPeriod = 2 * time.Second // the default
	restSample  = 3 * renewPeriod
)

// groupLab measures groups of coordinators, each new one in place of the last.
type groupLab struct {
	*server
	*report
	runs   int
	groups int
}

func (l *groupLab) with(ctx context.Context, n int, measure func(*swarm) error) error {
	l.groups++
	s := newSwarm(l.server, fmt.Sprint("group-", l.groups), coordinator.Timings{SkipFirstWait: true})
	defer s.end()
	if err := s.grow(ctx, n); err != nil {
		return err
	}
	if _, err := s.settle(ctx, time.Now()); err != nil {
		return err
	}
	err := errors.Join(sleep(ctx, 2*renewPeriod), measure(s))
	if s.overlaps > 0 {
		err = errors.Join(err, fmt.Errorf("%d gains were of ranges that had an owner", s.overlaps))
	}
	return err
}

func (l *groupLab) eventsAtRest(ctx context.Context, s *swarm) (traffic, error) {
	t, err := s.trafficDuring(ctx, func() error { return sleep(ctx, restSample) })
	n := len(s.current())
	each := t.events / (float64(n) * float64(restSample/renewPeriod))
	l.add(fmt.Sprintf("events for each renewal, %d replicas at rest", n),
		fmt.Sprintf("%.1f; %.0f kB/s in all", each, t.bytes/restSample.Seconds()/1e3), verdict("at most 8", each <= 8))
	return t, err
}

// joinAndLeave adds a member and removes it again. The traffic at rest is taken off.
func (l *groupLab) joinAndLeave(ctx context.Context, s *swarm, rest traffic) error {
	var joins, leaves, bytes []float64
	for range 2*l.runs + 1 {
		began := time.Now()
		t, err := s.trafficDuring(ctx, func() error {
			start := time.Now()
			m, err := s.join(ctx)
			if err != nil {
				return err
			}
			joined, joinErr := s.settle(ctx, start)
			time.Sleep(500 * time.Millisecond)
			start = time.Now()
			s.leave(m)
			left, err := s.settle(ctx, start)
			joins, leaves = append(joins, joined), append(leaves, left)
			return errors.Join(joinErr, err, sleep(ctx, 500*time.Millisecond))
		})
		if err != nil {
			return err
		}
		bytes = append(bytes, t.bytes-rest.bytes*time.Since(began).Seconds()/restSample.Seconds())
	}
	n := len(s.current())
	l.add(fmt.Sprintf("a join, and a leave, among %d", n),
		fmt.Sprintf("%.2f s and %.2f s; %.1f kB for each replica",
			median(joins), median(leaves), median(bytes)/float64(n)/1e3),
		verdict("under 1 s", max(median(joins), median(leaves)) < 1))
	return nil
}

func (l *groupLab) coresDuring(ctx context.Context) (float64, error) {
	var samples []float64
	for range l.runs {
		used, err := l.cpuDuring(func() error { return sleep(ctx, restSample) })
		if err != nil {
			return 0, err
		}
		samples = append(samples, used/restSample.Seconds())
	}
	return median(samples), nil
}

// cpuAtRest ends the group, and renews its members' Leases with no watcher as the baseline.
func (l *groupLab) cpuAtRest(ctx context.Context, s *swarm) error {
	n := len(s.current())
	watched, err := l.coresDuring(ctx)
	s.end()
	client := l.client.CoordinationV1().Leases(workload.Namespace)
	list, listErr := client.List(ctx, metav1.ListOptions{LabelSelector: leases.GroupLabel + "=" + s.group})
	if err := errors.Join(err, listErr); err != nil {
		return err
	}
	renewing, stop := context.WithCancel(ctx)
	var renewers errgroup.Group
	for i := range list.Items {
		if lease := &list.Items[i]; lease.Name != leases.PlanName(s.group) {
			renewers.Go(func() (err error) {
				for next := time.Now().Add(rand.N(renewPeriod)); err == nil &&
					sleep(renewing, time.Until(next)) == nil; next = next.Add(renewPeriod) {
					lease.Spec.RenewTime = new(metav1.NowMicro())
					lease, err = client.Update(ctx, lease, metav1.UpdateOptions{})
				}
				return err
			})
		}
	}
	time.Sleep(renewPeriod)
	alone, err := l.coresDuring(ctx)
	stop()
	l.add(fmt.Sprintf("server CPU, %d replicas at rest", n), fmt.Sprintf("%.3f cores, against %.3f with no watcher: %.2f×",
		watched, alone, watched/alone), verdict("at most 1.3×", watched <= 1.3*alone))
	return errors.Join(err, renewers.Wait())
}

func (l *groupLab) takeovers(ctx context.Context, s *swarm) error {
	n := len(s.current())
	for _, who := range []string{"a member", "the planner"} {
		var seconds []float64
		for range l.runs {
			victim, err := s.planner(ctx)
			if err != nil {
				return err
			}
			if others := slices.DeleteFunc(s.current(), func(m *swarmMember) bool { return m == victim }); who == "a member" {
				victim = others[rand.N(len(others))]
			}
			start := time.Now()
			s.crash(victim)
			took, err := s.settle(ctx, start)
			if err != nil {
				return err
			}
			seconds = append(seconds, took)
		}
		l.add(fmt.Sprintf("takeover after the crash of %s, among about %d", who, n),
			fmt.Sprintf("median %.1f s, worst %.1f s", median(seconds), slices.Max(seconds)),
			verdict("the Lease's 15 s + 2 s", slices.Max(seconds) <= 17))
	}
	return nil
}

// rollingUpdate replaces each member as a Deployment with a surge of one would.
func (l *groupLab) rollingUpdate(ctx context.Context, s *swarm) error {
	old, before := s.current(), s.gained
	for _, m := range old {
		fresh, err := s.join(ctx)
		if err != nil {
			return err
		}
		if err := until(ctx, func() (bool, error) { return fresh.Ready(nil) == nil, nil }); err != nil {
			return err
		}
		time.Sleep(time.Second) // A kubelet's probe takes at least that.
		s.leave(m)
	}
	_, err := s.settle(ctx, time.Now())
	moves := s.gained - before
	l.add(fmt.Sprintf("moves for each object in a rolling update of %d", len(old)), fmt.Sprintf("%.2f", moves),
		verdict("at most 1.25", moves <= 1.25))
	return err
}

func groupSuite(ctx context.Context, c config) (*report, error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	l := &groupLab{report: newReport("measure", "result", "target"), runs: c.runs}
	l.server, err = base.start(ctx, ours, 0)
	if err != nil {
		return nil, err
	}
	for _, step := range []struct {
		n    int
		then func(context.Context, *swarm) error
	}{{3, l.rollingUpdate}, {8, l.rollingUpdate}, {64, l.takeovers}, {256, l.cpuAtRest}} {
		if err := l.with(ctx, step.n, func(s *swarm) error {
			rest, err := l.eventsAtRest(ctx, s)
			if err == nil && step.n >= 64 {
				err = l.joinAndLeave(ctx, s, rest)
			}
			return errors.Join(err, step.then(ctx, s))
		}); err != nil {
			return nil, err
		}
	}
	return l.report, nil
}
