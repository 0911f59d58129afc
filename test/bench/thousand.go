package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
)

const thousand, holdTime, changePeriod = 1000, 10 * time.Minute, 10 * time.Second

var thousandTimings = coordinator.Timings{
	RenewPeriod: 10 * time.Second, RenewDeadline: 30 * time.Second, LeaseDuration: 40 * time.Second,
}

// change makes the nth change to the group: a join, a leave, a join, a death, and so on. Every fifth death is
// the planner's.
func (s *swarm) change(ctx context.Context, n int) (err error) {
	members := s.current()
	victim := members[rand.N(len(members))]
	switch {
	case n%2 == 0:
		return s.grow(ctx, 1)
	case n%4 == 1:
		s.leave(victim)
		return nil
	case n%20 == 3:
		victim, err = s.planner(ctx)
	}
	if err == nil {
		s.crash(victim)
	}
	return err
}

func thousandSuite(ctx context.Context, c config) (*report, error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	server, err := base.start(ctx, ours, 0)
	if err != nil {
		return nil, err
	}
	s, start := newSwarm(server, "thousand", thousandTimings), time.Now()
	defer s.end()
	if err := s.grow(ctx, thousand); err != nil {
		return nil, err
	}
	first, err := s.settle(ctx, start.Add(thousandTimings.LeaseDuration))
	if err := errors.Join(err, sleep(ctx, thousandTimings.RenewPeriod)); err != nil {
		return nil, err
	}
	logf("settled %.1f s after the first wait", first)
	rest, err := s.trafficDuring(ctx, func() error { return sleep(ctx, thousandTimings.RenewPeriod) })
	if err != nil {
		return nil, err
	}

	creates, started, least := s.creates.Load(), s.started, 1.0
	changes := int(holdTime / changePeriod)
	for n := range changes {
		next := time.Now().Add(changePeriod)
		if err := s.change(ctx, n); err != nil {
			return nil, err
		}
		for ; time.Now().Before(next); time.Sleep(200 * time.Millisecond) {
			total, _ := s.owned()
			least = min(least, total)
		}
	}
	last, err := s.settle(ctx, time.Now())
	lost := int(s.creates.Load()-creates) - (s.started - started)

	result := newReport("1,000 replicas", "result", "target")
	result.add("from the end of the first wait until settled", fmt.Sprintf("%.1f s", first),
		verdict("within 60 s", first <= 60))
	result.add("events for each renewal, at rest", fmt.Sprintf("%.1f", rest.events/thousand),
		verdict("at most 8", rest.events <= 8*thousand))
	result.add(fmt.Sprintf("%v with %d joins, %d leaves and %[3]d deaths", holdTime, changes/2, changes/4),
		fmt.Sprintf("%d overlaps; %d Leases lost by live replicas; at least %.2f%% had a worker; "+
			"settled %.0f s after the end", s.overlaps, lost, 100*least, last),
		verdict("holds", s.overlaps == 0 && lost == 0 && least > 0.99))
	return result, err
}
