// Package coordinator lets the replicas of a controller divide the hash space among
// themselves through Leases, so that each object is worked on by one of them.
//
// What it does not guarantee: a process that is paused (by SIGSTOP, a frozen VM, or a long
// stall) cannot notice that its Lease ran out. When it resumes, its work is cancelled, but a
// request that it had already begun may still reach its destination, and code that ignores its
// context goes on. Where that matters, pass Token to the system that is written to.
//
// A replica takes no more than it can hold. If its cgroup has a memory limit, Run lowers the Go runtime's memory limit
// to nine tenths of that, for the whole process.
//
// It compares no clocks between machines. It assumes only that they run at about the same
// rate: within the ratio of LeaseDuration to RenewDeadline.
//
// Each replica lists the ranges that it claims in a Lease of its own. It starts on a range only after it, or the
// planner on its behalf, has seen that claim at a moment when no other live replica claimed the range. A watch that
// shows the later of two claims has shown the earlier one too, so safety rests only on the order in which the API
// server stores writes. The plan only says which replica should try to claim a range.
package coordinator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// The errors of Run.
var (
	// ErrIncompatible means that the group's live replicas use another key, hash or format. It is also returned if they
	// have a guarded queue that this replica lacks, and this replica has one that they lack.
	ErrIncompatible = replica.ErrIncompatible
	// ErrStuck means that work went on for LeaseDuration after the Lease was lost. End the process.
	ErrStuck = replica.ErrStuck
)

// Causes of the cancellation of a context from Begin or Queue.Context.
var (
	ErrLeaseLost    = ownership.ErrLeaseLost
	ErrDrainTimeout = ownership.ErrDrainTimeout
	ErrReleased     = ownership.ErrReleased
)

// Coordinator is one replica's part in a group. It is safe for concurrent use.
type Coordinator struct {
	options  Options
	locator  shard.Locator
	client   coordinationclient.LeaseInterface
	metrics  *metrics
	guards   *guard.Set
	started  atomic.Bool
	admitter atomic.Pointer[ownership.Admitter]
	status   atomic.Pointer[replica.Status]
	loop     *loop
	mail     *mailHost
	// coveredAt is when every range was last known to have a worker.
	coveredAt atomic.Pointer[time.Time]
	// balance is nil unless Options.Balancing is set.
	balance atomic.Pointer[leases.Balance]
	report  atomic.Pointer[leases.Report]
	// misuse ends, with the cause, when the program has done something that has no error to return.
	misuse     context.Context
	noteMisuse context.CancelCauseFunc
}

// New validates the options. Give the client a rate limit of its own: a renewal
// that waits behind other requests can cost the replica its ranges.
func New(client coordinationclient.LeasesGetter, options Options) (*Coordinator, error) {
	if err := options.complete(); err != nil {
		return nil, fmt.Errorf("invalid coordinator options: %w", err)
	}
	c := &Coordinator{
		options: options,
		client:  client.Leases(options.Namespace),
		metrics: newMetrics(options.Group),
		loop:    newLoop(),
	}
	c.locator, _ = shard.NewLocator(options.Key, options.Hash) // complete has checked them.
	c.balance.Store(options.Balancing.record(c.locator))
	c.report.Store(&leases.Report{Version: options.Version})
	c.admitter.Store(ownership.NewAdmitter(ownership.SystemClock{}, c.loop.Wake))
	c.coveredAt.Store(&time.Time{})
	c.misuse, c.noteMisuse = context.WithCancelCause(context.Background())
	c.mail = newMailHost(c)
	c.guards = guard.NewSet(c.admitter.Load, options.Cache, c.mail.box)
	return c, nil
}

