package main

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"os"
	"os/signal"
	"runtime"
	"sync/atomic"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// clientCommand makes this program one informer, so that it can be measured as a process.
const clientCommand = "informer-process"

// The kinds of client.
const idleClient, wholeClient, localClient, shardedClient = "idle", "whole", "local", "sharded"

// clientUsage is what a client appends to its output: when it has synced, and then at each SIGUSR1.
type clientUsage struct {
	Bytes, CPU, Heap float64
	Pods             int
}

type countedConn struct {
	net.Conn
	read *atomic.Int64
}

func (c countedConn) Read(data []byte) (int, error) {
	n, err := c.Conn.Read(data)
	c.read.Add(int64(n))
	return n, err
}

func podConfig(source informer.Source) informer.Config {
	return informer.Config{
		Resource: corev1.SchemeGroupVersion.WithResource("pods"), Source: source, Key: shard.NamespacedName,
	}
}

func runClient(kind, kubeconfig string) {
	must := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	must(err)
	config.DisableCompression = true // The server would compress a WatchList's later events, and not a plain watch's.
	var read atomic.Int64
	config.QPS, config.Dial = -1, func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return countedConn{conn, &read}, err
	}
	client, err := workload.Client(config)
	must(err)
	_, err = client.Discovery().ServerVersion() // Even an idle process has a connection.
	must(err)
	factory, store := informers.NewSharedInformerFactory(client, 0), cache.NewStore(cache.MetaNamespaceKeyFunc)
	if kind == localClient || kind == shardedClient {
		var discovery informer.Discovery
		if kind == shardedClient {
			discovery = client.Discovery()
		}
		_, err := informer.Register(informer.NewShard(discovery, shard.All().Split(16)[0], informer.Options{}), factory,
			podConfig(informer.From(client.CoreV1().Pods(""))))
		must(err)
	}
	if kind != idleClient {
		store = factory.Core().V1().Pods().Informer().GetStore()
	}
	asked := make(chan os.Signal, 1)
	signal.Notify(asked, syscall.SIGUSR1)
	factory.Start(nil)
	factory.WaitForCacheSync(nil)
	must(json.NewEncoder(os.Stdout).Encode(clientUsage{}))
	for range asked {
		var cpu syscall.Rusage
		var memory runtime.MemStats
		err := syscall.Getrusage(syscall.RUSAGE_SELF, &cpu)
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&memory)
		must(errors.Join(err, json.NewEncoder(os.Stdout).Encode(clientUsage{
			Bytes: float64(read.Load()), CPU: float64(cpu.Utime.Nano()+cpu.Stime.Nano()) / 1e9, Heap: float64(memory.HeapAlloc),
			Pods: len(store.ListKeys()),
		})))
	}
}
