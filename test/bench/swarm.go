package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// swarm is a group of coordinators in this process, with no caches and no work.
type swarm struct {
	*server
	group   string
	options coordinator.Options
	started int

	mu      sync.Mutex
	members []*swarmMember
	// gained adds up the shares that have changed hands, and overlaps counts the gains of what another member owned.
	gained   float64
	overlaps int
	// creates counts the members' Leases. Any beyond one each were made after a loss.
	creates, requests atomic.Int64
	running           sync.WaitGroup
}

type swarmMember struct {
	*coordinator.Coordinator
	identity string
	stop     context.CancelFunc
	stopped  chan struct{}
	dead     atomic.Bool
}

func newSwarm(s *server, group string, timings coordinator.Timings) *swarm {
	return &swarm{
		server:  s,
		group:   group,
		options: coordinator.Options{Namespace: workload.Namespace, Group: group, Timings: timings},
	}
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func (s *swarm) join(ctx context.Context, changes ...func(*coordinator.Options)) (*swarmMember, error) {
	s.started++
	m := &swarmMember{identity: fmt.Sprint("replica-", s.started), stopped: make(chan struct{})}
	config := s.Config()
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (*http.Response, error) {
			if m.dead.Load() {
				return nil, errors.New("it has crashed")
			}
			s.requests.Add(1)
			if r.Method == http.MethodPost {
				s.creates.Add(1)
			}
			return next.RoundTrip(r)
		})
	})
	client, err := coordinationclient.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	options := s.options
	options.Identity, options.Metrics = m.identity, prometheus.NewRegistry()
	options.OnGain = func(ranges shard.Set) { s.noteGain(m, ranges) }
	for _, change := range changes {
		change(&options)
	}
	m.Coordinator, err = coordinator.New(client, options)
	if err != nil {
		return nil, err
	}
	ctx, m.stop = context.WithCancel(ctx)
	s.mu.Lock()
	s.members = append(s.members, m)
	s.mu.Unlock()
	s.running.Go(func() {
		defer close(m.stopped)
		if err := m.Run(ctx); err != nil {
			logf("%s: %v", m.identity, err)
		}
	})
	return m, nil
}

func (s *swarm) grow(ctx context.Context, n int) (err error) {
	for ; n > 0 && err == nil; n-- {
		_, err = s.join(ctx)
	}
	return err
}

func (s *swarm) noteGain(m *swarmMember, ranges shard.Set) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.gained += ranges.Fraction()
	for _, other := range s.members {
		if other != m && !other.Owned().Intersect(ranges).IsEmpty() {
			s.overlaps++
		}
	}
}

func (s *swarm) current() []*swarmMember {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.members)
}

// leave returns once a member has handed its share over.
func (s *swarm) leave(m *swarmMember) {
	m.stop()
	<-m.stopped
	s.forget(m)
}

// crash lets none of a member's requests through from now on.
func (s *swarm) crash(m *swarmMember) {
	m.dead.Store(true)
	m.stop()
	s.forget(m)
}

func (s *swarm) forget(m *swarmMember) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.members = slices.DeleteFunc(s.members, func(other *swarmMember) bool { return other == m })
}

// end crashes all members, which leaves their Leases, and waits for their watches to close.
func (s *swarm) end() {
	for _, m := range s.current() {
		s.crash(m)
	}
	s.running.Wait()
}

func (s *swarm) planner(ctx context.Context) (*swarmMember, error) {
	bulletin, err := s.client.CoordinationV1().Leases(workload.Namespace).Get(ctx, leases.BulletinName(s.group),
		metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	for _, m := range s.current() {
		if m.identity == *bulletin.Spec.HolderIdentity {
			return m, nil
		}
	}
	return nil, errors.New("the group has no planner")
}

// owned returns the share that has a worker, and the smallest share of a member in times the mean.
func (s *swarm) owned() (total, smallest float64) {
	members := s.current()
	smallest = float64(len(members))
	for _, m := range members {
		share := m.Owned().Fraction()
		total, smallest = total+share, min(smallest, share*float64(len(members)))
	}
	return total, smallest
}

// settle returns the seconds from a start until everything is owned, and by everyone.
func (s *swarm) settle(ctx context.Context, start time.Time) (float64, error) {
	err := until(ctx, func() (bool, error) {
		total, smallest := s.owned()
		return total == 1 && smallest > 0.85, nil
	})
	return time.Since(start).Seconds(), err
}

// traffic is what the server has counted for Leases.
type traffic struct{ writes, events, bytes float64 }

func (s *swarm) trafficDuring(ctx context.Context, work func() error) (traffic, error) {
	before, errBefore := s.Metrics(ctx)
	err := work()
	after, errAfter := s.Metrics(ctx)
	delta := func(name string, labels ...string) float64 {
		labels = append(labels, "resource=leases")
		return after.Sum(name, labels...) - before.Sum(name, labels...)
	}
	return traffic{
		writes: delta("apiserver_request_total", "verb=PUT"), events: delta("apiserver_watch_events_total"),
		bytes: delta("apiserver_watch_events_sizes") + delta("apiserver_response_sizes", "verb=LIST"),
	}, errors.Join(errBefore, err, errAfter)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
