// Package coordinator lets the replicas of a controller divide the hash line among
// themselves through Leases, so that each object is worked on by one of them.
//
// What it does not guarantee: a process that is paused (by SIGSTOP, a frozen VM, or a long
// stall) cannot notice that its Lease ran out. When it resumes, its work is cancelled, but a
// request that it had already begun may still reach its destination, and code that ignores its
// context goes on. Where that matters, pass Token to the system that is written to.
//
// It compares no clocks between machines. It assumes only that they run at about the same
// rate: within the ratio of LeaseDuration to RenewDeadline.
//
// Each replica lists its claims in a Lease of its own. It starts on a range only after it has
// seen, at or after the write of its own claim, that no other live replica claims it. Of two
// claims the later writer always sees the earlier, so safety rests on the API server's order
// of writes alone. The plan, which the oldest replica writes, only says who should try.
package coordinator

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// ErrIncompatible is the error of Run when the group's live replicas use another key, hash or format.
var ErrIncompatible = errors.New("cannot join the group")

// Coordinator is one replica's part in a group. It is safe for concurrent use.
type Coordinator struct {
	options Options
	client  coordinationclient.LeaseInterface
	metrics *metrics
	started atomic.Bool
	gate    atomic.Pointer[gate]
	ready   atomic.Bool
	wakeUp  chan struct{}
	// unseenSince is when the first write was sent that no news of the group has followed. It outlasts a session.
	unseenSince time.Time
}

// New validates the options. Give the client a rate limit of its own: a renewal
// that waits behind other requests can cost the replica its ranges.
func New(client coordinationclient.LeasesGetter, options Options) (*Coordinator, error) {
	if err := options.complete(); err != nil {
		return nil, fmt.Errorf("invalid coordinator options: %w", err)
	}
	c := &Coordinator{options: options, client: client.Leases(options.Namespace), metrics: newMetrics(options.Group), wakeUp: make(chan struct{}, 1)}
	c.gate.Store(newGate(c.wake))
	return c, nil
}

func (c *Coordinator) wake() {
	select {
	case c.wakeUp <- struct{}{}:
	default:
	}
}

// Run takes part in the group until ctx ends. It then hands the replica's ranges over, for up to
// ShutdownTimeout, and returns once all work has ended. Keep workers and informers running until then.
//
// If the Lease cannot be renewed, Run cancels all work and joins again when it can.
func (c *Coordinator) Run(ctx context.Context) error {
	if c.started.Swap(true) {
		return errors.New("a Coordinator runs only once")
	}
	unregister, err := c.metrics.register(c.options.Metrics)
	if err != nil {
		return err
	}
	defer unregister()
	logger := klog.FromContext(ctx).WithValues("group", c.options.Group)
	background, stop := context.WithCancel(klog.NewContext(context.WithoutCancel(ctx), logger))
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	group := newView(c.options.Group, c.wake)
	running.Go(func() { group.run(background, c.client) })

	for previous := ""; ctx.Err() == nil; {
		s := newSession(c, group, previous)
		err := s.run(background, ctx.Done())
		if !errors.Is(err, ErrLeaseLost) {
			return err
		}
		logger.Error(err, "Stopped all work; joining again")
		previous = s.lease.name
	}
	return nil
}

// Begin starts work on the object at a point, if this replica owns it. The range is not handed
// over until done is called. The returned context is cancelled if the Lease is lost, or if
// the work holds up a handoff for longer than DrainTimeout; context.Cause says which.
func (c *Coordinator) Begin(ctx context.Context, point uint64) (work context.Context, done func(), owned bool) {
	return c.gate.Load().begin(ctx, point)
}

// Owned returns the ranges for which Begin succeeds now.
func (c *Coordinator) Owned() shard.Set { return c.gate.Load().opened().Ranges() }

// Ready is a readiness check. It passes once the replica has synced the share that it was
// first given, and for as long as its Lease holds.
func (c *Coordinator) Ready(*http.Request) error {
	if !c.ready.Load() || !c.gate.Load().valid(time.Now()) {
		return errors.New("the replica has not joined its group and synced its share")
	}
	return nil
}
