// Package objectcache is what a sharded manager holds of the cluster, and how a read is answered from that.
//
// It leaves controller-runtime's cache in place, and supplies that cache's informers. Each is a mirror of a feed: of
// the replica's ranges for a sharded type, and of all ranges for any other.
//
// Locks are taken in this order: Cache.mu, Store.mu, and then those of a feed. The program's code never runs under the
// first two, so SetRanges cannot be held up by it.
package objectcache

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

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

// Group is what a Cache needs of its replica's group. Its methods do not block.
type Group interface {
	Owns(point uint64) bool
	// Announce tells every replica a notice, and Knows reports whether any has.
	Announce(notice string)
	Knows(notice string) bool
}

// Cache keeps track of everything in one manager's cache.
type Cache struct {
	options   Options
	fallbacks *fallbacks
	modes     source.Modes
	// lifetime ends when the manager has stopped.
	lifetime context.Context
	group    Group

	// These are set by Wrap.
	inner     cache.Cache
	scheme    *runtime.Scheme
	mapper    meta.RESTMapper
	kinds     map[schema.GroupKind]*Kind
	discovery rest.Interface
	server    client.Reader

	// clock is the present epoch, and gains holds the one in which each range was gained.
	clock atomic.Uint64
	gains atomic.Pointer[gains]
	// started is set once a share has been synced.
	started atomic.Bool

	mu     sync.RWMutex // guards the fields below
	ranges shard.Set
	byForm map[form]*Store
}

// New returns a Cache that can be used once Wrap and Join have been called.
func New(lifetime context.Context, options Options) (*Cache, error) {
	fallbacks, err := newFallbacks(options)
	c := &Cache{
		options: options, fallbacks: fallbacks, modes: source.NewModes(options.Metrics), lifetime: lifetime,
		byForm: map[form]*Store{},
	}
	c.gains.Store(&gains{})
	return c, err
}

// Wrap makes controller-runtime's cache, with our informers. Its requests must go through Transport.
func (c *Cache) Wrap(
	config *rest.Config, options cache.Options, newCache cache.NewCacheFunc,
) (_ cache.Cache, err error) {
	if options.NewInformer != nil {
		return nil, errors.New("a sharded manager makes its own informers, and cannot use cache.Options.NewInformer; " +
			"to change their ListerWatchers or indexers, wrap the NewInformer that manager.Options.NewCache is given")
	}
	c.scheme, c.mapper = options.Scheme, options.Mapper
	if c.kinds, err = resolveKinds(c.scheme, c.mapper, c.options); err != nil {
		return nil, err
	}
	unthrottled := rest.CopyConfig(config) // A watch must not wait for discovery behind reconciles.
	unthrottled.RateLimiter, unthrottled.QPS = nil, -1
	discoveryClient, err := discovery.NewDiscoveryClientForConfigAndClient(unthrottled, options.HTTPClient)
	if err != nil {
		return nil, err
	}
	c.discovery = discoveryClient.RESTClient()
	c.server, err = client.New(config, client.Options{HTTPClient: options.HTTPClient, Scheme: c.scheme, Mapper: c.mapper})
	if err != nil {
		return nil, err
	}
	options.NewInformer = c.newInformer
	c.inner, err = newCache(config, options)
	return c.inner, err
}

// Join gives the cache its group and its logger.
func (c *Cache) Join(group Group, logger logr.Logger) { c.group, c.fallbacks.logger = group, logger }

// Kinds returns the sharded types.
func (c *Cache) Kinds() []*Kind { return slices.Collect(maps.Values(c.kinds)) }

// Prepare makes the informers of the sharded types. A handoff syncs only those that exist.
func (c *Cache) Prepare(ctx context.Context) error {
	for _, k := range c.kinds {
		if _, err := c.inner.GetInformer(ctx, k.object, cache.BlockUntilSynced(false)); err != nil {
			return fmt.Errorf("making the informer for %s: %w", k.Resource.GroupResource(), err)
		}
		if len(c.Declared(k).partsIn("")) == 0 {
			return fmt.Errorf("the cache does not shard %s: "+
				"make manager.Options.NewCache pass the NewInformer of its options on to cache.New", k.GVK.Kind)
		}
	}
	return nil
}

// Of returns the store of an object or a list. It starts no informer.
func (c *Cache) Of(obj runtime.Object) (*Store, error) {
	f, err := formOf(obj, c.scheme)
	if err != nil {
		return nil, err
	}
	return c.ofForm(f), nil
}

// Declared returns the store of a sharded type, in the form that the options name.
func (c *Cache) Declared(k *Kind) *Store {
	s, _ := c.Of(k.object) // It has been resolved.
	return s
}

func (c *Cache) ofForm(f form) *Store {
	c.mu.RLock()
	s := c.byForm[f]
	c.mu.RUnlock()
	if s != nil {
		return s
	}
	s = &Store{form: f, cache: c, Kind: c.kinds[f.gvk.GroupKind()]}
	if s.Kind != nil && f.representation == asMetadata {
		if _, err := s.Kind.Locator.Point(&metav1.PartialObjectMetadata{}); err != nil {
			c.fallbacks.record(f, s.Kind, toWhole, keyNotInMetadata)
			s.Kind = nil
		}
	}
	s.whole = s.Kind == nil || s.Kind.whole
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byForm[f] == nil {
		s.ranges, c.byForm[f] = c.ranges, s
	}
	return c.byForm[f]
}

// newInformer is the NewInformer of controller-runtime's cache.
func (c *Cache) newInformer(
	lw toolscache.ListerWatcher, obj runtime.Object, resync time.Duration, indexers toolscache.Indexers,
) toolscache.SharedIndexInformer {
	s, err := c.Of(obj)
	var mapping *meta.RESTMapping
	if err == nil {
		mapping, err = c.mapper.RESTMapping(s.gvk.GroupKind(), s.gvk.Version)
	}
	if err != nil {
		return toolscache.NewSharedIndexInformer(lw, obj, resync, indexers) // A custom cache has a scheme of its own.
	}
	p := newPart(s, mapping.Resource, lw, obj, resync, indexers)
	s.addPart(p)
	return p
}

// Stores returns those that exist so far.
func (c *Cache) Stores() []*Store {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Values(c.byForm))
}

func (c *Cache) parts() (all []*part) {
	for _, s := range c.Stores() {
		all = append(all, s.partsIn("")...)
	}
	return all
}
