// Package controlplane runs a local Kubernetes control plane: etcd in this process,
// and any number of kube-apiserver processes on it. Everything listens on loopback,
// with TLS and client certificates.
package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const loopback = "127.0.0.1"

// Options configures a Cluster.
type Options struct {
	// Dir holds everything that is stored.
	Dir string
	// Disposable turns off etcd's fsync, for data that need not survive a power cut.
	Disposable bool
}

// Cluster is etcd and the API servers on it. It is not safe for concurrent use.
type Cluster struct {
	options     Options
	lock        *os.File
	pki         pki
	etcd        *embed.Etcd
	etcdRPC     atomic.Pointer[grpc.Server]
	etcdAddress string
	servers     []*Server
	isNew       bool
}

// Start opens the data directory and starts etcd.
func Start(ctx context.Context, options Options) (*Cluster, error) {
	var err error
	options.Dir, err = filepath.Abs(options.Dir)
	if err != nil {
		return nil, err
	}
	lock, err := lockDataDir(options.Dir)
	if err != nil {
		return nil, err
	}
	c := &Cluster{
		options:     options,
		lock:        lock,
		pki:         pki(filepath.Join(options.Dir, "pki")),
		etcdAddress: net.JoinHostPort(loopback, "0"),
	}
	_, err = os.Stat(filepath.Join(options.Dir, "etcd"))
	c.isNew = err != nil
	err = c.pki.ensure()
	if err == nil {
		err = c.StartEtcd(ctx)
	}
	if err != nil {
		c.Stop()
		return nil, err
	}
	return c, nil
}

// IsNew reports whether etcd started with no data.
func (c *Cluster) IsNew() bool { return c.isNew }

// StartEtcd starts etcd again after StopEtcd, on the same port.
func (c *Cluster) StartEtcd(ctx context.Context) error {
	log := filepath.Join(c.options.Dir, "etcd.log")
	if err := os.WriteFile(log, nil, 0o600); err != nil {
		return err
	}
	config := embed.NewConfig()
	config.Dir = filepath.Join(c.options.Dir, "etcd")
	config.ListenPeerUrls = nil // A single member has no peers.
	config.ListenClientUrls = []url.URL{{Scheme: "https", Host: c.etcdAddress}}
	config.AdvertiseClientUrls = config.ListenClientUrls
	config.ClientTLSInfo = transport.TLSInfo{
		CertFile:       c.pki.cert("etcd"),
		KeyFile:        c.pki.key("etcd"),
		TrustedCAFile:  c.pki.cert("etcd-ca"),
		ClientCertAuth: true,
	}
	config.EnableGRPCGateway = false
	config.ServiceRegister = c.etcdRPC.Store
	config.GRPCAdditionalServerOptions = []grpc.ServerOption{
		grpc.WaitForHandlers(true), grpc.ChainStreamInterceptor(c.refuseOnceStopping),
	}
	config.TickMs, config.ElectionMs = 10, 100 // It waits out an election before it serves.
	config.WatchProgressNotifyInterval = 5 * time.Second
	config.QuotaBackendBytes = 8 << 30
	config.UnsafeNoFsync = c.options.Disposable
	config.LogLevel, config.LogOutputs = "error", []string{log}
	var err error
	c.etcd, err = embed.StartEtcd(config)
	if err != nil {
		return fmt.Errorf("starting etcd: %w", err)
	}
	c.etcdAddress = c.etcd.Clients[0].Addr().String()
	select {
	case <-c.etcd.Server.ReadyNotify():
		return nil
	case err := <-c.etcd.Err():
		return errors.Join(fmt.Errorf("etcd stopped while starting; see %s", log), err)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// StopEtcd stops etcd and leaves the API servers running.
func (c *Cluster) StopEtcd() {
	if c.etcd == nil {
		return
	}
	// Close waits for clients to hang up, which API servers never do. HardStop does not, but a request that is still
	// running would panic on the closed database.
	if rpc := c.etcdRPC.Swap(nil); rpc != nil {
		rpc.Stop()
	}
	c.etcd.Server.HardStop()
	c.etcd.Close()
	c.etcd = nil
}

// refuseOnceStopping ends the streams that clients open again during StopEtcd, which would wait for them for ever.
func (c *Cluster) refuseOnceStopping(
	service any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler,
) error {
	if c.etcdRPC.Load() == nil {
		return status.Error(codes.Unavailable, "etcd is stopping")
	}
	return handle(service, stream)
}

// EtcdClient connects to etcd. The caller closes the client.
func (c *Cluster) EtcdClient() (*clientv3.Client, error) {
	tlsConfig, err := c.pki.clientTLS("etcd-ca", "etcd")
	if err != nil {
		return nil, err
	}
	return clientv3.New(clientv3.Config{Endpoints: []string{c.etcdAddress}, TLS: tlsConfig, Logger: zap.NewNop()})
}

// StopServers ends the API servers.
func (c *Cluster) StopServers() {
	for _, server := range slices.Backward(c.servers) {
		if c.options.Disposable {
			server.Kill()
		} else {
			server.Stop()
		}
	}
	c.servers = nil
}

// Stop ends the API servers, then etcd, and releases the data directory.
func (c *Cluster) Stop() {
	c.StopServers()
	c.StopEtcd()
	_ = c.lock.Close() // Nothing is buffered in it.
}
