package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"text/tabwriter"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// replica is one client of the library.
type replica struct {
	shard           *informer.Shard
	pods            *informer.Informer
	synced          int
	syncTime        time.Duration
	events, evicted atomic.Int64
}

func startReplica(
	ctx context.Context, client kubernetes.Interface, book *ledger, index int, ranges shard.Set,
) (r *replica, err error) {
	began, factory := time.Now(), informers.NewSharedInformerFactory(client, 0)
	r = &replica{shard: informer.NewShard(client.Discovery(), ranges, informer.Options{})}
	if r.pods, err = informer.Register(r.shard, factory, informer.Config{
		Resource: corev1.SchemeGroupVersion.WithResource("pods"),
		Source:   informer.From(client.CoreV1().Pods("")), Key: shard.UID,
	}); err != nil {
		return nil, err
	}
	receive := func(d delivery) {
		r.events.Add(1)
		book.receive(index, d)
	}
	if _, err := r.pods.AddEventHandler(informer.HandlerFuncs{
		ResourceEventHandlerFuncs: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(obj any) { receive(versionOf(obj.(*corev1.Pod))) },
			UpdateFunc: func(_, obj any) { receive(versionOf(obj.(*corev1.Pod))) },
			DeleteFunc: func(obj any) {
				if pod, ok := obj.(*corev1.Pod); ok {
					receive(deletionOf(pod))
				}
			},
		},
		EvictFunc: func(runtime.Object) { r.evicted.Add(1) },
	}); err != nil {
		return nil, err
	}
	factory.Start(ctx.Done())
	err = r.shard.WaitForSync(ctx, ranges)
	r.synced, r.syncTime = len(r.pods.GetStore().ListKeys()), time.Since(began)
	return r, err
}

// addShard gives a new replica a slice of each of the others, which keep theirs until it has synced.
func addShard(ctx context.Context, client kubernetes.Interface, book *ledger, replicas []*replica) (*replica, error) {
	slices := shard.None()
	for _, r := range replicas {
		slices = slices.Union(r.shard.Ranges().Split(len(replicas) + 1)[0])
	}
	book.move(slices, len(replicas))
	added, err := startReplica(ctx, client, book, len(replicas), slices)
	for _, r := range replicas {
		r.shard.SetRanges(r.shard.Ranges().Difference(slices))
	}
	return added, err
}

func shareInformers(ctx context.Context, out io.Writer, server *controlplane.Server, options Options) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	client, err := newClient(server.Config())
	if err != nil {
		return err
	}
	parts := shard.All().Split(options.Shards)
	book, bar := newLedger(parts), newProgress(out, "Creating pods", options.Pods)
	if err := writeEach(ctx, options.Pods, func(ctx context.Context, i int) error {
		defer bar.step()
		return create(ctx, client, book, i)
	}); err != nil {
		return err
	}
	replicas := make([]*replica, len(parts))
	for i, ranges := range parts {
		replicas[i], err = startReplica(ctx, client, book, i, ranges)
		if err != nil {
			return err
		}
	}
	var added *replica
	var joining sync.WaitGroup
	churnErr := churn(ctx, out, client, book, options.Pods, func() {
		joining.Go(func() { added, err = addShard(ctx, client, book, replicas) })
	})
	joining.Wait()
	if errors.Join(err, churnErr) != nil {
		return errors.Join(err, churnErr)
	}
	replicas = append(replicas, added)

	var writes int
	verdict := eventually(ctx, 20*time.Second, func() (err error) {
		var held [][]delivery
		for _, r := range replicas {
			var versions []delivery
			for _, pod := range r.pods.GetStore().List() {
				versions = append(versions, versionOf(pod.(*corev1.Pod)))
			}
			held = append(held, versions)
		}
		writes, err = book.check(held)
		return err
	})
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "SHARD\tSYNCED\tSYNC TIME\tDELIVERIES\tEVICTED\tHOLDS\t")
	for i, r := range replicas {
		fmt.Fprintf(table, "%d\t%d\t%v\t%d\t%d\t%d\t\n", i, r.synced, r.syncTime.Round(time.Millisecond), r.events.Load(),
			r.evicted.Load(), len(r.pods.GetStore().ListKeys()))
	}
	if err := errors.Join(table.Flush(), verdict); err != nil {
		return err
	}
	fmt.Fprintf(out, "Verified: of %d writes, each to a pod that stayed reached its shard exactly once.\n"+
		"No shard saw a write twice, and each pod, moved or not, is in one cache at its latest version.\n", writes)
	return reportIndex(ctx, out, server)
}
