// Package objectcache is what a sharded manager holds of the cluster, and how a read is answered from that.
//
// It leaves controller-runtime's caches in place, and supplies their informers. Each is a mirror of a feed: of the
// replica's ranges and its loans for a sharded type, and of all ranges for any other.
//
// Locks are taken in this order: Cache.mu, Store.mu, a Holding's, and then a feed's. The program's code never runs
// under any of them, so SetRanges cannot be held up by it.
package objectcache

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Options has the fields of sharded.Options that concern the cache, which describes them.
type Options struct {
	Group            string
	For, Owns, Whole []client.Object
	Keys             map[client.Object]shard.Key
	Key              shard.Key
	Hash             shard.Hash

	RefuseLive, RefuseWhole, RequireServerFiltering bool
	// Outage is longer than any failure of the API server that the replica's Lease would outlast.
	Outage  time.Duration
	Metrics prometheus.Registerer
}

// byNamespace reports whether the replica owns namespaces, with every type in them.
func (o *Options) byNamespace() bool { return len(o.For) == 0 }

// Group is what a Cache needs of its replica's group. Its methods do not block.
type Group interface {
	Owns(point uint64) bool
	// Announce tells every replica a notice, and Knows reports whether any has.
	Announce(notice string)
	Knows(notice string) bool
}

// Cache keeps track of everything in one manager's caches.
type Cache struct {
	options   Options
	fallbacks *fallbacks
	modes     source.Modes
	// lifetime ends when the manager has stopped.
	lifetime    context.Context
	untilBroken feed.Patience
	group       Group
	rehearings  rehearings

	// These are set by the first Wrap. listed holds the types of For, Owns and Keys.
	main   *instance
	listed map[schema.GroupKind]*Kind
	whole  sets.Set[schema.GroupKind]

	// clock is the present epoch, and gains holds the one in which each range was gained.
	clock atomic.Uint64
	gains atomic.Pointer[gains]
	// started is set once a share has been synced.
	started atomic.Bool

	mu        sync.RWMutex // guards the fields below
	ranges    shard.Set
	unwatched leases.Unwatched
	stores    map[storeKey]*Store
}

type storeKey struct {
	in *instance
	form
}

// New returns a Cache that can be used once Wrap and Join have been called.
func New(lifetime context.Context, options Options) (*Cache, error) {
	fallbacks, err := newFallbacks(options)
	c := &Cache{
		options: options, fallbacks: fallbacks, modes: source.NewModes(options.Metrics), lifetime: lifetime,
		untilBroken: feed.UntilBroken(options.Outage), stores: map[storeKey]*Store{},
	}
	c.gains.Store(&gains{})
	return c, err
}

// Join gives the cache its group and its logger.
func (c *Cache) Join(group Group, logger logr.Logger) { c.group, c.fallbacks.logger = group, logger }

// ByNamespace reports whether the options list no type, so that the replica owns namespaces.
func (c *Cache) ByNamespace() bool { return c.options.byNamespace() }

// Listed returns the types of For, Owns and Keys.
func (c *Cache) Listed() []*Kind { return slices.Collect(maps.Values(c.listed)) }

// Prepare makes the informers of the reconciled types, so that a replica takes no share of a type that it cannot list.
func (c *Cache) Prepare(ctx context.Context) error {
	for _, s := range c.Stores() {
		example := s.reconciled.Load()
		if example == nil {
			continue
		}
		if _, err := s.in.inner.GetInformer(ctx, *example, cache.BlockUntilSynced(false)); err != nil {
			return fmt.Errorf("making the informer for %s: %w", s.form, err)
		}
		if len(s.partsIn("")) == 0 {
			return fmt.Errorf("the cache does not shard %s: "+
				"make manager.Options.NewCache pass the NewInformer of its options on to cache.New", s.gvk.Kind)
		}
	}
	return nil
}

// Of returns the store of an object or a list in the manager's own cache. It starts no informer.
func (c *Cache) Of(obj runtime.Object) (*Store, error) { return c.main.of(obj) }

// Declared returns the store of a listed type in the form that the options name, and marks it as reconciled.
func (c *Cache) Declared(k *Kind) *Store {
	s, _ := c.Of(k.object) // It has been resolved.
	s.MarkReconciled(k.object)
	return s
}

// Stores returns those that exist so far.
func (c *Cache) Stores() []*Store {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Values(c.stores))
}

// parts leaves out those of a further cache that the program has not started.
func (c *Cache) parts() (all []*part) {
	for _, s := range c.Stores() {
		if s.in == c.main || s.in.started.Load() {
			all = append(all, s.partsIn("")...)
		}
	}
	return all
}
