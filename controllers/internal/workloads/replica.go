// Package workloads runs Kubernetes' Deployment, ReplicaSet, StatefulSet, Job and CronJob
// controllers as one replica of a group that divides the namespaces.
package workloads

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Options configures a Replica.
type Options struct {
	// Workers names the controllers to run, with the number of workers of each.
	Workers map[Controller]int
	// Group is passed to the coordinator, with its Key and Cache set.
	Group  coordinator.Options
	Resync time.Duration
	// Transform, if set, is applied to each object before it is cached.
	Transform cache.TransformFunc
	// Unguarded lets the controllers work on whatever is cached, for a test that must see what then goes wrong.
	Unguarded bool
}

// Replica is some controllers, their sharded informers, and their place in a group.
type Replica struct {
	options Options
	config  *rest.Config
	group   *coordinator.Coordinator
	shard   *informer.Shard
	reader  kubernetes.Interface
	factory informers.SharedInformerFactory
	sharded map[string]bool
	runs    []func()

	// working outlasts the context of Run, so that work goes on while the namespaces are handed over.
	working     context.Context
	stopWorking context.CancelFunc
}

// New sets the controllers up. Each gets the rate limit of config for itself, as in kube-controller-manager.
func New(ctx context.Context, config *rest.Config, options Options) (*Replica, error) {
	reader, err := kubernetes.NewForConfig(rest.AddUserAgent(rest.CopyConfig(config), "shared-informers"))
	if err != nil {
		return nil, err
	}
	leaseConfig := rest.AddUserAgent(rest.CopyConfig(config), "coordinator")
	leaseConfig.QPS = -1 // The coordinator paces itself, and a renewal must not wait.
	leases, err := kubernetes.NewForConfig(leaseConfig)
	if err != nil {
		return nil, err
	}
	r := &Replica{
		options: options, config: config, reader: reader, sharded: map[string]bool{},
		shard: informer.NewShard(reader.Discovery(), shard.None(), informer.Options{Metrics: options.Group.Metrics}),
		factory: informers.NewSharedInformerFactoryWithOptions(reader, options.Resync,
			informers.WithTransform(options.Transform)),
	}
	options.Group.Key, options.Group.Cache, options.Group.Resources = shard.Namespace, r.shard,
		resourcesOf(options.Workers)
	options.Group.Events = leases.CoreV1()
	r.group, err = coordinator.New(leases.CoordinationV1(), options.Group)
	if err != nil {
		return nil, err
	}
	r.working, r.stopWorking = context.WithCancel(context.WithoutCancel(ctx))
	for name, workers := range options.Workers {
		if err := r.add(name, workers); err != nil {
			r.stopWorking()
			return nil, fmt.Errorf("the %s controller: %w", name, err)
		}
	}
	return r, nil
}

// Run works until ctx ends, and then hands the replica's namespaces over.
func (r *Replica) Run(ctx context.Context) error {
	r.factory.Start(r.working.Done())
	var running sync.WaitGroup
	for _, run := range r.runs {
		running.Go(run)
	}
	err := r.group.Run(ctx)
	r.stopWorking()
	if err != nil {
		return err // A worker may be stuck.
	}
	running.Wait()
	r.factory.Shutdown()
	return nil
}

// Ready is a readiness check.
func (r *Replica) Ready(request *http.Request) error { return r.group.Ready(request) }
