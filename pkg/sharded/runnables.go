package sharded

import (
	"errors"
	"net/http"
	"strings"

	"github.com/go-logr/logr"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
)

// Add implements manager.Manager. A cache runs in every replica, since the sharded controllers that read it do.
func (m *shardedManager) Add(r manager.Runnable) error {
	onLeader, says := r.(manager.LeaderElectionRunnable)
	switch r := r.(type) {
	case webhook.Server:
		m.servesWebhooks.Store(true)
	case interface{ GetCache() cache.Cache }: // The manager runs a cluster, or another manager, in every replica.
	case cache.Cache:
		return m.Manager.Add(inEveryReplica{r})
	case interface{ GetLogger() logr.Logger }:
		if !m.electsLeader && (!says || onLeader.NeedLeaderElection()) {
			r.GetLogger().Error(nil,
				"This controller is not sharded and leader election is off, so every replica will reconcile every object",
				"fix", "build it with sharded.NewControllerManagedBy, or turn leader election on")
		}
	}
	return m.Manager.Add(r)
}

type inEveryReplica struct{ manager.Runnable }

func (inEveryReplica) NeedLeaderElection() bool { return false }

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
