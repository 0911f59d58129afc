package controlplane

import (
	"context"
	"fmt"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// A watch that wants previous values reads etcd's database for each event, and panics if that has been closed.
func TestEtcdStopsWhileItsWatchesAreBusy(t *testing.T) {
	cluster, err := Start(t.Context(), Options{Dir: t.TempDir(), Disposable: true})
	if err != nil {
		t.Fatal(err)
	}
	defer cluster.Stop()
	client, err := cluster.EtcdClient()
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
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
