package informer_test

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

func clientWithPods(n int) *fake.Clientset {
	client := fake.NewClientset()
	for i := range n {
		must(client.Tracker().Add(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: fmt.Sprint("pod-", i)}}))
	}
	return client
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

// A replica holds one of four shards of the pods, and then takes on a second.
func ExampleRegister() {
	ctx, stop := context.WithCancel(context.Background())
	client := clientWithPods(100)
	factory := informers.NewSharedInformerFactory(client, 0)
	defer factory.Shutdown()
	defer stop()

	quarters := shard.All().Split(4)
	mine := informer.NewShard(client.Discovery(), quarters[0], informer.Options{})
	_, err := informer.Register(mine, factory, informer.Config{
		Resource: corev1.SchemeGroupVersion.WithResource("pods"),
		Source:   informer.From(client.CoreV1().Pods("")),
		Key:      shard.NamespacedName,
	})
	must(err)

	lister := factory.Core().V1().Pods().Lister()
	factory.Start(ctx.Done())
	factory.WaitForCacheSync(ctx.Done())
	pods, _ := lister.List(labels.Everything())
	fmt.Println(len(pods))

	mine.SetRanges(quarters[0].Union(quarters[3]))
	must(mine.WaitForSync(ctx, quarters[3]))
	pods, _ = lister.List(labels.Everything())
	fmt.Println(len(pods))
	// Output:
	// 29
	// 53
}

// A program with a store of its own drives the Reflector.
func ExampleNewListerWatcher() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	client := clientWithPods(100)

	mine := informer.NewShard(client.Discovery(), shard.All(), informer.Options{})
	lw, err := informer.NewListerWatcher(mine, informer.Config{
		Resource: corev1.SchemeGroupVersion.WithResource("pods"),
		Source:   informer.From(client.CoreV1().Pods("")),
		Key:      shard.NamespacedName,
	})
	must(err)
	defer lw.Close()
	store := cache.NewStore(cache.MetaNamespaceKeyFunc)
	go cache.NewReflector(lw, &corev1.Pod{}, store, 0).RunWithContext(ctx)

	for _, ranges := range []shard.Set{shard.All(), shard.All().Split(4)[0], shard.None()} {
		mine.SetRanges(ranges)
		must(mine.WaitForSync(ctx, ranges))
		fmt.Println(len(store.List()))
	}
	// Output:
	// 100
	// 29
	// 0
}
