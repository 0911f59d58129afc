package coordinator_test

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// This spares the examples the usual wait of a new group.
var timings = coordinator.Timings{SkipFirstWait: true}

var web = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"}}

// A client-go controller is sharded by wrapping its work queue.
func ExampleGuardQueue() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	client := newCluster(web)
	factory := informers.NewSharedInformerFactory(client, 0)

	mine := informer.NewShard(client.Discovery(), shard.None(), informer.Options{})
	pods, err := informer.Register(mine, factory, informer.Config{
		Resource: corev1.SchemeGroupVersion.WithResource("pods"), Source: informer.From(client.CoreV1().Pods("")),
		Key: shard.NamespacedName,
	})
	must(err)
	group, err := coordinator.New(client.CoordinationV1(),
		coordinator.Options{Namespace: "shop", Group: "pods", Cache: mine, Timings: timings})
	must(err)
	queue := coordinator.GuardQueue(group, "pods", pods,
		workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[cache.ObjectName]()))
	defer queue.ShutDown()

	// Informers and workers must outlast Run, which hands the replica's objects over.
	running, leave := context.WithCancel(ctx)
	factory.Start(ctx.Done())
	go func() {
		name, _ := queue.Get()
		fmt.Println("working on", name)
		queue.Done(name)
		leave()
	}()
	must(group.Run(running))
	// Output: working on shop/web
}

// Work that has no queue asks for each object.
func ExampleCoordinator_BeginObject() {
	ctx, leave := context.WithCancel(context.Background())
	gained := make(chan shard.Set, 1)
	group, err := coordinator.New(newCluster().CoordinationV1(), coordinator.Options{
		Namespace: "shop", Group: "probes", Timings: timings, Metrics: prometheus.NewRegistry(),
		OnGain: func(ranges shard.Set) { gained <- ranges },
	})
	must(err)
	probe := func() {
		_, done, owned := group.BeginObject(ctx, web)
		defer done()
		fmt.Println("owned:", owned)
	}
	probe()
	go func() {
		<-gained
		probe()
		leave()
	}()
	must(group.Run(ctx))
	// Output:
	// owned: false
	// owned: true
}

// newCluster stands in for an API server, which numbers its writes.
func newCluster(objects ...runtime.Object) *fake.Clientset {
	client := fake.NewClientset(objects...)
	var revision atomic.Int64
	client.PrependReactor("*", "leases", func(action clienttesting.Action) (bool, runtime.Object, error) {
		if write, ok := action.(clienttesting.CreateAction); ok {
			write.GetObject().(metav1.Object).SetResourceVersion(strconv.FormatInt(revision.Add(1), 10))
		}
		return false, nil, nil
	})
	return client
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}
