package sharded

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/go-logr/logr"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/kubeshard/kubeshard/internal/objectcache"
)

// Add implements manager.Manager. A runnable that needs leader election runs in only one replica, so it is given a
// context with which GetCache shows every object, and not just the shard.
func (m *shardedManager) Add(r manager.Runnable) error {
	switch r := r.(type) {
	case webhook.Server:
		m.servesWebhooks.Store(true)
		return m.Manager.Add(r)
	case *manager.Server, interface{ GetCache() cache.Cache }:
		return m.Manager.Add(r) // The manager recognises these by type, so they must not be wrapped.
	case manager.LeaderElectionRunnable:
		if !r.NeedLeaderElection() {
			return m.Manager.Add(r.(manager.Runnable))
		}
	}
	if m.electsLeader {
		return m.Manager.Add(onLeader{r})
	}
	if c, isController := r.(interface{ GetLogger() logr.Logger }); isController {
		c.GetLogger().Error(nil,
			"This controller is not sharded and leader election is off, so every replica will reconcile every object",
			"fix", "build it with sharded.NewControllerManagedBy, or turn leader election on")
	}
	return m.Manager.Add(r)
}

type onLeader struct{ manager.Runnable }

func (r onLeader) Start(ctx context.Context) error {
	return r.Runnable.Start(objectcache.OnLeader(ctx))
}

// Warmup lets a controller start its sources before it is the leader, if it has been told to.
func (r onLeader) Warmup(ctx context.Context) error {
	if warm, ok := r.Runnable.(interface{ Warmup(context.Context) error }); ok {
		return warm.Warmup(objectcache.OnLeader(ctx))
	}
	return nil
}

// GetWebhookServer implements manager.Manager.
func (m *shardedManager) GetWebhookServer() webhook.Server {
	m.servesWebhooks.Store(true)
	return m.Manager.GetWebhookServer()
}

// ready is the readiness check. The API server calls a webhook only in a ready pod, and may need that webhook to list
// the pod's types or to admit its Lease. To avoid a deadlock, a pod that may be serving a webhook is ready without
// having synced or joined the group.
func (m *shardedManager) ready(request *http.Request) error {
	err := m.coordinator.Ready(request)
	if err == nil || m.servesWebhooks.Load() {
		return nil
	}
	// The webhook may be in this pod all the same, outside the manager.
	if failure := errors.Join(err, m.cache.Failures()); strings.Contains(failure.Error(), "conversion webhook") {
		return nil
	}
	return err
}
