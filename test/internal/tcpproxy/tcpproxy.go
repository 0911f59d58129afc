// Package tcpproxy is a loopback load balancer that can cut its client off.
package tcpproxy

import (
	"context"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Proxy passes each connection to one of its backends.
type Proxy struct {
	listener        net.Listener
	cut             atomic.Bool
	bytes, received atomic.Int64
}

// Start listens until ctx ends.
func Start(ctx context.Context, backends ...string) (*Proxy, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	p := &Proxy{listener: listener}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go p.serve(ctx, conn, backends)
		}
	}()
	return p, nil
}

// Address returns the host and port.
func (p *Proxy) Address() string { return p.listener.Addr().String() }

// Bytes returns how many have passed, in both directions.
func (p *Proxy) Bytes() int64 { return p.bytes.Load() }

// Received returns how many of those went to the clients.
func (p *Proxy) Received() int64 { return p.received.Load() }

// Cut holds back all bytes in both directions, as a partition does, or lets them flow again.
func (p *Proxy) Cut(cut bool) { p.cut.Store(cut) }

func (p *Proxy) serve(ctx context.Context, client net.Conn, backends []string) {
	defer client.Close()
	for _, i := range rand.Perm(len(backends)) {
		server, err := new(net.Dialer).DialContext(ctx, "tcp", backends[i])
		if err != nil {
			continue
		}
		var directions sync.WaitGroup
		for from, to := range map[net.Conn]net.Conn{client: server, server: client} {
			directions.Go(func() {
				_, _ = io.Copy(valve{ctx, p, to, to == client}, from) // Either end may go away.
				_ = to.Close()
			})
		}
		directions.Wait()
		return
	}
}

type valve struct {
	ctx      context.Context
	proxy    *Proxy
	to       io.Writer
	toClient bool
}

func (v valve) Write(data []byte) (int, error) {
	for v.proxy.cut.Load() && v.ctx.Err() == nil {
		time.Sleep(10 * time.Millisecond)
	}
	v.proxy.bytes.Add(int64(len(data)))
	if v.toClient {
		v.proxy.received.Add(int64(len(data)))
	}
	return v.to.Write(data)
}