// Run takes part in the group until ctx ends. It then hands the replica's ranges over, for up to
// ShutdownTimeout, cancels the work that is left, and returns once that has ended. Keep workers and informers running
// until then.
//
// If the Lease cannot be renewed, Run cancels all work and joins again when it can.
func (c *Coordinator) Run(ctx context.Context) error {
	if c.started.Swap(true) {
		return errors.New("a Coordinator runs only once")
	}
	if err := context.Cause(c.misuse); err != nil {
		return err
	}
	unregister, err := c.metrics.register(c.options.Metrics)
	if err != nil {
		return fmt.Errorf("registering metrics: %w", err)
	}
	defer unregister()
	logger := klog.FromContext(ctx).WithValues("group", c.options.Group)
	c.guards.SetLogger(logger)
	events := newRecorder(&c.options)
	defer events.start(logger)()
	defer c.mail.start(logger, events)()
	defer c.guards.Finish()
	if ctx.Err() != nil {
		return nil
	}
	if c.options.Balancing == nil && c.options.Key == shard.Namespace && c.options.Hash == shard.FNV1a {
		logger.Error(nil, "FNV1a gives namespaces with similar names to one replica",
			"fix", "set Balancing in the options, or use the hash XXH64")
	}
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	defer context.AfterFunc(c.misuse, leave)()
	err = c.takePart(logger, events, ctx.Done())
	return cmp.Or(err, context.Cause(c.misuse))
}

// requireKey ends Run unless a queue's informer is sharded as the Coordinator is. Its objects would otherwise be cached
// by one replica and owned by another, and so have no worker.
func (c *Coordinator) requireKey(queue string, l shard.Locator) {
	if l.Key() != c.locator.Key() || l.Hash() != c.locator.Hash() {
		c.noteMisuse(fmt.Errorf("the informer of the queue %q is sharded by %s with %s, and the coordinator by %s with %s; "+
			"set the same Key and Hash in informer.Config and coordinator.Options",
			queue, l.Key(), l.Hash(), c.locator.Key(), c.locator.Hash()))
	}
}

// Begin starts work on the object at a point, if this replica owns it. The range is not handed
// over until done is called. The returned context is cancelled if the Lease is lost, or if
// the work holds up a handoff for longer than DrainTimeout; context.Cause says which.
func (c *Coordinator) Begin(ctx context.Context, point uint64) (work context.Context, done func(), owned bool) {
	return c.admitter.Load().Begin(ctx, point)
}

// BeginObject is Begin at the point of an object, by the Coordinator's key and hash.
func (c *Coordinator) BeginObject(
	ctx context.Context, obj metav1.Object,
) (work context.Context, done func(), owned bool) {
	point, err := c.locator.Point(obj)
	if err != nil {
		utilruntime.HandleErrorWithContext(ctx, err, "No replica can work on this object", "object", klog.KObj(obj))
		return ctx, func() {}, false
	}
	return c.Begin(ctx, point)
}

// Token returns the fencing token of a context from Begin. For any one object, each later
// owner has a larger token. A system that remembers the largest can refuse a replica that was paused.
func Token(ctx context.Context) (token uint64, ok bool) { return ownership.Token(ctx) }

// UntilHandoff is for long work that can be interrupted. Given a context from Begin or Queue.Context, it returns one
// that also ends when the work is done, or, with the cause ErrReleased, as soon as a handoff is waiting for the work.
// Use the result for waiting, but send requests with ctx: a request that is cancelled in flight may still take effect
// after the handoff.
func UntilHandoff(ctx context.Context) context.Context { return ownership.UntilHandoff(ctx) }

// Owned returns the ranges for which Begin succeeds now.
func (c *Coordinator) Owned() shard.Set { return c.admitter.Load().Opened() }

// Ready is a readiness check. It passes once the replica has synced the share that it was first
// given, or has been told to stand by. It fails while the replica has no Lease, or is unable to work.
func (c *Coordinator) Ready(*http.Request) error {
	status := c.status.Load()
	switch {
	case status != nil && status.NotReady != nil:
		return status.NotReady
	case status == nil || !c.admitter.Load().Valid():
		return errors.New("the replica has no Lease")
	default:
		return nil
	}
}
