// Package sharded makes a controller-runtime controller scale with its number of replicas.
//
// Replace ctrl.NewManager with NewManager, and ctrl.NewControllerManagedBy with
// NewControllerManagedBy. Reconcile is then called for each object by one replica,
// whose cache holds that object and the objects that it controls.
//
// Reads through the manager's client give the same results as with a plain manager, and controllers get the same
// events. Where the shard is not enough for that, the replica reads from the API server or caches a type whole, and
// logs why. In-memory state that spans objects, such as an allocator or a mutex, is not shared between replicas.
package sharded

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/discovery"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type shardedManager struct {
	manager.Manager
	options     Options
	stores      *stores
	view        *view
	coordinator *coordinator.Coordinator
	// end ends the stores' lifetime. With a cause, it makes Start fail.
	end context.CancelCauseFunc
	// base ends with the program's BaseContext, if it has one.
	base context.Context

	electsLeader   bool
	servesWebhooks atomic.Bool
	started        atomic.Bool
	startup        startup

	mu      sync.Mutex
	guarded map[*kind]bool
}

// NewManager returns a manager whose cache holds this replica's shard of the types in options, and
// all of any other type. Those types must be installed. It adds a readiness check named "shard".
//
// Its client can read every object, while its GetCache shows only the shard. Leader election, if on, still governs
// every runnable but the sharded controllers.
func NewManager(config *rest.Config, managerOptions manager.Options, options Options) (manager.Manager, error) {
	if err := options.complete(managerOptions); err != nil {
		return nil, err
	}
	fallbacks, err := newFallbacks(options, metrics.Registry)
	if err != nil {
		return nil, err
	}
	m := &shardedManager{options: options, electsLeader: managerOptions.LeaderElection, guarded: map[*kind]bool{}}
	m.stores = &stores{fallbacks: fallbacks, byForm: map[form]*store{}}
	m.stores.gains.Store(&freshness{})
	m.stores.lifetime, m.end = context.WithCancelCause(context.Background())
	m.base = context.Background()
	if managerOptions.BaseContext != nil {
		// Controllers and caches must outlast a signal, until their ranges have been handed over.
		m.base = managerOptions.BaseContext()
		managerOptions.BaseContext = func() context.Context { return context.WithoutCancel(m.base) }
	}
	managerOptions.NewCache = m.wrapNewCache(managerOptions.NewCache)
	managerOptions.NewClient = m.wrapNewClient(managerOptions.NewClient, managerOptions.Client.Cache)
	if managerOptions.Client.Cache != nil {
		managerOptions.Client.Cache = new(*managerOptions.Client.Cache) // The manager writes its cache into these.
	}
	m.Manager, err = manager.New(config, managerOptions)
	if err != nil {
		return nil, err
	}
	fallbacks.logger = m.GetLogger().WithName("sharded")

	leases, err := coordinationclient.NewForConfigAndClient(unthrottled(config), m.GetHTTPClient())
	if err != nil {
		return nil, err
	}
	core, err := corev1client.NewForConfigAndClient(unthrottled(config), m.GetHTTPClient())
	if err != nil {
		return nil, err
	}
	coordinatorOptions := coordinator.Options{
		Namespace: options.Namespace, Group: options.Group, Identity: options.Identity, Key: options.Key, Hash: options.Hash,
		Resources: map[string]shard.Key{}, Cache: m.stores, Check: m.startup.check,
		Balancing: options.Balancing, Timings: options.Timings, Metrics: metrics.Registry, Events: core,
		Version: options.Version,
	}
	for _, k := range m.stores.kinds {
		coordinatorOptions.Resources[k.resource.GroupResource().String()] = k.locator.Key()
	}
	if options.OnRelease != nil {
		coordinatorOptions.OnLoss = func(ranges shard.Set) { m.stores.released(ranges, options.OnRelease) }
	}
	m.coordinator, err = coordinator.New(leases, coordinatorOptions)
	if err != nil {
		return nil, err
	}
	return m, errors.Join(m.AddReadyzCheck("shard", m.ready), m.Manager.Add(&m.startup))
}

// unthrottled keeps renewals and discovery from waiting behind reconciles.
func unthrottled(config *rest.Config) *rest.Config {
	config = rest.CopyConfig(config)
	config.RateLimiter, config.QPS = nil, -1
	return config
}

