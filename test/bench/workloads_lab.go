package main

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/devcluster/process"
	"github.com/kubeshard/kubeshard/test/internal/workload"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

const (
	deploymentsEach, podsEach = 10, 10
	managerReplicas           = 4
)

// noLimit takes the client's rate limit out of a measurement.
var noLimit = []string{"--kube-api-qps=10000", "--kube-api-burst=10000"}

// managerLab is a server with Deployments in many namespaces, on which one kind of controller manager runs at a time.
type managerLab struct {
	*lab
	server     *server
	kubeconfig string
	tenants    []workloads.Tenant
	fleet      *bundles.Fleet
	running    []manager
	version    int
}

type manager struct {
	*process.Process
	*controlplane.Endpoint
}

func deploymentName(i int) string { return fmt.Sprint("web-", i) }

func (s *server) deleteLeases(ctx context.Context) error {
	notTheServers := metav1.ListOptions{LabelSelector: "!apiserver.kubernetes.io/identity"}
	return s.client.CoordinationV1().Leases(metav1.NamespaceSystem).DeleteCollection(ctx,
		metav1.DeleteOptions{}, notTheServers)
}

func newManagerLab(ctx context.Context, base *lab) (l *managerLab, err error) {
	l = &managerLab{lab: base}
	l.server, err = base.start(ctx, ours, 0)
	if err != nil {
		return nil, err
	}
	for i := range max(1, base.pods*3/5/deploymentsEach/podsEach) {
		l.tenants = append(l.tenants, workloads.NewTenant(l.server.client, i))
	}
	l.fleet = &bundles.Fleet{
		As: workloads.Account, Binary: l.binary(workloads.Sharded), Dir: l.dir, Server: l.server.Server,
	}
	l.fleet.As.User = "" // As kube-controller-manager is here, it is an administrator.
	l.kubeconfig, err = l.server.WriteKubeconfig()
	return l, err
}

// add starts one process of either program, and waits until it is ready.
func (l *managerLab) add(ctx context.Context, program string, flags ...string) error {
	endpoint, serving, err := l.server.NewEndpoint(ctx)
	if err != nil {
		return err
	}
	m, ready := manager{Endpoint: endpoint}, "/healthz"
	if program == workloads.Stock {
		m.Process, err = workloads.StartStock(l.binary(program), l.kubeconfig, workloads.TheFive,
			slices.Concat(serving, flags)...)
	} else {
		var replica *bundles.Replica
		l.fleet.Args, ready = slices.Concat(serving, flags, []string{"--skip-first-wait"}), "/readyz"
		replica, err = l.fleet.Add("")
		if err == nil {
			m.Process = replica.Process
		}
	}
	if err != nil {
		return err
	}
	l.running = append(l.running, m)
	return workloads.Persist(ctx, func() error {
		_, err := m.Get(ctx, ready)
		return err
	})
}

// stopOldest returns once that process has ended.
func (l *managerLab) stopOldest() {
	l.running[0].Stop()
	l.running = l.running[1:]
	if len(l.fleet.Running) > 0 {
		l.fleet.Remove(l.fleet.Running[0])
	}
}

func (l *managerLab) killAll() {
	for _, m := range l.running {
		m.Kill()
	}
	l.running, l.fleet.Running = nil, nil
}

// replace starts one stock process or four sharded ones in place of those that run, and waits until they are at rest.
func (l *managerLab) replace(ctx context.Context, program string, flags ...string) error {
	l.killAll()
	err := l.server.deleteLeases(ctx)
	for err == nil && len(l.running) < map[string]int{workloads.Stock: 1, workloads.Sharded: managerReplicas}[program] {
		err = l.add(ctx, program, flags...)
	}
	if err != nil {
		return err
	}
	return l.awaitRest(ctx)
}

func (l *managerLab) cpu() (total time.Duration, err error) {
	for _, m := range l.running {
		used, cpuErr := m.CPU()
		total, err = total+used, errors.Join(err, cpuErr)
	}
	return total, err
}

func (l *managerLab) awaitRest(ctx context.Context) error {
	return until(ctx, func() (bool, error) {
		before, beforeErr := l.cpu()
		time.Sleep(time.Second)
		after, err := l.cpu()
		return after-before < 30*time.Millisecond, errors.Join(beforeErr, err)
	})
}

// heap returns the mean of the running processes, in megabytes.
func (l *managerLab) heap(ctx context.Context) (mean float64, err error) {
	for _, m := range l.running {
		live, heapErr := m.LiveHeap(ctx)
		mean, err = mean+live/1e6/float64(len(l.running)), errors.Join(err, heapErr)
	}
	return mean, err
}

// fill has the running controllers make the first namespace's objects, and copies those into the others in etcd.
func (l *managerLab) fill(ctx context.Context) error {
	err := workload.Parallel(ctx, 4, len(l.tenants), func(ctx context.Context, i int) error {
		return l.tenants[i].Create(ctx)
	})
	first := l.tenants[0]
	for i := 0; err == nil && i < deploymentsEach; i++ {
		err = workloads.Persist(ctx,
			func() error {
				return first.Deploy(ctx, deploymentName(i), podsEach, 0)
			}, func() error { return first.Deployed(ctx, deploymentName(i)) })
	}
	l.killAll()
	pods, podsErr := l.server.client.CoreV1().Pods(first.Namespace).List(ctx, metav1.ListOptions{})
	sets, setsErr := l.server.client.AppsV1().ReplicaSets(first.Namespace).List(ctx, metav1.ListOptions{})
	deployments, deploymentsErr := l.server.client.AppsV1().Deployments(first.Namespace).List(ctx, metav1.ListOptions{})
	if err := errors.Join(err, podsErr, setsErr, deploymentsErr); err != nil {
		return err
	}
	return errors.Join(l.copyToAll(ctx, "pods", pods), l.copyToAll(ctx, "replicasets", sets),
		l.copyToAll(ctx, "deployments", deployments))
}

func (l *managerLab) copyToAll(ctx context.Context, resource string, list runtime.Object) error {
	items, err := meta.ExtractList(list)
	if err != nil {
		return err
	}
	versions := schema.GroupVersions{corev1.SchemeGroupVersion, appsv1.SchemeGroupVersion}
	encoder := scheme.Codecs.EncoderForVersion(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), versions)
	return l.seed(ctx, (len(l.tenants)-1)*len(items), func(i int) (string, []byte, error) {
		tenant, copied := 1+i/len(items), items[i%len(items)].DeepCopyObject()
		uidHere := func(uid types.UID) types.UID { return types.UID(fmt.Sprintf("%08x%s", tenant, uid[8:])) }
		obj := copied.(metav1.Object)
		obj.SetNamespace(l.tenants[tenant].Namespace)
		obj.SetUID(uidHere(obj.GetUID()))
		obj.SetResourceVersion("")
		for owners, j := obj.GetOwnerReferences(), 0; j < len(owners); j++ {
			owners[j].UID = uidHere(owners[j].UID)
		}
		data, err := runtime.Encode(encoder, copied)
		return path.Join(l.server.prefix, resource, obj.GetNamespace(), obj.GetName()), data, err
	})
}
