package objectcache

import (
	"context"
	"errors"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/source"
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
	return slices.DeleteFunc(c.parts(), func(p *part) bool { return p.store.Kind == nil })
}

// SetRanges implements coordinator.Cache.
func (c *Cache) SetRanges(ranges shard.Set) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ranges.Equal(c.ranges) {
		return
	}
	c.ranges = ranges
	for _, s := range c.byForm {
		if s.Kind != nil {
			s.setRanges(ranges)
		}
	}
}

// WaitForSync implements coordinator.Cache. A plain manager does not start unless its controllers' informers sync, and
// goes on if one breaks later. So only the first share waits for a broken informer, and only for a declared one.
func (c *Cache) WaitForSync(ctx context.Context, ranges shard.Set) error {
	err := each(ctx, c.shardedParts(), func(ctx context.Context, p *part) error {
		if p.store.isDeclared() && !c.started.Load() {
			return p.Feed.WaitForSync(ctx, ranges, nil)
		}
		return unlessBroken(p.Feed.WaitForSync(ctx, ranges, c.untilBroken))
	})
	if err == nil {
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
		if !p.hasHandlers.Load() {
			return nil
		}
		return unlessBroken(p.Feed.CatchUp(ctx, c.untilBroken))
	})
}

// WaitForHandlers is an optional method of coordinator.Cache.
func (c *Cache) WaitForHandlers(ctx context.Context) error {
	return each(ctx, c.parts(), func(ctx context.Context, p *part) error { return p.WaitForHandlers(ctx) })
}

// Causes returns, by resource, the revision of the latest event that may have made a request which is forwarded.
func (c *Cache) Causes() map[string]uint64 {
	causes := map[string]uint64{}
	for _, p := range c.parts() {
		if revision := p.Feed.State().LastEvent; revision > 0 && p.store.hasOwnHandlers.Load() {
			causes[p.resource()] = max(causes[p.resource()], revision)
		}
	}
	return causes
}

// Reach returns once the informers have reached another replica's Causes.
func (c *Cache) Reach(ctx context.Context, causes map[string]uint64) error {
	return each(ctx, c.parts(), func(ctx context.Context, p *part) error {
		revision := causes[p.resource()]
		return p.await(ctx, func() bool {
			state := p.Feed.State()
			return state.Ranges.IsEmpty() || source.ParseRevision(state.ResourceVersion) >= revision
		}, revision)
	})
}

// Check is an optional method of coordinator.Cache. Before the first share, it fails if a declared type cannot be
// listed. Afterwards it fails only if the replica can list no reconciled object, for a reason that may be its own. Any
// other broken informer would be just as broken in the replica that took the share.
func (c *Cache) Check(ctx context.Context) error {
	parts := slices.DeleteFunc(c.shardedParts(), func(p *part) bool { return !p.store.isDeclared() })
	if !c.started.Load() {
		return each(ctx, parts, func(ctx context.Context, p *part) error { return p.Feed.Check(ctx) })
	}
	var failure error
	for _, p := range parts {
		if p.store.Kind.Reconciled {
			if failure = p.Feed.Check(ctx); !mayBeOwnFault(failure) {
				return nil
			}
		}
	}
	return failure
}

// FiltersLocally is an optional method of coordinator.Cache.
func (c *Cache) FiltersLocally() bool {
	return slices.ContainsFunc(c.shardedParts(), func(p *part) bool { return p.Feed.Source.FiltersLocally() })
}

// CachesWhole reports whether a sharded type is cached in full.
func (c *Cache) CachesWhole() bool {
	return slices.ContainsFunc(c.Stores(), func(s *Store) bool { return s.Kind != nil && s.isWhole() })
}

// Failures returns the errors of the informers whose requests are failing.
func (c *Cache) Failures() (err error) {
	for _, p := range c.parts() {
		err = errors.Join(err, p.Feed.Trouble().Err)
	}
	return err
}

func unlessBroken(err error) error {
	if errors.Is(err, feed.ErrTrouble) {
		return nil
	}
	return err
}
