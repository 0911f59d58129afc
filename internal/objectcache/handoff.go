package objectcache

import (
	"cmp"
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// each makes a call for some parts at once.
func each(ctx context.Context, parts []*part, call func(context.Context, *part) error) error {
	if len(parts) == 1 {
		return call(ctx, parts[0])
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, p := range parts {
		group.Go(func() error { return call(ctx, p) })
	}
	return group.Wait()
}

func (c *Cache) shardedParts() []*part {
	return slices.DeleteFunc(c.parts(), func(p *part) bool { return !p.store.IsDivided() })
}

// isRequired reports whether a plain manager would not start without the informer. If another cannot be cached, such as
// one that only a reconcile reads, only that read fails.
func (p *part) isRequired() bool { return p.store.IsReconciled() || p.HasHandlers() }

// WaitForSync implements coordinator.Cache. A plain manager does not start unless its controllers' informers sync, and
// goes on if one breaks later. So only the first share waits for a broken informer, and only for a required one.
func (c *Cache) WaitForSync(ctx context.Context, ranges shard.Set) error {
	err := each(ctx, c.shardedParts(), func(ctx context.Context, p *part) error {
		if p.isRequired() && !c.started.Load() {
			return p.Feed.WaitForSync(ctx, ranges, nil)
		}
		return feed.UnlessBroken(p.Feed.WaitForSync(ctx, ranges, c.untilBroken))
	})
	if err == nil && !ranges.IsEmpty() {
		c.started.Store(true)
	}
	return err
}

// CatchUp implements coordinator.Cache. It waits for the sharded types. The others catch up meanwhile, and only a read
// of one waits for that, so a handoff does not wait for types that nobody reads.
func (c *Cache) CatchUp(ctx context.Context, ranges shard.Set) error {
	asOf := c.tick()
	for _, p := range c.parts() {
		p.startCatchUp()
	}
	err := each(ctx, c.shardedParts(), func(ctx context.Context, p *part) error { return p.catchUp(ctx, asOf, nil) })
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.gains.Store(new(c.gains.Load().with(ranges, asOf)))
	return nil
}

// CatchUpForHandover returns once the informers that have handlers show every earlier write.
func (c *Cache) CatchUpForHandover(ctx context.Context) error {
	return each(ctx, c.parts(), func(ctx context.Context, p *part) error {
		if !p.HasHandlers() {
			return nil
		}
		return feed.UnlessBroken(p.Feed.CatchUp(ctx, feed.UntilRefused))
	})
}

// WaitForHandlers is an optional method of coordinator.Cache.
func (c *Cache) WaitForHandlers(ctx context.Context) error {
	err := each(ctx, c.parts(), func(ctx context.Context, p *part) error { return p.WaitForHandlers(ctx) })
	return cmp.Or(err, c.rehearings.wait(ctx))
}

// Causes returns, by resource, the revision of the latest event that may have made a request which is forwarded.
func (c *Cache) Causes() map[string]uint64 {
	causes := map[string]uint64{}
	for _, p := range c.parts() {
		if revision := p.Feed.State().LastEvent; revision > 0 && p.store.causesLetters.Load() {
			causes[p.resource()] = max(causes[p.resource()], revision)
		}
	}
	return causes
}

// Reach returns once the informers have reached another replica's Causes.
func (c *Cache) Reach(ctx context.Context, causes map[string]uint64) error {
	return each(ctx, c.parts(), func(ctx context.Context, p *part) error {
		return p.Feed.ReachEvent(ctx, causes[p.resource()], c.untilBroken)
	})
}

// Check is an optional method of coordinator.Cache. Before the first share, it fails if a required type cannot be
// listed. Afterwards it fails only if the replica can list no reconciled object, for a reason that may be its own. Any
// other broken informer would be just as broken in the replica that took the share.
func (c *Cache) Check(ctx context.Context) error {
	parts := slices.DeleteFunc(c.shardedParts(), func(p *part) bool { return !p.isRequired() })
	if !c.started.Load() {
		return each(ctx, parts, func(ctx context.Context, p *part) error { return p.Feed.Check(ctx) })
	}
	var failure error
	for _, p := range parts {
		if p.store.IsReconciled() {
			if failure = p.Feed.Check(ctx); !feed.MayBeOwnFault(failure) {
				return nil
			}
		}
	}
	return failure
}
