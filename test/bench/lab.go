package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path"

	clientv3 "go.etcd.io/etcd/client/v3"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// stock is the version that ours is made from, and stockNext the first whose gate is on by default.
const ours, stock, stockNext = "kube-apiserver", "kube-apiserver-stock", "kube-apiserver-stock-v1.38"

const oursNext = "kube-apiserver-v1.38"

// A pair is a stock server, and ours of the same version.
type pair [2]string

var defaultPair, nextPair = pair{stock, ours}, pair{stockNext, oursNext}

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
	l.cluster, err = controlplane.Start(ctx, controlplane.Options{Dir: dir, Disposable: true})
	if err == nil {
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
	prefix string // in etcd
	// namespace limits the methods that fetch pods.
	namespace string
	lab       *lab
}

func (s server) in(namespace string) *server {
	s.namespace = namespace
	return &s
}

// forgetGroup makes the next replicas a new group.
func (s *server) forgetGroup(ctx context.Context, namespace string) error {
	return s.client.CoordinationV1().Leases(namespace).DeleteCollection(ctx, metav1.DeleteOptions{}, metav1.ListOptions{})
}

// serverFlags turn off the periodic work that would land in random samples.
func serverFlags(prefix string) []string {
	return []string{
		"--etcd-prefix=" + prefix, "--etcd-compaction-interval=0", "--feature-gates=DetectCacheInconsistency=false",
	}
}

// start runs a server on that many pods.
func (l *lab) start(ctx context.Context, binary string, pods int, flags ...string) (s *server, err error) {
	l.servers++
	s = &server{lab: l, prefix: fmt.Sprintf("/server-%d", l.servers)}
	encoder := scheme.Codecs.EncoderForVersion(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme),
		corev1.SchemeGroupVersion)
	if err := l.seed(ctx, pods, func(i int) (string, []byte, error) {
		pod := l.template.DeepCopy()
		workload.Vary(pod, i)
		data, err := runtime.Encode(encoder, pod)
		return path.Join(s.prefix, "pods", pod.Namespace, pod.Name), data, err
	}); err != nil {
		return nil, err
	}
	s.Server, err = l.cluster.StartServer(ctx,
		controlplane.ServerOptions{Binary: l.binary(binary), Flags: append(serverFlags(s.prefix), flags...)})
	if err != nil {
		return nil, err
	}
	s.client, err = workload.Client(s.Config())
	if err != nil {
		return nil, err
	}
	return s, s.awaitPods(ctx)
}

// awaitPods returns once the watch cache is ready, as client-go repeats the request until then.
func (s *server) awaitPods(ctx context.Context) error {
	return s.client.CoreV1().RESTClient().Get().Resource("pods").Param("labelSelector", "none").
		MaxRetries(120).Do(ctx).Error()
}

const recordCRD = `{"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
	"metadata": {"name": "records.bench.kubeshard.io"},
	"spec": {"group": "bench.kubeshard.io", "scope": "Namespaced", "names": {"plural": "records", "kind": "Record"},
"versions": [		{"name": "v1", "served": true, "storage": true,
"schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}`

// addRecords gives a server as many custom resources as the lab has pods.
func (l *lab) addRecords(ctx context.Context, s *server) error {
	if err := l.seed(ctx, l.pods, func(i int) (string, []byte, error) {
		record := unstructured.Unstructured{Object: workload.Record(i)}
		data, err := json.Marshal(record.Object)
		return path.Join(s.prefix, "bench.kubeshard.io/records", record.GetNamespace(), record.GetName()), data, err
	}); err != nil {
		return err
	}
	if _, err := s.client.Discovery().RESTClient().Post().
		AbsPath("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").
		SetHeader("Content-Type", "application/json").Body([]byte(recordCRD)).DoRaw(ctx); err != nil {
		return err
	}
	return until(ctx, func() (bool, error) {
		_, err := s.records("").Param("labelSelector", "none").DoRaw(ctx)
		return err == nil, nil
	})
}

// seed writes objects straight into etcd, which takes seconds where the API takes minutes.
func (l *lab) seed(ctx context.Context, n int, object func(i int) (key string, data []byte, err error)) error {
	etcd, err := l.cluster.EtcdClient()
	if err != nil {
		return err
	}
	defer etcd.Close()
	var batch []clientv3.Op
	size := 0
	for i := range n {
		key, data, err := object(i)
		if err != nil {
			return err
		}
		batch, size = append(batch, clientv3.OpPut(key, string(data))), size+len(data)
		if len(batch) == 100 || i == n-1 {
			if _, err := etcd.Txn(ctx).Then(batch...).Commit(); err != nil {
				return err
			}
			batch = nil
		}
	}
	if n > 0 {
		logf("stored %d objects of %d bytes on average", n, size/n)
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
