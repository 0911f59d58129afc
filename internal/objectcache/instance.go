package objectcache

import (
	"errors"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/internal/stream/holding"
)

// instance is one of controller-runtime's caches: the manager's own, or a further one with other options.
type instance struct {
	cache     *Cache
	inner     cache.Cache
	scheme    *runtime.Scheme
	mapper    meta.RESTMapper
	discovery *capability.Directory
	server    client.Reader
	metadata  metadata.Interface
	// started is kept only for a further cache.
	started atomic.Bool
}

// Wrap makes one of controller-runtime's caches, with our informers. Its requests must go through Transport. The first
// call makes the manager's own.
func (c *Cache) Wrap(config *rest.Config, options cache.Options, newCache cache.NewCacheFunc) (_ View, err error) {
	if options.NewInformer != nil {
		return View{}, errors.New("a sharded manager makes its own informers, and cannot use cache.Options.NewInformer; " +
			"to change their ListerWatchers or indexers, wrap the NewInformer that manager.Options.NewCache is given")
	}
	in := &instance{cache: c, scheme: options.Scheme, mapper: options.Mapper}
	if c.main == nil {
		c.main = in
		if c.listed, c.whole, err = resolveKinds(in.scheme, in.mapper, c.options); err != nil {
			return View{}, err
		}
	}
	unthrottled := rest.CopyConfig(config) // A watch must not wait for discovery behind reconciles.
	unthrottled.RateLimiter, unthrottled.QPS = nil, -1
	discoveryClient, err := discovery.NewDiscoveryClientForConfigAndClient(unthrottled, options.HTTPClient)
	if err != nil {
		return View{}, err
	}
	in.discovery = capability.NewDirectory(discoveryClient.RESTClient())
	in.server, err = client.New(config,
		client.Options{HTTPClient: options.HTTPClient, Scheme: in.scheme, Mapper: in.mapper})
	if err != nil {
		return View{}, err
	}
	if in.metadata, err = metadata.NewForConfigAndClient(unthrottled, options.HTTPClient); err != nil {
		return View{}, err
	}
	options.NewInformer = in.newInformer
	in.inner, err = newCache(config, options)
	return View{Reader{in.inner, in}}, err
}

// of returns the store of an object or a list.
func (in *instance) of(obj runtime.Object) (*Store, error) {
	f, err := formOf(obj, in.scheme)
	if err != nil {
		return nil, err
	}
	return in.ofForm(f)
}

func (in *instance) ofForm(f form) (*Store, error) {
	c, key := in.cache, storeKey{in, f}
	c.mu.RLock()
	s := c.stores[key]
	c.mu.RUnlock()
	if s != nil {
		return s, nil
	}
	k, err := in.kindOf(f)
	if err != nil {
		return nil, err
	}
	s = &Store{form: f, Kind: k, cache: c, in: in, holding: holding.New(c.lifetime, c.untilBroken)}
	if !s.followsShare() || c.whole.Has(f.gvk.GroupKind()) {
		s.holding.Pin()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stores[key] == nil {
		c.stores[key] = s
		s.setRanges(c.ranges, c.unwatched)
	}
	return c.stores[key], nil
}

// kindOf returns nil if the form is not sharded.
func (in *instance) kindOf(f form) (*Kind, error) {
	c := in.cache
	if c.ByNamespace() {
		return kindByNamespace(in.mapper, f.gvk, c.options.Hash)
	}
	k := c.listed[f.gvk.GroupKind()]
	if k != nil && f.representation == asMetadata {
		if _, unreadable := k.Locator.Point(&metav1.PartialObjectMetadata{}); unreadable != nil {
			c.fallbacks.record(f, k, toWhole, keyNotInMetadata)
			k = nil
		}
	}
	return k, nil
}

// newInformer is the NewInformer of controller-runtime's cache.
func (in *instance) newInformer(
	lw toolscache.ListerWatcher, obj runtime.Object, resync time.Duration, indexers toolscache.Indexers,
) toolscache.SharedIndexInformer {
	s, err := in.of(obj)
	var mapping *meta.RESTMapping
	if err == nil {
		mapping, err = in.mapper.RESTMapping(s.gvk.GroupKind(), s.gvk.Version)
	}
	if err != nil {
		return toolscache.NewSharedIndexInformer(lw, obj, resync, indexers) // A custom cache has a scheme of its own.
	}
	p := newPart(s, mapping.Resource, lw, obj, resync, indexers)
	s.addPart(p)
	return p
}
