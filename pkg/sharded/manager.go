// Package sharded makes a controller-runtime controller scale with its number of replicas.
//
// Replace ctrl.NewManager with NewManager, and ctrl.NewControllerManagedBy with
// NewControllerManagedBy. Reconcile is then called for each object by one replica,
// which caches that object's namespace, or for listed types the object and those that it controls.
//
// Reads through the manager's client and its cache give the same results as with a plain manager, and controllers get
// the same events. Where the shard is not enough for that, the replica reads from the API server or caches more, and
// logs why. In-memory state that spans objects, such as an allocator or a mutex, is not shared between replicas.
package sharded

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/objectcache"
	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type shardedManager struct {
	manager.Manager
	options     Options
	logger      logr.Logger
	cache       *objectcache.Cache
	view        *view
	coordinator *coordinator.Coordinator
	guards      *guard.Set
	// lifetime ends when the manager has stopped. Ending it with a cause makes Start fail.
	lifetime context.Context
	end      context.CancelCauseFunc
	// base ends with the program's BaseContext, if it has one.
	base context.Context
	// gracePeriod is how long cancelled work may delay the end of Start, or negative for no limit.
	gracePeriod time.Duration

	electsLeader   bool
	leaderLease    string
	servesWebhooks atomic.Bool
	started        atomic.Bool
	startup        startup

	mu          sync.Mutex // guards controllers; no other lock is taken under it
	controllers []guardedController
}

// NewManager returns a manager whose cache holds this replica's namespaces. If the options list types, it holds this
// replica's shard of those, which must be installed, and all of any other type. It adds a readiness check named
// "shard".
//
// Its client and its cache can read every object. Leader election, if on, still governs every runnable but the sharded
// controllers and the caches.
func NewManager(config *rest.Config, managerOptions manager.Options, options Options) (manager.Manager, error) {
	if err := options.complete(managerOptions); err != nil {
		return nil, err
	}
	if config == nil {
		return nil, errors.New("a manager needs a rest.Config")
	}
	m := &shardedManager{
		options: options, electsLeader: managerOptions.LeaderElection, leaderLease: managerOptions.LeaderElectionID,
		gracePeriod: ptr.Deref(managerOptions.GracefulShutdownTimeout, defaultGracePeriod),
	}
	m.lifetime, m.end = context.WithCancelCause(context.Background())
	var err error
	if m.cache, err = objectcache.New(m.lifetime, options.forCache()); err != nil {
		return nil, err
	}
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
	managerOptions.Cache.HTTPClient = m.wrapClient(managerOptions.Cache.HTTPClient)
	managerOptions.Client.HTTPClient = m.wrapClient(managerOptions.Client.HTTPClient)
	wrapped := rest.CopyConfig(config)
	wrapped.Wrap(m.wrapTransport)
	if m.Manager, err = manager.New(wrapped, managerOptions); err != nil {
		return nil, err
	}
	m.logger = m.GetLogger().WithName("sharded")
	if m.coordinator, err = m.newCoordinator(cmp.Or(managerOptions.LeaderElectionConfig, config)); err != nil {
		return nil, err
	}
	return m, errors.Join(m.AddReadyzCheck("shard", m.ready), m.Manager.Add(&m.startup))
}

func (m *shardedManager) newCoordinator(config *rest.Config) (*coordinator.Coordinator, error) {
	// Renewals must not wait behind reconciles, and the coordinator has timeouts of its own, as leader election does.
	config = rest.CopyConfig(config)
	config.RateLimiter, config.QPS, config.Timeout = nil, -1, 0
	clients, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	o := m.options
	options := coordinator.Options{
		Namespace: o.Namespace, Group: o.Group, Identity: o.Identity, Version: o.Version, Key: o.Key, Hash: o.Hash,
		Resources: map[string]shard.Key{}, Cache: coordinated{m.cache, m}, Check: m.startup.check, OnLoss: m.released,
		Balancing: o.Balancing, MaxShare: o.MaxShare, Timings: o.Timings,
		Metrics: metrics.Registry, Events: clients.CoreV1(),
	}
	if m.cache.ByNamespace() {
		options.Resources[leases.AllResources] = o.Key
	}
	for _, k := range m.cache.Listed() {
		options.Resources[k.Resource.GroupResource().String()] = k.Locator.Key()
	}
	return coordinator.New(clients.CoordinationV1(), options)
}

// fail stops the manager, for an error that has no caller to return to.
func (m *shardedManager) fail(err error) { m.end(err) }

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
	defer context.AfterFunc(m.lifetime, leave)()
	defer context.AfterFunc(m.base, leave)()
	managerErr, coordinatorErr := make(chan error, 1), make(chan error, 2)
	go func() { managerErr <- m.Manager.Start(managerCtx) }()
	go func() { coordinatorErr <- m.coordinator.Run(ctx) }()
	go m.giveUpOnStuckWork(ctx, managerCtx.Done(), coordinatorErr)
	go m.failIfNeverSynced(ctx)
	select {
	case err := <-managerErr:
		leave()
		select {
		case alsoErr := <-coordinatorErr:
			err = errors.Join(err, alsoErr)
		case <-time.After(failureGrace):
		}
		return errors.Join(err, context.Cause(m.lifetime))
	case err := <-coordinatorErr:
		err = errors.Join(context.Cause(m.lifetime), err)
		stopManager()
		if errors.Is(err, coordinator.ErrStuck) {
			return err // The manager would wait for the same reconcile, perhaps for ever.
		}
		return errors.Join(err, <-managerErr)
	}
}

// giveUpOnStuckWork sends ErrStuck if work outlasts the end of leaving by the time that a plain manager would wait for
// it.
func (m *shardedManager) giveUpOnStuckWork(leaving context.Context, ended <-chan struct{}, result chan<- error) {
	if m.gracePeriod < 0 {
		return
	}
	<-leaving.Done()
	select {
	case <-time.After(m.options.Timings.ShutdownTimeout + max(m.gracePeriod, failureGrace)):
		result <- fmt.Errorf("%w, and the manager's GracefulShutdownTimeout of %v is over",
			coordinator.ErrStuck, m.gracePeriod)
	case <-ended:
	}
}
