package controlplane

import (
	"context"
	"net"
	"strconv"

	"k8s.io/client-go/rest"
)

// Endpoint is an HTTPS port that accepts the administrator's certificate.
type Endpoint struct{ config *rest.Config }

// Config returns an administrator's client configuration, with no rate limit.
func (e *Endpoint) Config() *rest.Config {
	config := rest.CopyConfig(e.config)
	config.QPS = -1
	return config
}

// NewEndpoint picks a free port for another program, and returns the flags that make it serve there.
func (s *Server) NewEndpoint(ctx context.Context) (_ *Endpoint, flags []string, err error) {
	port, err := FreePort(ctx, 0)
	config, pki := s.Config(), s.cluster.pki
	config.Host = "https://" + net.JoinHostPort(loopback, strconv.Itoa(port))
	return &Endpoint{config}, []string{
		"--bind-address=" + loopback, "--secure-port=" + strconv.Itoa(port),
		"--tls-cert-file=" + pki.cert("apiserver"), "--tls-private-key-file=" + pki.key("apiserver"),
		"--client-ca-file=" + pki.cert("ca"),
	}, err
}
