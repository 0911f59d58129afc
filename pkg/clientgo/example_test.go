package clientgo_test

import (
	"context"
	"log"
	"os"
	"os/signal"
	"syscall"

	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/workqueue"

	"github.com/kubeshard/kubeshard/pkg/clientgo"
)

// Run as many of this program as you like. Each logs the pods of its own namespaces.
func Example() {
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	must(err)
	replica, err := clientgo.NewReplica(config, clientgo.Options{Group: "pod-logger", Namespace: "default"})
	must(err)
	factory := informers.NewSharedInformerFactory(kubernetes.NewForConfigOrDie(config), 0)
	must(clientgo.Shard(replica, factory, scheme.Scheme, clientgo.Selection{}))
	queue := clientgo.Guard(replica, "pods",
		workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[cache.ObjectName]()))
	_, err = factory.Core().V1().Pods().Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: func(pod any) {
		name, err := cache.ObjectToName(pod)
		must(err)
		queue.Add(name)
	}})
	must(err)

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	must(replica.Run(ctx, func(ctx context.Context) error {
		factory.Start(ctx.Done())
		factory.WaitForCacheSync(ctx.Done())
		context.AfterFunc(ctx, queue.ShutDown)
		for name, shutdown := queue.Get(); !shutdown; name, shutdown = queue.Get() {
			log.Print("working on ", name)
			queue.Done(name)
		}
		return nil
	}))
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
