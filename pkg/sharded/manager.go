// Package sharded makes a controller-runtime controller scale with its number of replicas.
//
// Replace ctrl.NewManager with NewManager, and ctrl.NewControllerManagedBy with
// NewControllerManagedBy. Reconcile stays as it is. It is then called for each object by
// one replica, whose cache holds that object and the objects that it controls.
package sharded

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type shardedManager struct {
	manager.Manager
	options     Options
	shard       *informer.Shard
	coordinator *coordinator.Coordinator
	kinds       map[schema.GroupKind]*kind
	// wholeInformer makes the informers of types that are not sharded.
	wholeInformer newInformerFunc
}

// NewManager returns a manager whose cache holds this replica's shard of the types in options, and
// all of any other type. Those types must be installed. It adds a readiness check named "shard".
//
// Leader election, if on, still governs every runnable but the sharded controllers.
func NewManager(config *rest.Config, managerOptions manager.Options, options Options) (manager.Manager, error) {
	if err := options.complete(managerOptions); err != nil {
		return nil, err
	}
	m := &shardedManager{options: options, wholeInformer: managerOptions.Cache.NewInformer}
	if m.wholeInformer == nil {
		m.wholeInformer = toolscache.NewSharedIndexInformer
	}
	managerOptions.Cache.NewInformer = m.newInformer
	var err error
	if m.Manager, err = manager.New(config, managerOptions); err != nil {
		return nil, err
	}
	if m.kinds, err = resolveKinds(m.Manager, options); err != nil {
		return nil, err
	}

	own := rest.CopyConfig(config)
	own.RateLimiter, own.QPS = nil, -1 // A renewal must not wait behind reconciles.
	discoveryClient, err := discovery.NewDiscoveryClientForConfigAndClient(own, m.GetHTTPClient())
	if err != nil {
		return nil, err
	}
	leases, err := coordinationclient.NewForConfigAndClient(own, m.GetHTTPClient())
	if err != nil {
		return nil, err
	}
	m.shard = informer.NewShard(discoveryClient, shard.None(), informer.Options{Metrics: metrics.Registry, RequireServerFiltering: options.RequireServerFiltering})
	resources := map[string]shard.Key{}
	for _, k := range m.kinds {
		resources[k.resource.GroupResource().String()] = k.locator.Key()
	}
	if m.coordinator, err = coordinator.New(leases, coordinator.Options{
		Namespace: options.Namespace, Group: options.Group, Identity: options.Identity, Key: options.Key, Hash: options.Hash, Resources: resources,
		Cache: m.shard, OnGain: m.gained, OnLoss: m.lost, Timings: options.Timings, Metrics: metrics.Registry,
	}); err != nil {
		return nil, err
	}
	return m, m.AddReadyzCheck("shard", m.coordinator.Ready)
}

// Start runs the manager. When ctx ends, the controllers go on until their ranges have been handed over.
func (m *shardedManager) Start(ctx context.Context) error {
	// A handoff waits only for the informers that exist, so these must not be left until first use.
	for _, k := range m.kinds {
		if _, err := m.GetCache().GetInformer(ctx, k.object, cache.BlockUntilSynced(false)); err != nil {
			return fmt.Errorf("making the informer for %s: %w", k.resource.GroupResource(), err)
		}
	}
	managerCtx, stopManager := context.WithCancel(context.WithoutCancel(ctx))
	ctx, leave := context.WithCancel(klog.NewContext(ctx, m.GetLogger().WithName("coordinator")))
	defer leave()
	var managerErr, coordinatorErr error
	var running sync.WaitGroup
	running.Go(func() {
		defer leave()
		managerErr = m.Manager.Start(managerCtx)
	})
	if m.GetCache().WaitForCacheSync(ctx) {
		coordinatorErr = m.coordinator.Run(ctx)
	}
	stopManager()
	running.Wait()
	return errors.Join(managerErr, coordinatorErr)
}
