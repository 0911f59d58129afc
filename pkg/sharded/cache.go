package sharded

import (
	"cmp"
	"context"
	"slices"

	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/kubeshard/kubeshard/internal/objectcache"
	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/shard"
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
		wrapped, err := m.cache.Wrap(config, options, newCache)
		m.view = &view{wrapped, m}
		return wrapped.Cache, err
	}
}

// NewCache is controller-runtime's cache.New for a further cache of the manager's cluster, such as one with other
// selectors. The result is sharded as the manager's own cache is, and is caught up at a handoff. Start it with mgr.Add.
//
// The scheme, the mapper and the HTTP client are by default the manager's. For a manager that is not from NewManager,
// it makes a plain cache.
func NewCache(mgr manager.Manager, options cache.Options) (cache.Cache, error) {
	options.Scheme, options.Mapper = cmp.Or(options.Scheme, mgr.GetScheme()), cmp.Or(options.Mapper, mgr.GetRESTMapper())
	options.HTTPClient = cmp.Or(options.HTTPClient, mgr.GetHTTPClient())
	m := unwrap(mgr)
	if m == nil {
		return cache.New(mgr.GetConfig(), options)
	}
	options.HTTPClient = m.wrapClient(options.HTTPClient)
	wrapped, err := m.cache.Wrap(mgr.GetConfig(), options, cache.New)
	if err != nil {
		return nil, err
	}
	return wrapped, nil
}

// Owns reports whether this replica is the one that reconciles an object now. It is for code outside Reconcile that
// keeps or serves state for each object. It is true for a type that is not sharded, and on a plain manager.
func Owns(mgr manager.Manager, obj client.Object) (bool, error) {
	m := unwrap(mgr)
	if m == nil {
		return true, nil
	}
	s, err := m.cache.Of(obj)
	if err != nil || s.Kind == nil {
		return err == nil, err
	}
	point, known := s.Kind.Locator.PointOfName(obj.GetNamespace(), obj.GetName())
	if !known {
		point, known = s.Point(s.NameOf(obj.GetNamespace(), obj.GetName())) // A transform may have dropped the key.
	}
	if !known {
		point, err = s.Kind.Locator.Point(obj)
	}
	return err == nil && m.guards.Owns(point), err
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
		if s.IsDivided() {
			all = append(all, guard.Cached{Objects: s, Locator: s.Kind.Locator})
		}
	}
	return all
}

// Recover does for the controllers whose events cross shards what a plain manager's successor does for all: it gives
// their watches an initial list. Only so is an object reconciled whose dependency was deleted while nobody was
// watching.
func (c coordinated) Recover(ctx context.Context, owned shard.Set) {
	controllers := slices.DeleteFunc(c.manager.guardedControllers(), func(g guardedController) bool {
		return !g.reachesAcross()
	})
	if len(controllers) == 0 || c.CatchUp(ctx, owned) != nil { // It fails only when the replica ends.
		return
	}
	for _, g := range controllers {
		g.gained(guard.Gain{Ranges: owned, InShard: owned, InWhole: owned})
	}
}

func (c coordinated) Check(ctx context.Context) error {
	err := c.Cache.Check(ctx)
	c.manager.startup.lastCheck.Store(&err)
	return err
}
