// Package informer provides client-go informers that hold one shard of a collection,
// and follow it while its ranges change.
//
// They work with any API server. Where the server can filter, it does. Where it cannot, objects are filtered as they
// arrive, which costs CPU but no memory.
package informer

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Discovery is the part of a discovery client that is used. Pass clientset.Discovery().
type Discovery interface{ RESTClient() rest.Interface }

// Options configures a Shard. The zero value is fine.
type Options struct {
	// RequireServerFiltering makes a list or watch fail with ErrNotFiltered where it
	// would fall back to filtering in this process. It is retried like any other error.
	RequireServerFiltering bool
	// Metrics receives kubeshard_informers. It defaults to Prometheus' default registry.
	Metrics prometheus.Registerer
}

// Shard is the ranges that one replica holds, for all the informers made with it.
// It is safe for concurrent use.
type Shard struct {
	discovery rest.Interface
	options   Options
	modes     *prometheus.GaugeVec

	mu     sync.Mutex
	ranges shard.Set
	feeds  map[*feed.Feed]*Informer // nil for a bare ListerWatcher
}

// NewShard starts with the given ranges. With a nil or fake discovery client, all filtering is local.
func NewShard(discovery Discovery, ranges shard.Set, options Options) *Shard {
	s := &Shard{options: options, modes: modeGauge(options.Metrics), ranges: ranges, feeds: map[*feed.Feed]*Informer{}}
	if discovery != nil {
		s.discovery = discovery.RESTClient()
	}
	return s
}

// Ranges returns the ranges that were last set.
func (s *Shard) Ranges() shard.Set {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ranges
}

// SetRanges makes each informer evict what was lost and fetch what was gained. The part that
// is kept is not listed again, and its events keep flowing. SetRanges does not block.
func (s *Shard) SetRanges(ranges shard.Set) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if ranges.Equal(s.ranges) {
		return
	}
	s.ranges = ranges
	for f := range s.feeds {
		f.SetRanges(ranges)
	}
}

// WaitForSync returns once every informer's store holds all of ranges, and nothing that was
// lost before the call. It waits for informers that have not started, and not for stopped ones.
// It fails with ErrNotOwned if the Shard does not have the ranges, or loses them.
func (s *Shard) WaitForSync(ctx context.Context, ranges shard.Set) error {
	return s.each(ctx, ranges, (*feed.Feed).WaitForSync)
}

// CatchUp is WaitForSync, and also waits until the stores show every write in ranges that
// finished before the call, whoever made it. That costs each informer a list of one object
// and, if its watch is quiet, a short second watch. Only where the server offers no better are the ranges listed.
//
// The events of an object that was created and deleted again before the call may still be on their way. An Informer
// gives them to its handlers, and keeps the object out of its store; docs/informers.md lists the exceptions.
func (s *Shard) CatchUp(ctx context.Context, ranges shard.Set) error {
	return s.each(ctx, ranges, (*feed.Feed).CatchUp)
}

// WaitForHandlers returns once the informers' event handlers have dealt with every event that has reached the stores.
// WaitForSync and CatchUp wait only for the stores.
func (s *Shard) WaitForHandlers(ctx context.Context) error {
	s.mu.Lock()
	informers := slices.Collect(maps.Values(s.feeds))
	s.mu.Unlock()
	for _, i := range informers {
		if i == nil {
			continue
		}
		if err := i.awaitHandlers(ctx); err != nil {
			return fmt.Errorf("waiting for the event handlers of %s: %w", i.resource.GroupResource(), err)
		}
	}
	return nil
}

// Check fails if an informer's requests have been failing for some seconds. An informer with no ranges makes no
// requests of its own, so Check has it list one object to see whether it could.
func (s *Shard) Check(ctx context.Context) error {
	return s.each(ctx, shard.None(), func(f *feed.Feed, ctx context.Context, _ shard.Set) error { return f.Check(ctx) })
}

// FiltersLocally reports whether any informer receives every object, because its server does not filter by its key.
func (s *Shard) FiltersLocally() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(slices.Collect(maps.Keys(s.feeds)), (*feed.Feed).FiltersLocally)
}

func (s *Shard) each(
	ctx context.Context, ranges shard.Set, wait func(*feed.Feed, context.Context, shard.Set) error,
) error {
	s.mu.Lock()
	owned, feeds := s.ranges.Covers(ranges), slices.Collect(maps.Keys(s.feeds))
	s.mu.Unlock()
	if !owned {
		return ErrNotOwned
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, f := range feeds {
		group.Go(func() error { return wait(f, ctx, ranges) })
	}
	return group.Wait()
}

func (s *Shard) add(f *feed.Feed) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f.SetRanges(s.ranges)
	s.feeds[f] = nil
}

func (s *Shard) addInformer(i *Informer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.feeds[i.lw.feed] = i
}

func (s *Shard) remove(f *feed.Feed) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.feeds, f)
	f.Close()
}