func (m *shardedManager) wrapNewCache(newCache cache.NewCacheFunc) cache.NewCacheFunc {
	if newCache == nil {
		newCache = cache.New
	}
	return func(config *rest.Config, options cache.Options) (_ cache.Cache, err error) {
		ss := m.stores
		ss.kinds, err = resolveKinds(options.Scheme, options.Mapper, m.options)
		if err != nil {
			return nil, err
		}
		discoveryClient, err := discovery.NewDiscoveryClientForConfigAndClient(unthrottled(config), options.HTTPClient)
		if err != nil {
			return nil, err
		}
		shardOptions := informer.Options{Metrics: metrics.Registry, RequireServerFiltering: m.options.RequireServerFiltering}
		ss.newShard = func(ranges shard.Set) *informer.Shard {
			return informer.NewShard(discoveryClient, ranges, shardOptions)
		}
		ss.scheme, ss.newStockInformer = options.Scheme, options.NewInformer
		if ss.newStockInformer == nil {
			ss.newStockInformer = toolscache.NewSharedIndexInformer
		}
		options.NewInformer = ss.newInformer
		inner, err := newCache(config, options)
		m.view = &view{reader{inner, ss}, m}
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
		options.Cache.Reader = m.view.reader
		inner, err := newClient(config, options)
		if err != nil || !ptr.Deref(options.Cache.EnableReadYourWritesConsistency, false) {
			return inner, err
		}
		return consistentClient{Client: inner, stores: m.stores, dryRun: ptr.Deref(options.DryRun, false)}, nil
	}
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

func (m *shardedManager) noteGuarded(k *kind) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.guarded[k] = true
}

// fail stops the manager, for an error that has no caller to return to.
func (m *shardedManager) fail(err error) { m.end(err) }

// prepare makes the informers of the sharded types. A handoff syncs only those that exist.
func (m *shardedManager) prepare(ctx context.Context) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, k := range m.stores.kinds {
		if _, err := m.view.Cache.GetInformer(ctx, k.object, cache.BlockUntilSynced(false)); err != nil {
			return fmt.Errorf("making the informer for %s: %w", k.resource.GroupResource(), err)
		}
		if s, err := m.stores.of(k.object); err != nil || len(s.currentParts()) == 0 {
			return fmt.Errorf("the cache does not shard %s: "+
				"make manager.Options.NewCache pass the NewInformer of its options on to cache.New", k.gvk.Kind)
		}
		if k.reconciled && !m.guarded[k] {
			m.stores.fallbacks.logger.Error(nil,
				"No sharded controller reconciles this type in sharded.Options.For, unless one is added later",
				"type", k.gvk.GroupKind().String(),
				"fix", "build its controller with sharded.NewControllerManagedBy or sharded.Guard, or take it out of For")
		}
	}
	return nil
}

// failureGrace is how long Start waits for a handoff after the manager has failed. A process that has lost its
// leadership must end before the next leader starts, which by default is five seconds later.
const failureGrace = 2 * time.Second

// Start runs the manager. When ctx ends, the controllers go on until their ranges have been handed over.
// After an error the process must end: the replica may not have left its group yet.
func (m *shardedManager) Start(ctx context.Context) error {
	if m.started.Swap(true) {
		return errors.New("the manager has been started already")
	}
	defer m.end(nil)
	if err := m.prepare(ctx); err != nil {
		return err
	}
	managerCtx, stopManager := context.WithCancel(context.WithoutCancel(ctx))
	defer stopManager()
	ctx, leave := context.WithCancel(klog.NewContext(ctx, m.GetLogger().WithName("coordinator")))
	defer leave()
	defer context.AfterFunc(m.stores.lifetime, leave)()
	defer context.AfterFunc(m.base, leave)()
	managerErr, coordinatorErr := make(chan error, 1), make(chan error, 1)
	go func() { managerErr <- m.Manager.Start(managerCtx) }()
	go func() { coordinatorErr <- m.coordinator.Run(ctx) }()
	go m.failIfNeverSynced(ctx)
	select {
	case err := <-managerErr:
		leave()
		select {
		case alsoErr := <-coordinatorErr:
			err = errors.Join(err, alsoErr)
		case <-time.After(failureGrace):
		}
		return errors.Join(err, context.Cause(m.stores.lifetime))
	case err := <-coordinatorErr:
		err = errors.Join(context.Cause(m.stores.lifetime), err)
		stopManager()
		if errors.Is(err, coordinator.ErrStuck) {
			return err // The manager would wait for the same reconcile, perhaps for ever.
		}
		return errors.Join(err, <-managerErr)
	}
}
