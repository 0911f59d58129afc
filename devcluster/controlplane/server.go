package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/kubeshard/kubeshard/internal/devcluster/process"
)

// GateOff is the flag that turns sharding off again.
const GateOff = "--feature-gates=ShardedListAndWatch=false"

// ServerOptions configures one kube-apiserver.
type ServerOptions struct {
	Binary string
	// Port 0 picks a free one.
	Port int
	// Flags follow ours, and so override them. ShardedListAndWatch is on unless they turn it off.
	Flags []string
}

// Server is one kube-apiserver process.
type Server struct {
	*process.Process
	Endpoint
	cluster    *Cluster
	options    ServerOptions
	log        string
	kubeconfig *clientcmdapi.Config
}

// StartServer starts a kube-apiserver and waits until it is ready.
func (c *Cluster) StartServer(ctx context.Context, options ServerOptions) (*Server, error) {
	if _, err := exec.LookPath(options.Binary); err != nil {
		return nil, fmt.Errorf("no API server to run; build one with `make build` or `make stock`: %w", err)
	}
	var err error
	options.Port, err = FreePort(ctx, options.Port)
	if err != nil {
		return nil, err
	}
	s := &Server{cluster: c, options: options, log: filepath.Join(c.options.Dir, "kube-apiserver.log")}
	if len(c.servers) > 0 {
		s.log = filepath.Join(c.options.Dir, fmt.Sprintf("kube-apiserver-%d.log", len(c.servers)+1))
	}
	if err := s.makeCredentials(); err != nil {
		return nil, err
	}
	if err := s.start(ctx); err != nil {
		return nil, err
	}
	c.servers = append(c.servers, s)
	return s, nil
}

// FreePort checks that a loopback port is free. For 0 it picks one.
func FreePort(ctx context.Context, port int) (int, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(loopback, strconv.Itoa(port)))
	if errors.Is(err, syscall.EADDRINUSE) {
		return 0, fmt.Errorf("port %d is in use; choose another with --port, or --port=0 for any free one", port)
	}
	if err != nil {
		return 0, fmt.Errorf("cannot use port %d: %w", port, err)
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

// Restart kills the server and starts it on the same port, with these flags in place of its extra ones.
func (s *Server) Restart(ctx context.Context, flags ...string) error {
	s.Kill()
	s.options.Flags = flags
	return s.start(ctx)
}

func (s *Server) start(ctx context.Context) error {
	pki := s.cluster.pki
	started, err := process.Start(s.options.Binary, slices.Concat([]string{
		"--bind-address=" + loopback,
		"--advertise-address=" + loopback,
		"--secure-port=" + strconv.Itoa(s.options.Port),
		"--tls-cert-file=" + pki.cert("apiserver"),
		"--tls-private-key-file=" + pki.key("apiserver"),
		"--client-ca-file=" + pki.cert("ca"),
		"--anonymous-auth=false",
		"--authorization-mode=RBAC",
		"--etcd-servers=https://" + s.cluster.etcdAddress,
		"--etcd-cafile=" + pki.cert("etcd-ca"),
		"--etcd-certfile=" + pki.cert("etcd"),
		"--etcd-keyfile=" + pki.key("etcd"),
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + pki.key("service-account"),
		"--service-account-signing-key-file=" + pki.key("service-account"),
		"--service-cluster-ip-range=10.96.0.0/16",
		// A loopback address is no valid endpoint.
		"--endpoint-reconciler-type=none",
		// No controller manager creates the accounts that this plugin asks of pods.
		"--disable-admission-plugins=ServiceAccount",
		// Open watches would otherwise hold up a stop for a minute.
		"--shutdown-watch-termination-grace-period=1s",
		"--feature-gates=ShardedListAndWatch=true",
	}, s.options.Flags), s.log)
	if err != nil {
		return err
	}
	s.Process = started
	if err := s.waitReady(ctx); err != nil {
		s.Kill()
		return err
	}
	return nil
}

func (s *Server) waitReady(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, 3*time.Minute,
		fmt.Errorf("kube-apiserver was not ready after 3 minutes; see %s", s.log))
	defer cancel()
	config := s.Config()
	config.Timeout = 5 * time.Second
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	for {
		// The default namespace is created just after the server calls itself ready.
		if client.RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error() == nil &&
			client.RESTClient().Get().AbsPath("/api/v1/namespaces/default").Do(ctx).Error() == nil {
			return nil
		}
		select {
		case <-s.Done():
			return s.Failure()
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(50 * time.Millisecond):
		}
	}
}

func (s *Server) makeCredentials() error {
	const name = "kubeshard"
	pki := s.cluster.pki
	s.kubeconfig = &clientcmdapi.Config{
		Clusters: map[string]*clientcmdapi.Cluster{
			name: {Server: "https://" + s.Address(), CertificateAuthority: pki.cert("ca")},
		},
		AuthInfos: map[string]*clientcmdapi.AuthInfo{
			name: {ClientCertificate: pki.cert("admin"), ClientKey: pki.key("admin")},
		},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}
	err := clientcmdapi.FlattenConfig(s.kubeconfig)
	if err == nil {
		s.config, err = clientcmd.NewDefaultClientConfig(*s.kubeconfig, nil).ClientConfig()
	}
	return err
}

// Address returns the host and port.
func (s *Server) Address() string { return net.JoinHostPort(loopback, strconv.Itoa(s.options.Port)) }

// WriteKubeconfig writes an administrator's kubeconfig into the data directory and returns its path.
func (s *Server) WriteKubeconfig() (string, error) {
	data, err := clientcmd.Write(*s.kubeconfig)
	if err != nil {
		return "", err
	}
	name := filepath.Join(s.cluster.options.Dir, "kubeconfig")
	return name, writePrivate(name, data)
}

// Sibling returns the path of a program that is installed beside this one.
func Sibling(name string) (string, error) {
	self, err := os.Executable()
	if err == nil {
		self, err = filepath.EvalSymlinks(self)
	}
	return filepath.Join(filepath.Dir(self), name), err
}

// Kubeconfig returns a copy of the administrator's kubeconfig.
func (s *Server) Kubeconfig() *clientcmdapi.Config { return s.kubeconfig.DeepCopy() }
