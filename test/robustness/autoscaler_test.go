package robustness

import (
	"context"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	autoscalingv2 "k8s.io/api/autoscaling/v2"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workload"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

var withAutoscaler = flag.Bool("autoscaler", false, "run the test of `make test-autoscaler`")

const (
	// The autoscaler's windows, and its controller's period, are this many times shorter than in production.
	speedUp       = 10
	scaledBundles = 500
	// metricsAPI stands in for metrics-server: the test stores each pod's usage where the controller looks for it.
	metricsAPI = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: pods.metrics.k8s.io, annotations: {api-approved.kubernetes.io: "unapproved, for a test"}}
spec:
  group: metrics.k8s.io
  scope: Namespaced
  names: {plural: pods, kind: PodMetrics}
  versions: [{name: v1beta1, served: true, storage: true,
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]`
)

// node runs a real replica for each pod of the example's Deployment, and reports the CPU and memory that it uses.
type node struct {
	t       *testing.T
	client  kubernetes.Interface
	metrics dynamic.ResourceInterface
	fleet   *bundles.Fleet
	pods    map[string]*podProcess
	// wrapper runs each replica.
	wrapper []string
}

type podProcess struct {
	*bundles.Replica
	used time.Duration
	at   time.Time
}

func (n *node) step() {
	listed := map[string]bool{}
	for _, pod := range Must(n.client.CoreV1().Pods(bundles.LeaseNamespace).
		List(n.t.Context(), metav1.ListOptions{}))(n.t).Items {
		listed[pod.Name] = true
		if p := n.pods[pod.Name]; p != nil {
			n.report(pod.Name, p)
		} else {
			n.pods[pod.Name] = &podProcess{Replica: Must(n.fleet.AddAs(pod.Name, "", n.wrapper))(n.t), at: time.Now()}
		}
	}
	for name, p := range n.pods {
		if !listed[name] {
			n.fleet.Remove(p.Replica).Stop()
			delete(n.pods, name)
		}
	}
	Check(n.t, n.fleet.Crashed())
}

var anonymousMemory = regexp.MustCompile(`RssAnon:\s*(\d+) kB`)

func (n *node) report(name string, p *podProcess) {
	used, window := Must(p.CPU())(n.t), time.Since(p.at)
	kibibytes := anonymousMemory.FindSubmatch(Must(os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID())))(n.t))[1]
	usage := Must(manifest.Parse(name, fmt.Appendf(nil, `{"apiVersion": "metrics.k8s.io/v1beta1", "kind": "PodMetrics",
		"metadata": {"name": %q, "labels": {"app": "bundle-controller"}}, "timestamp": %q, "window": %q,
		"containers": [{"name": "controller", "usage": {"cpu": "%dm", "memory": "%sKi"}}]}`,
		name, time.Now().Format(time.RFC3339), window, 1000*(used-p.used)/window, kibibytes)))(n.t)[0]
	p.used, p.at = used, time.Now()
	Must(n.metrics.Apply(n.t.Context(), name, usage.Unstructured, metav1.ApplyOptions{FieldManager: "test"}))(n.t)
}

// follow runs the node for some time, and returns each number of replicas that there was, in order.
func (n *node) follow(what string, d time.Duration) (sizes []int) {
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(15 * time.Second / speedUp) {
		n.step()
		sizes = slices.Compact(append(sizes, len(n.pods)))
	}
	status := Must(n.client.AutoscalingV2().HorizontalPodAutoscalers(bundles.LeaseNamespace).
		Get(n.t.Context(), "bundle-controller", metav1.GetOptions{}))(n.t).Status
	if len(status.CurrentMetrics) == 0 || status.CurrentMetrics[0].Resource == nil {
		n.t.Fatalf("%s: the autoscaler has no metrics: %v", what, status.Conditions)
	}
	n.t.Logf("%s: %v replicas, which end at %d%% of their CPU request",
		what, sizes, *status.CurrentMetrics[0].Resource.Current.AverageUtilization)
	return sizes
}

func hasten(rules *autoscalingv2.HPAScalingRules) {
	*rules.StabilizationWindowSeconds /= speedUp
	for i := range rules.Policies {
		rules.Policies[i].PeriodSeconds /= speedUp
	}
}

// writeAt changes Bundles at a rate, until the function that it returns is called.
func writeAt(t *testing.T, client dynamic.ResourceInterface, perSecond float32) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	limiter := flowcontrol.NewTokenBucketRateLimiter(perSecond, 1)
	const writers = 4
	var running sync.WaitGroup
	for first := range writers {
		running.Go(func() {
			for i := first; limiter.Wait(ctx) == nil; i += writers {
				if _, err := bundles.SetMessage(ctx, client, i%scaledBundles, int(time.Now().UnixMicro())); err != nil &&
					!wait.Interrupted(err) {
					t.Error(err)
				}
			}
		})
	}
	return func() {
		cancel()
		running.Wait()
	}
}

// startAutoscaled applies the example's manifests, with a change to its autoscaler, and makes the Bundles.
func startAutoscaled(
	t *testing.T, change func(*autoscalingv2.HorizontalPodAutoscalerSpec),
) (*node, dynamic.ResourceInterface) {
	if !*withAutoscaler {
		t.Skip("run `make test-autoscaler`")
	}
	ctx, server := t.Context(), Server(t, Cluster(t))
	client, objects := Must(workload.Client(server.Config()))(t), Must(bundles.Client(server.Config()))(t)
	production := Must(manifest.Kustomize(Root() + "/examples/controller/production"))(t)
	Check(t, manifest.Apply(ctx, server.Config(),
		append(production, Must(manifest.Parse("metrics", []byte(metricsAPI)))(t)...), manifest.Workers))
	Check(t, bundles.Create(ctx, objects, metav1.NamespaceDefault, scaledBundles, 2))
	autoscalers := client.AutoscalingV2().HorizontalPodAutoscalers(bundles.LeaseNamespace)
	autoscaler := Must(autoscalers.Get(ctx, "bundle-controller", metav1.GetOptions{}))(t)
	hasten(autoscaler.Spec.Behavior.ScaleUp)
	hasten(autoscaler.Spec.Behavior.ScaleDown)
	change(&autoscaler.Spec)
	Must(autoscalers.Update(ctx, autoscaler, metav1.UpdateOptions{}))(t)

	t.Cleanup(Must(workloads.StartStock(Binary(workloads.Stock), Must(server.WriteKubeconfig())(t),
		"horizontalpodautoscaling,deployment,replicaset",
		"--horizontal-pod-autoscaler-sync-period", (15 * time.Second / speedUp).String()))(t).Kill)
	var kubelet sync.WaitGroup
	kubelet.Go(func() { workloads.RunKubelet(ctx, client) })
	t.Cleanup(kubelet.Wait)
	podMetrics := schema.GroupVersionResource{Group: "metrics.k8s.io", Version: "v1beta1", Resource: "pods"}
	n := &node{
		t: t, client: client, pods: map[string]*podProcess{},
		metrics: Must(dynamic.NewForConfig(server.Config()))(t).Resource(podMetrics).Namespace(bundles.LeaseNamespace),
		fleet: &bundles.Fleet{
			Binary: Binary("example-controller"),
			Args:   []string{"--skip-first-wait"},
			Dir:    t.TempDir(),
			Server: server,
		},
	}
	t.Cleanup(n.fleet.Kill)
	return n, objects.Namespace(metav1.NamespaceDefault)
}

func TestAutoscalerAddsReplicasWhenThereIsNoRoom(t *testing.T) {
	// The limit and the target are a quarter of the example's. The objects take about 100 MB.
	const limit, size = "GOMEMLIMIT=57MiB", 64 << 10
	var most int32
	n, objects := startAutoscaled(t, func(spec *autoscalingv2.HorizontalPodAutoscalerSpec) {
		spec.Metrics[0].Resource.Target.AverageUtilization = new(int32(10000)) // Only memory is to count.
		target := spec.Metrics[1].Resource.Target.AverageValue
		target.Set(target.Value() / 4)
		most, spec.MaxReplicas = spec.MaxReplicas, *spec.MinReplicas
	})
	n.wrapper = []string{"env", limit}
	noRoom := func() string {
		list := Must(n.client.CoordinationV1().Leases(bundles.LeaseNamespace).
			List(t.Context(), metav1.ListOptions{LabelSelector: leases.GroupLabel}))(t)
		return groupstatus.Describe(list.Items, time.Now())[0].NoRoom
	}
	Check(t, bundles.Inflate(t.Context(), objects, scaledBundles, size))
	if n.follow("with too few", time.Minute); noRoom() == "" {
		t.Fatal("the least number of replicas has room")
	}
	Must(n.client.AutoscalingV2().HorizontalPodAutoscalers(bundles.LeaseNamespace).Patch(t.Context(), "bundle-controller",
		types.MergePatchType, fmt.Appendf(nil, `{"spec": {"maxReplicas": %d}}`, most), metav1.PatchOptions{}))(t)
	if sizes := n.follow("with more allowed", time.Minute); noRoom() != "" {
		t.Errorf("with %v replicas, %s", sizes, noRoom())
	}
	Eventually(t, func() error { return bundles.Converged(t.Context(), n.client, metav1.NamespaceDefault, scaledBundles) })
}

func TestAutoscalerFollowsTheLoad(t *testing.T) {
	var least, most int
	n, objects := startAutoscaled(t, func(spec *autoscalingv2.HorizontalPodAutoscalerSpec) {
		least, most = int(*spec.MinReplicas), int(spec.MaxReplicas)
	})
	if sizes := n.follow("the first sync", 30*time.Second); slices.Max(sizes) != least {
		t.Errorf("with no load there were %v replicas", sizes)
	}
	stop := writeAt(t, objects, 80)
	rising := n.follow("under load", 2*time.Minute)
	stop()
	if !slices.IsSorted(rising) || slices.Max(rising) == least || slices.Max(rising) == most {
		t.Errorf("under a steady load there were %v replicas, which should only rise, and not to the limit", rising)
	}
	falling := n.follow("after it", (5*time.Minute+time.Duration(slices.Max(rising))*2*time.Minute)/speedUp)
	slices.Reverse(falling)
	if !slices.IsSorted(falling) || falling[0] != least {
		t.Errorf("after the load there were, last first, %v replicas, which should only fall, to %d", falling, least)
	}
	Eventually(t, func() error { return bundles.Converged(t.Context(), n.client, metav1.NamespaceDefault, scaledBundles) })
}
