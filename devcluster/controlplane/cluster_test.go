package controlplane

import (
	"context"
	"fmt"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"
)

func startEtcd(t *testing.T) (*Cluster, *clientv3.Client) {
	cluster, err := Start(t.Context(), Options{Dir: t.TempDir(), Disposable: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(cluster.Stop)
	client, err := cluster.EtcdClient()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = client.Close() })
	return cluster, client
}

// A watch that wants previous values reads etcd's database for each event, and panics if that has been closed.
func TestEtcdStopsWhileItsWatchesAreBusy(t *testing.T) {
	cluster, client := startEtcd(t)
	var puts []clientv3.Op
	for i := range 100 {
		puts = append(puts, clientv3.OpPut(fmt.Sprint("key/", i), "value"))
	}
	for range 100 {
		if _, err := client.Txn(t.Context()).Then(puts...).Commit(); err != nil {
			t.Fatal(err)
		}
	}
	ctx, stopWatching := context.WithCancel(t.Context())
	defer stopWatching()
	watch := func() clientv3.WatchChan {
		return client.Watch(ctx, "key/", clientv3.WithPrefix(), clientv3.WithRev(1), clientv3.WithPrevKV())
	}
	first := watch()
	for range 20 {
		watch()
	}
	<-first
	cluster.StopEtcd()
	stopWatching()
	if err := cluster.StartEtcd(t.Context()); err != nil {
		t.Fatal(err)
	}
	if stored, err := client.Get(t.Context(), "key/", clientv3.WithPrefix()); err != nil || stored.Count != 100 {
		t.Errorf("after the restart: %v, %v", stored, err)
	}
}

// etcd's client opens a stream again as soon as it ends, which may be before the others have ended.
func TestEtcdStopsWhileWatchesReconnect(t *testing.T) {
	for round := range 10 {
		t.Run(fmt.Sprint(round), func(t *testing.T) {
			cluster, client := startEtcd(t)
			ctx, stopWatching := context.WithTimeout(t.Context(), time.Minute)
			defer stopWatching()
			for i := range 1000 {
				ownStream := metadata.AppendToOutgoingContext(ctx, "stream", fmt.Sprint(i))
				<-client.Watch(ownStream, "key", clientv3.WithCreatedNotify())
			}
			cluster.StopEtcd()
			if ctx.Err() != nil {
				t.Error("etcd stopped only when its clients gave up")
			}
		})
	}
}
