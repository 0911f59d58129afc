// Package informer provides client-go informers that hold one shard of a collection,
// and follow it while its ranges change.
//
// They work with any API server. Where the server can filter, it does. Where it cannot, objects are filtered as they
// arrive, which costs CPU but no memory.
package informer

import (
	"context"
	"maps"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/mirror"
	"github.com/kubeshard/kubeshard/internal/stream/source"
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
	discovery *capability.Directory
	options   Options
	modes     source.Modes

	mu     sync.Mutex // guards the fields below; a feed's lock may be taken under it
	ranges shard.Set
	feeds  map[*feed.Feed]*mirror.Informer // nil for a bare ListerWatcher
}

// NewShard starts with the given ranges. With a nil or fake discovery client, all filtering is local.
func NewShard(discovery Discovery, ranges shard.Set, options Options) *Shard {
	s := &Shard{
		options: options, modes: source.NewModes(options.Metrics), ranges: ranges, feeds: map[*feed.Feed]*mirror.Informer{},
	}
	if discovery != nil {
		s.discovery = capability.NewDirectory(discovery.RESTClient())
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
	if !s.Ranges().Covers(ranges) {
		return ErrNotOwned
	}
	return s.each(ctx, func(ctx context.Context, f *feed.Feed, _ *mirror.Informer) error {
		return f.WaitForSync(ctx, ranges, nil)
	})
}

// CatchUp is WaitForSync, and also waits until the stores show every write in ranges that finished before the call,
// whoever made it. That costs each informer a list of one object, and its watch is reopened briefly.
func (s *Shard) CatchUp(ctx context.Context, ranges shard.Set) error {
	if err := s.WaitForSync(ctx, ranges); err != nil || ranges.IsEmpty() {
		return err
	}
	err := s.each(ctx, func(ctx context.Context, f *feed.Feed, _ *mirror.Informer) error { return f.CatchUp(ctx, nil) })
	if err != nil {
		return err
	}
	return s.WaitForSync(ctx, ranges) // A range may have been lost meanwhile.
}

// WaitForHandlers returns once the informers' event handlers have dealt with every event that has reached the stores.
// WaitForSync and CatchUp wait only for the stores.
func (s *Shard) WaitForHandlers(ctx context.Context) error {
	return s.each(ctx, func(ctx context.Context, _ *feed.Feed, m *mirror.Informer) error {
		if m == nil {
			return nil
		}
		return m.WaitForHandlers(ctx)
	})
}

// Check fails if an informer's requests have been failing for some seconds, unless its resource is no longer served. An
// informer with no ranges makes no requests of its own, so Check has it list one object to see whether it could.
func (s *Shard) Check(ctx context.Context) error {
	return s.each(ctx, func(ctx context.Context, f *feed.Feed, _ *mirror.Informer) error { return f.Check(ctx) })
}

// FiltersLocally reports whether any informer receives every object, because its server does not filter by its key.
func (s *Shard) FiltersLocally() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for f := range s.feeds {
		if f.Source.FiltersLocally() {
			return true
		}
	}
	return false
}

// each makes a call for all feeds at once.
func (s *Shard) each(ctx context.Context, call func(context.Context, *feed.Feed, *mirror.Informer) error) error {
	s.mu.Lock()
	feeds := maps.Clone(s.feeds)
	s.mu.Unlock()
	group, ctx := errgroup.WithContext(ctx)
	for f, m := range feeds {
		group.Go(func() error { return call(ctx, f, m) })
	}
	return group.Wait()
}

func (s *Shard) stores() (all []*mirror.Store) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.feeds {
		if m != nil {
			all = append(all, m.Store())
		}
	}
	return all
}

func (s *Shard) newFeed(config Config) (*feed.Feed, error) {
	from, err := s.source(config)
	return feed.New(from), err
}

// add makes a feed follow the ranges, until the function that it returns is called.
func (s *Shard) add(f *feed.Feed, m *mirror.Informer) (remove func()) {
	uncount := s.modes.Count(f.Source)
	s.mu.Lock()
	defer s.mu.Unlock()
	f.SetRanges(s.ranges)
	s.feeds[f] = m
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.feeds, f)
		f.Close()
		uncount()
	}
}
