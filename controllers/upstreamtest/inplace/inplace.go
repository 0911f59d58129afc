// Package inplace stands in for the five controllers in Kubernetes' integration tests. Each of its
// controllers is a group of two sharded replicas, with their own informers. It is not internal only because
// those tests must import it.
package inplace

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/controllers/internal/workloads"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
)

const replicas = 2

// Controller is a group that runs one controller.
type Controller struct {
	name   workloads.Controller
	config *rest.Config
}

// The tests know it by these names too.
type (
	DeploymentController  = Controller
	ReplicaSetController  = Controller
	StatefulSetController = Controller
	ControllerV2          = Controller
)

// Informer is any of a factory's.
type Informer interface {
	Informer() cache.SharedIndexInformer
}

// newController uses the transport and the rate of the test's client. The test may read its own informers, so
// they are started too.
func newController(name workloads.Controller, client kubernetes.Interface, informers ...Informer) *Controller {
	for _, informer := range informers {
		informer.Informer()
	}
	core := client.CoreV1().RESTClient().(*rest.RESTClient)
	url := core.Get().URL()
	config := &rest.Config{Host: url.Scheme + "://" + url.Host, Transport: core.Client.Transport, QPS: -1}
	if limiter := core.GetRateLimiter(); limiter != nil {
		config.QPS, config.Burst = limiter.QPS(), max(1, int(limiter.QPS()))
	}
	return &Controller{name, config}
}

// NewStatefulSetController has upstream's signature.
func NewStatefulSetController(
	_ context.Context, pods, sets, claims, revisions Informer, client kubernetes.Interface,
) *Controller {
	return newController(workloads.StatefulSet, client, pods, sets, claims, revisions)
}

// NewController has the signature of upstream's for Jobs.
func NewController(_ context.Context, client kubernetes.Interface, pods, jobs, _, _ Informer) (*Controller, error) {
	return newController(workloads.Job, client, pods, jobs), nil
}

// NewControllerV2 has the signature of upstream's for CronJobs.
func NewControllerV2(_ context.Context, jobs, cronJobs Informer, client kubernetes.Interface) (*Controller, error) {
	return newController(workloads.CronJob, client, jobs, cronJobs), nil
}

// Run has upstream's signature, which leaves a panic as the only way to fail.
func (c *Controller) Run(ctx context.Context, workers int) {
	var running sync.WaitGroup
	defer running.Wait()
	for i := range replicas {
		replica, err := workloads.New(ctx, c.config, workloads.Options{
			Workers: map[workloads.Controller]int{c.name: workers},
			Group: coordinator.Options{
				Namespace: metav1.NamespaceSystem, Group: string(c.name), Identity: fmt.Sprint("replica-", i),
				Metrics: prometheus.NewRegistry(),
				// A test takes a controller for stopped as soon as it has cancelled its context.
				Timings: coordinator.Timings{SkipFirstWait: true, ShutdownTimeout: time.Nanosecond},
			},
		})
		if err != nil {
			panic(err)
		}
		running.Go(func() {
			if err := replica.Run(ctx); err != nil {
				panic(err)
			}
		})
	}
}
