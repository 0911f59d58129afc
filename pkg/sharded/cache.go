package sharded

import (
	"context"

	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/kubeshard/kubeshard/internal/objectcache"
	"github.com/kubeshard/kubeshard/internal/queue/guard"
)

// view is what the manager's GetCache returns. It leads from a wrapped manager back to ours.
type view struct {
	objectcache.View
	manager *shardedManager
}

// unwrap finds the sharded manager behind a manager that may be wrapped. It returns nil for a plain one.
func unwrap(mgr manager.Manager) *shardedManager {
	for _, indexer := range []client.FieldIndexer{mgr.GetCache(), mgr.GetFieldIndexer()} {
		if v, ok := indexer.(*view); ok {
			return v.manager
		}
	}
	return nil
}

// GetCache implements manager.Manager.
func (m *shardedManager) GetCache() cache.Cache { return m.view }

// GetFieldIndexer implements manager.Manager.
func (m *shardedManager) GetFieldIndexer() client.FieldIndexer { return m.view }

func (m *shardedManager) wrapNewCache(newCache cache.NewCacheFunc) cache.NewCacheFunc {
	if newCache == nil {
		newCache = cache.New
	}
	return func(config *rest.Config, options cache.Options) (cache.Cache, error) {
		inner, err := m.cache.Wrap(config, options, newCache)
		m.view = &view{objectcache.View{Reader: m.cache.Reader()}, m}
		return inner, err
	}
}

func (m *shardedManager) wrapNewClient(
	newClient client.NewClientFunc, given *client.CacheOptions,
) client.NewClientFunc {
	if newClient == nil {
		newClient = client.New
	}
	if given != nil && given.Reader != nil {
		return newClient // It does not read the manager's cache.
	}
	return func(config *rest.Config, options client.Options) (client.Client, error) {
		consistent := ptr.Deref(options.Cache.EnableReadYourWritesConsistency, false)
		options.Cache.Reader, options.Cache.EnableReadYourWritesConsistency = m.view.Reader, nil
		inner, err := newClient(config, options)
		if err != nil || !consistent {
			return inner, err
		}
		return m.cache.Consistent(inner, ptr.Deref(options.DryRun, false)), nil
	}
}

// coordinated is the manager's cache as the coordinator's Cache, and as the Host of its guards.
type coordinated struct {
	*objectcache.Cache
	manager *shardedManager
}

var _ guard.Host = coordinated{}

func (c coordinated) AttachGuards(guards *guard.Set) {
	c.manager.guards = guards
	c.Join(guards, c.manager.logger)
}

func (c coordinated) Cached() (all []guard.Cached) {
	for _, s := range c.Stores() {
		if s.Kind != nil {
			all = append(all, guard.Cached{Objects: s, Locator: s.Kind.Locator})
		}
	}
	return all
}

func (c coordinated) Check(ctx context.Context) error {
	err := c.Cache.Check(ctx)
	c.manager.startup.lastCheck.Store(&err)
	return err
}
