// Package clientgo makes a program on plain client-go scale with its number of replicas.
//
// A Replica owns namespaces. Its informer factories cache every namespaced type for those alone, and its queues give
// the workers only the objects in them. A cluster-scoped object is cached by every replica, and worked on by the one
// that its name chooses. Listers give the answers that they would give unsharded: a read outside the replica's
// namespaces waits while the informer fetches what it needs, and that stays cached for as long as it is used.
//
// To divide the objects within a namespace, use the packages informer and coordinator.
package clientgo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/api/meta"
	discoverycache "k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/internal/pod"
	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Options configures a Replica. Only Group is required.
type Options struct {
	// Group names the replicas that share the work. It must be a DNS label.
	Group string
	// Namespace holds the group's Leases. The default is the pod's.
	Namespace string
	// The rest is as in coordinator.Options. The division is by load even without Balancing.
	Identity, Version string
	Balancing         *coordinator.Balancing
	MaxShare          float64
	Timings           coordinator.Timings
	Metrics           prometheus.Registerer
}

// Replica is one process's part in a group. It is safe for concurrent use.
type Replica struct {
	config     *rest.Config
	httpClient *http.Client
	// unthrottled is for the Leases and for discovery, which must not wait behind the program's requests.
	unthrottled *kubernetes.Clientset
	discovery   *capability.Directory
	mapper      meta.ResettableRESTMapper
	modes       source.Modes
	timings     coordinator.Timings
	coordinator *coordinator.Coordinator
	caches      *caches
	hasQueue    atomic.Bool
	followLease sync.Once

	// lifetime ends when the program's work must stop at once.
	lifetime context.Context
	end      context.CancelCauseFunc
}

// Namespace with FNV-1a is the key that stock API servers filter by.
var (
	byNamespace, _ = shard.NewLocator(shard.Namespace, shard.FNV1a)
	byName, _      = shard.NewLocator(shard.Name, shard.FNV1a)
)

func pointOf(name cache.ObjectName) uint64 {
	point, _ := byName.PointOfName("", cmp.Or(name.Namespace, name.Name))
	return point
}

// These are the coordinator's.
const defaultRenewDeadline, defaultShutdownTimeout = 10 * time.Second, 20 * time.Second

// NewReplica makes no request.
func NewReplica(config *rest.Config, options Options) (_ *Replica, err error) {
	if config == nil {
		return nil, errors.New("a replica needs a rest.Config")
	}
	if options.Namespace == "" {
		if options.Namespace, err = pod.Namespace(); err != nil {
			return nil, fmt.Errorf("outside a pod, set clientgo.Options.Namespace for the group's Leases: %w", err)
		}
	}
	r := &Replica{config: rest.CopyConfig(config), modes: source.NewModes(options.Metrics), timings: options.Timings}
	r.config.UserAgent = cmp.Or(config.UserAgent, rest.DefaultKubernetesUserAgent())
	r.config.Wrap(memory.Transport)
	if r.httpClient, err = rest.HTTPClientFor(r.config); err != nil {
		return nil, err
	}
	unthrottled := rest.CopyConfig(r.config)
	unthrottled.RateLimiter, unthrottled.QPS, unthrottled.Timeout = nil, -1, 0
	if r.unthrottled, err = kubernetes.NewForConfig(unthrottled); err != nil {
		return nil, err
	}
	r.discovery = capability.NewDirectory(r.unthrottled.Discovery().RESTClient())
	r.mapper = restmapper.NewDeferredDiscoveryRESTMapper(discoverycache.NewMemCacheClient(r.unthrottled.Discovery()))
	r.lifetime, r.end = context.WithCancelCause(context.Background())
	r.caches = &caches{untilBroken: feed.UntilBroken(cmp.Or(r.timings.RenewDeadline, defaultRenewDeadline) + time.Second)}
	if r.caches.metadata, err = metadata.NewForConfigAndClient(unthrottled, r.httpClient); err != nil {
		return nil, err
	}
	r.coordinator, err = coordinator.New(r.unthrottled.CoordinationV1(), coordinator.Options{
		Namespace: options.Namespace, Group: options.Group, Identity: options.Identity, Version: options.Version,
		Key: byNamespace.Key(), Hash: byNamespace.Hash(),
		Resources: map[string]shard.Key{leases.AllResources: shard.Namespace},
		Cache:     r.caches, Check: r.check, OnGain: r.gained,
		Balancing: cmp.Or(options.Balancing, &coordinator.Balancing{}), Timings: options.Timings, Metrics: options.Metrics,
		MaxShare: options.MaxShare, Events: r.unthrottled.CoreV1(),
	})
	if err != nil {
		return nil, err
	}
	return r, nil
}

func (r *Replica) check(context.Context) error {
	if !r.hasQueue.Load() {
		return errors.New("the program has guarded no queue")
	}
	return nil
}

func (r *Replica) gained(ranges shard.Set) {
	r.followLease.Do(func() {
		context.AfterFunc(r.caches.guards.Admitter().Lost(), func() { r.end(coordinator.ErrLeaseLost) })
	})
	r.caches.gained(ranges)
}

// Run takes the place of leader election. It calls work, which should start the informers and the workers, and return
// once its context has ended and they have stopped.
//
// When ctx ends, work goes on until the replica's namespaces have been handed over. If the Lease is lost, the context
// of work ends at once, before another replica may start, and Run returns coordinator.ErrLeaseLost. After any error the
// process must end.
func (r *Replica) Run(ctx context.Context, work func(context.Context) error) error {
	working, stopWork := context.WithCancel(context.WithoutCancel(ctx))
	defer stopWork()
	leaving, leave := context.WithCancel(ctx)
	defer leave()
	// The coordinator also gives up its Lease when it leaves, which is no failure.
	failed := make(chan error, 1)
	context.AfterFunc(r.lifetime, func() {
		stopWork()
		if leaving.Err() == nil {
			failed <- context.Cause(r.lifetime)
		}
		close(failed)
		leave()
	})
	context.AfterFunc(leaving, func() {
		select {
		case <-time.After(cmp.Or(r.timings.ShutdownTimeout, defaultShutdownTimeout)):
			stopWork()
		case <-working.Done():
		}
	})
	workErr := make(chan error, 1)
	go func() {
		defer leave()
		workErr <- work(working)
	}()
	err := r.coordinator.Run(leaving)
	r.end(err)
	if errors.Is(err, coordinator.ErrStuck) {
		return err // Work may never return.
	}
	return errors.Join(cmp.Or(err, <-failed), <-workErr)
}

// Owns reports whether this replica is the one that works on an object now. The namespace is empty for a cluster-scoped
// one.
func (r *Replica) Owns(namespace, name string) bool {
	return r.caches.guards.Owns(pointOf(cache.NewObjectName(namespace, name)))
}

// Ready is the readiness check of coordinator.Coordinator.
func (r *Replica) Ready(request *http.Request) error { return r.coordinator.Ready(request) }
