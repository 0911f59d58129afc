package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"

	"github.com/google/uuid"
	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/kubeshard/kubeshard/test/internal/controlplane"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

const ours, stock = "kube-apiserver", "kube-apiserver-stock"

// lab is one etcd, in which each server has a prefix of its own with the same pods.
type lab struct {
	config
	dir      string
	cluster  *controlplane.Cluster
	template *corev1.Pod // as a server stores it, with defaults and managed fields
	servers  int
}

func newLab(ctx context.Context, c config) (*lab, error) {
	dir, err := os.MkdirTemp("", "kubeshard-bench")
	if err != nil {
		return nil, err
	}
	l := &lab{config: c, dir: dir}
	if l.cluster, err = controlplane.Start(ctx, controlplane.Options{Dir: dir, Disposable: true}); err == nil {
		err = l.makeTemplate(ctx)
	}
	if err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

func (l *lab) makeTemplate(ctx context.Context) error {
	s, err := l.start(ctx, ours, 0)
	if err != nil {
		return err
	}
	defer s.Kill()
	l.template, err = s.client.CoreV1().Pods(workload.Namespace).Create(ctx, workload.Pod(0), metav1.CreateOptions{})
	return err
}

func (l *lab) close() {
	if l.cluster != nil {
		l.cluster.Stop()
	}
	_ = os.RemoveAll(l.dir)
}

type server struct {
	*controlplane.Server
	client *kubernetes.Clientset
}

// start runs a server on that many pods, with the periodic work that would land in random samples turned off.
func (l *lab) start(ctx context.Context, binary string, pods int, flags ...string) (*server, error) {
	l.servers++
	prefix := fmt.Sprintf("/server-%d", l.servers)
	if err := l.seed(ctx, prefix, pods); err != nil {
		return nil, err
	}
	started, err := l.cluster.StartServer(ctx, controlplane.ServerOptions{Binary: l.binary(binary), Flags: slices.Concat([]string{
		"--etcd-prefix=" + prefix, "--etcd-compaction-interval=0", "--feature-gates=DetectCacheInconsistency=false",
	}, flags)})
	if err != nil {
		return nil, err
	}
	client, err := workload.Client(started.Config())
	if err != nil {
		return nil, err
	}
	// client-go repeats this until the watch cache is ready.
	err = client.CoreV1().RESTClient().Get().Resource("pods").Param("labelSelector", "none").MaxRetries(120).Do(ctx).Error()
	return &server{started, client}, err
}

// seed writes pods straight into etcd, which takes seconds where the API takes minutes.
func (l *lab) seed(ctx context.Context, prefix string, pods int) error {
	etcd, err := l.cluster.EtcdClient()
	if err != nil {
		return err
	}
	defer etcd.Close()
	encoder := scheme.Codecs.EncoderForVersion(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), corev1.SchemeGroupVersion)
	uids := rand.NewChaCha8([32]byte{})
	var batch []clientv3.Op
	for i := range pods {
		pod, own := l.template.DeepCopy(), workload.Pod(i)
		pod.Name, pod.Labels, pod.Spec.Containers[0].Env = own.Name, own.Labels, own.Spec.Containers[0].Env
		pod.UID, pod.ResourceVersion = types.UID(uuid.Must(uuid.NewRandomFromReader(uids)).String()), ""
		data, err := runtime.Encode(encoder, pod)
		if err != nil {
			return err
		}
		if batch = append(batch, clientv3.OpPut(prefix+"/pods/"+pod.Namespace+"/"+pod.Name, string(data))); len(batch) == 100 || i == pods-1 {
			if _, err := etcd.Txn(ctx).Then(batch...).Commit(); err != nil {
				return err
			}
			batch = nil
		}
	}
	return nil
}

// cpuDuring returns the seconds of processor time that the server uses while work runs.
func (s *server) cpuDuring(work func() error) (float64, error) {
	before, err := s.CPU()
	if err != nil {
		return 0, err
	}
	if err := work(); err != nil {
		return 0, err
	}
	after, err := s.CPU()
	return (after - before).Seconds(), err
}
