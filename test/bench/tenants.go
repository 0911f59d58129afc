package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// tenants is ConfigMaps in many namespaces, which one label selects.
type tenants struct {
	*server
	label string
	sizes map[string]int
}

func newTenants(
	ctx context.Context, s *server, label string, namespaces int, sizeOf func(i int) int,
) (*tenants, error) {
	t := &tenants{server: s, label: label, sizes: map[string]int{}}
	for i := range namespaces {
		t.sizes[t.namespace(i)] = sizeOf(i)
	}
	return t, workload.Parallel(ctx, 4, namespaces, func(ctx context.Context, i int) error {
		_, err := s.client.CoreV1().Namespaces().Create(ctx,
			&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: t.namespace(i)}}, metav1.CreateOptions{})
		for j := 0; j < sizeOf(i) && err == nil; j++ {
			object := metav1.ObjectMeta{Name: fmt.Sprint("c", j), Labels: map[string]string{"tenants": label}}
			_, err = s.client.CoreV1().ConfigMaps(t.namespace(i)).Create(ctx, &corev1.ConfigMap{ObjectMeta: object},
				metav1.CreateOptions{})
		}
		return err
	})
}

func (t *tenants) namespace(i int) string { return fmt.Sprint(t.label, "-", i) }

// tenantGroup is replicas of a client-go controller of those ConfigMaps, with two workers each, sharded by namespace.
type tenantGroup struct {
	*swarm
	*tenants
	locator shard.Locator

	queuesMu sync.Mutex
	queues   map[*swarmMember]*coordinator.Queue[cache.ObjectName]
	// owed holds the time that each object's next reconcile takes, and unfinished counts its entries.
	owed       sync.Map
	unfinished atomic.Int64
}

func (t *tenants) startGroup(
	ctx context.Context, name string, replicas int, hash shard.Hash, balancing *coordinator.Balancing,
) (*tenantGroup, error) {
	g := &tenantGroup{
		swarm:   newSwarm(t.server, name, coordinator.Timings{SkipFirstWait: true}),
		tenants: t,
		queues:  map[*swarmMember]*coordinator.Queue[cache.ObjectName]{},
	}
	g.options.Key, g.options.Hash, g.options.Balancing = shard.Namespace, hash, balancing
	var err error
	g.locator, err = shard.NewLocator(shard.Namespace, hash)
	for ; replicas > 0 && err == nil; replicas-- {
		err = g.addReplica(ctx)
	}
	return g, err
}

func (g *tenantGroup) addReplica(ctx context.Context) error {
	client := g.tenants.client
	mine := informer.NewShard(client.Discovery(), shard.None(), informer.Options{RequireServerFiltering: true})
	objects, err := informer.New(mine, informer.Config{
		Resource: corev1.SchemeGroupVersion.WithResource("configmaps"), Source: informer.From(client.CoreV1().ConfigMaps("")),
		Key: shard.Namespace, Hash: g.locator.Hash(), TweakListOptions: func(o *metav1.ListOptions) {
			o.LabelSelector = "tenants=" + g.label
		},
	}, 0, nil)
	if err != nil {
		return err
	}
	m, err := g.join(ctx, func(o *coordinator.Options) { o.Cache = mine })
	if err != nil {
		return err
	}
	queue := coordinator.GuardQueue(m.Coordinator, "tenants", objects,
		workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[cache.ObjectName]()))
	context.AfterFunc(ctx, queue.ShutDown)
	g.queuesMu.Lock()
	defer g.queuesMu.Unlock()
	g.queues[m] = queue
	go objects.RunWithContext(ctx)
	for range 2 {
		go g.work(queue)
	}
	return nil
}

func (g *tenantGroup) work(queue *coordinator.Queue[cache.ObjectName]) {
	for {
		name, shutdown := queue.Get()
		if shutdown {
			return
		}
		if d, found := g.owed.LoadAndDelete(name); found {
			time.Sleep(d.(time.Duration))
			g.unfinished.Add(-1)
		}
		queue.Done(name)
	}
}

func (g *tenantGroup) ownerOf(namespace string) *swarmMember {
	point, _ := g.locator.PointOfName(namespace, "")
	for _, m := range g.current() {
		if m.Owned().Contains(point) {
			return m
		}
	}
	return nil
}

// request stands for a change to an object that takes some time to reconcile. In a handoff, the next owner's
// gain enqueues it.
func (g *tenantGroup) request(namespace string, object int, takes time.Duration) {
	name := cache.NewObjectName(namespace, fmt.Sprint("c", object))
	if _, replaced := g.owed.Swap(name, takes); !replaced {
		g.unfinished.Add(1)
	}
	if owner := g.ownerOf(namespace); owner != nil {
		g.queuesMu.Lock()
		defer g.queuesMu.Unlock()
		g.queues[owner].Add(name)
	}
}

// keepBusy gives each namespace, every second, the part of a worker's time that busy says.
func (g *tenantGroup) keepBusy(ctx context.Context, busy func() map[string]float64) {
	for sleep(ctx, time.Second) == nil {
		for namespace, part := range busy() {
			g.request(namespace, rand.N(g.sizes[namespace]), time.Duration(part*float64(time.Second)))
		}
	}
}

// largest returns the largest replica's load, and the least that whole namespaces allow for that.
func (g *tenantGroup) largest(loadOf func(namespace string) float64) (largest, best float64) {
	loads, total := map[*swarmMember]float64{}, 0.0
	for namespace := range g.sizes {
		owner, load := g.ownerOf(namespace), loadOf(namespace)
		loads[owner] += load
		total, largest, best = total+load, max(largest, loads[owner]), max(best, load)
	}
	if loads[nil] > 0 {
		largest = total // Some have no worker.
	}
	return largest, max(best, total/float64(len(g.current())))
}

func (g *tenantGroup) objects(namespace string) float64 { return float64(g.sizes[namespace]) }
