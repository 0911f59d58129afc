package clientgo

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/metadata"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// caches is a replica's running informers, as the coordinator's Cache and the Host of its guards.
type caches struct {
	untilBroken feed.Patience
	metadata    metadata.Interface
	guards      *guard.Set
	// started is set once a share has been synced.
	started atomic.Bool

	// mu guards the fields below. A Holding's lock may be taken under it, and the program's code never runs under it.
	mu         sync.Mutex
	running    []*informer // replaced, and never changed
	ranges     shard.Set
	selections []string
}

var _ guard.Host = (*caches)(nil)

func (c *caches) change(apply func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	apply()
	for _, i := range c.running {
		if i.namespaced {
			i.holding.SetRanges(c.ranges, c.ranges)
		}
	}
}

func (c *caches) add(i *informer) (remove func()) {
	c.change(func() { c.running = append(slices.Clip(c.running), i) })
	return func() {
		c.change(func() {
			c.running = slices.DeleteFunc(slices.Clone(c.running), func(other *informer) bool { return other == i })
		})
	}
}

func (c *caches) informers() []*informer {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.running
}

// each makes a call for all informers at once.
func (c *caches) each(ctx context.Context, call func(context.Context, *informer) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, i := range c.informers() {
		group.Go(func() error { return call(ctx, i) })
	}
	return group.Wait()
}

func (c *caches) noteSelection(text string) {
	c.change(func() { c.selections = slices.Compact(slices.Sorted(slices.Values(append(c.selections, text)))) })
}

// scope describes the factories' namespaces and selectors, for comparing replicas.
func (c *caches) scope() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return strings.Join(c.selections, "\n")
}

// gained gives the handlers of cluster-scoped types the gained objects. Those of other types have had them in the sync.
func (c *caches) gained(ranges shard.Set) {
	for _, i := range c.informers() {
		if !i.namespaced {
			i.ListAgain(ranges)
		}
	}
}

func (c *caches) AttachGuards(guards *guard.Set) { c.guards = guards }

func (c *caches) SetRanges(ranges shard.Set) { c.change(func() { c.ranges = ranges }) }

// WaitForSync waits for a broken informer only for the first share, as an unsharded program does at its start.
func (c *caches) WaitForSync(ctx context.Context, ranges shard.Set) error {
	patience := c.untilBroken
	if !c.started.Load() {
		patience = nil
	}
	err := c.each(ctx, func(ctx context.Context, i *informer) error {
		if err := i.Feed.WaitForSync(ctx, ranges, patience); err != nil {
			return feed.UnlessBroken(err)
		}
		return i.WaitForHandlers(ctx) // Work may rely on what they have made of the objects.
	})
	if err == nil && !ranges.IsEmpty() {
		c.started.Store(true)
	}
	return err
}

func (c *caches) CatchUp(ctx context.Context, _ shard.Set) error {
	return c.catchUp(ctx, c.untilBroken)
}

func (c *caches) CatchUpForHandover(ctx context.Context) error {
	return c.catchUp(ctx, feed.UntilRefused)
}

func (c *caches) catchUp(ctx context.Context, patience feed.Patience) error {
	return c.each(ctx, func(ctx context.Context, i *informer) error {
		return feed.UnlessBroken(i.Feed.CatchUp(ctx, patience))
	})
}

func (c *caches) WaitForHandlers(ctx context.Context) error {
	return c.each(ctx, func(ctx context.Context, i *informer) error { return i.WaitForHandlers(ctx) })
}

// Check fails before the first share if any type cannot be listed. Afterwards it fails only if none can, for a reason
// that may be this replica's own.
func (c *caches) Check(ctx context.Context) (failure error) {
	if !c.started.Load() {
		return c.each(ctx, func(ctx context.Context, i *informer) error { return i.Feed.Check(ctx) })
	}
	for _, i := range c.informers() {
		if failure = i.Feed.Check(ctx); !feed.MayBeOwnFault(failure) {
			return nil
		}
	}
	return failure
}

func (c *caches) Failures() (err error) {
	for _, i := range c.informers() {
		err = errors.Join(err, i.Feed.Trouble().Err)
	}
	return err
}

func (c *caches) Causes() map[string]uint64 {
	causes := map[string]uint64{}
	for _, i := range c.informers() {
		if revision := i.Feed.State().LastEvent; revision > 0 && i.HasHandlers() {
			causes[i.resource()] = max(causes[i.resource()], revision)
		}
	}
	return causes
}

func (c *caches) Reach(ctx context.Context, causes map[string]uint64) error {
	return c.each(ctx, func(ctx context.Context, i *informer) error {
		return i.Feed.ReachEvent(ctx, causes[i.resource()], c.untilBroken)
	})
}

// Recover gives every handler the replica's objects again, as the successor of an unsharded program would.
func (c *caches) Recover(ctx context.Context, owned shard.Set) {
	if c.CatchUp(ctx, owned) == nil { // It fails only when the replica ends.
		for _, i := range c.informers() {
			i.ListAgain(owned)
		}
	}
}

// Every replica is taken to add the same handlers.
func (c *caches) Watches() []string             { return nil }
func (c *caches) SetUnwatched(leases.Unwatched) {}

func (c *caches) Cached() (all []guard.Cached) {
	for _, i := range c.informers() {
		if i.namespaced {
			all = append(all, guard.Cached{Objects: i.Store(), Locator: byNamespace})
		}
	}
	return all
}

// CountObjects takes the types that have handlers for the reconciled ones, since nothing says which the queues name.
func (c *caches) CountObjects(ctx context.Context, onlyReconciled bool, add func(uint64, string)) (err error) {
	for _, i := range c.informers() {
		if from := i.Feed.Source; i.namespaced && (!onlyReconciled || i.HasHandlers()) {
			client := c.metadata.Resource(from.Resource).Namespace(i.selection.Namespace)
			err = errors.Join(err, from.Count(ctx, client, i.selection.selectors(), add))
		}
	}
	return err
}

func (c *caches) FiltersLocally() bool {
	return slices.ContainsFunc(c.informers(), func(i *informer) bool { return i.Feed.Source.FiltersLocally() })
}

func (c *caches) CachesWhole() bool {
	return slices.ContainsFunc(c.informers(), func(i *informer) bool { return i.namespaced && i.holding.State().Whole })
}

func (c *caches) WholeCaches() (all []leases.WholeCache) {
	for _, i := range c.informers() {
		if i.holding.State().Whole {
			objects, bytes := i.holding.Size()
			all = append(all, leases.WholeCache{Resource: i.resource(), Objects: objects, Bytes: bytes})
		}
	}
	return all
}
