//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	appsapply "k8s.io/client-go/applyconfigurations/apps/v1"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	metaapply "k8s.io/client-go/applyconfigurations/meta/v1"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func TestDiscovery(t *testing.T) {
	pods := Must(capability.Discover(t.Context(), client.RESTClient(), corev1.SchemeGroupVersion))(t)["pods"]
	if !slices.Contains(pods.Keys, "object.spec.nodeName") || !slices.Contains(pods.Hashes, "xxh64") {
		t.Errorf("pods cannot be sharded by node with xxh64; is ShardedListAndWatch on? %+v", pods)
	}
}

// A follower holds what one list and the watch after it have said, with no filter of its own.
type follower struct {
	selector string
	locator  shard.Locator
	set      shard.Set
	watcher  watch.Interface
	versions map[string]string // by pod name
	added    int
}

func follow(t *testing.T, namespace string, locator shard.Locator, set shard.Set) *follower {
	t.Helper()
	f := &follower{locator: locator, set: set, versions: map[string]string{}}
	f.selector = Must(shard.Selector{Key: locator.Key(), Hash: locator.Hash(), Ranges: set}.Text())(t)
	list := Must(client.CoreV1().Pods(namespace).List(t.Context(), metav1.ListOptions{ShardSelector: f.selector}))(t)
	if list.ShardInfo == nil || list.ShardInfo.Selector != f.selector {
		t.Fatalf("the list of %s has the proof %v", f.selector, list.ShardInfo)
	}
	for _, pod := range list.Items {
		f.versions[pod.Name] = pod.ResourceVersion
	}
	f.watcher = Must(client.CoreV1().Pods(namespace).Watch(t.Context(),
		metav1.ListOptions{ShardSelector: f.selector, ResourceVersion: list.ResourceVersion}))(t)
	t.Cleanup(f.watcher.Stop)
	return f
}

func (f *follower) holds(t *testing.T, pod *corev1.Pod) bool {
	return f.set.Contains(Must(f.locator.Point(pod))(t))
}

// drain applies the events that have arrived.
func (f *follower) drain(t *testing.T) {
	for {
		select {
		case event := <-f.watcher.ResultChan():
			pod, ok := event.Object.(*corev1.Pod)
			if !ok {
				t.Fatalf("the watch of %s ended with %v", f.selector, event)
			}
			version, known := f.versions[pod.Name]
			if known == (event.Type == watch.Added) || version == pod.ResourceVersion || !f.holds(t, pod) {
				t.Fatalf("%s got %s for %s at %s, after %q", f.selector, event.Type, pod.Name, pod.ResourceVersion, version)
			}
			f.versions[pod.Name] = pod.ResourceVersion
			switch event.Type {
			case watch.Added:
				f.added++
			case watch.Deleted:
				delete(f.versions, pod.Name)
			}
		case <-time.After(20 * time.Millisecond):
			return
		}
	}
}

func (f *follower) matches(t *testing.T, pods []corev1.Pod) error {
	f.drain(t)
	want := map[string]string{}
	for i := range pods {
		if f.holds(t, &pods[i]) {
			want[pods[i].Name] = pods[i].ResourceVersion
		}
	}
	if !maps.Equal(f.versions, want) {
		return fmt.Errorf("%s holds %v, want %v", f.selector, f.versions, want)
	}
	return nil
}

func TestShardsOfADeploymentsPods(t *testing.T) {
	const name, first, most, last = "idle", 4, 12, 6
	namespace, labels := newNamespace(t, "kubeshard-e2e-pods"), map[string]string{"app": name}
	Must(client.AppsV1().Deployments(namespace).Apply(t.Context(),
		appsapply.Deployment(name, namespace).WithSpec(appsapply.DeploymentSpec().
			WithReplicas(first).WithSelector(metaapply.LabelSelector().WithMatchLabels(labels)).
			WithTemplate(coreapply.PodTemplateSpec().WithLabels(labels).WithSpec(coreapply.PodSpec().WithContainers(
				coreapply.Container().WithName(name).WithImage(*pauseImage).WithImagePullPolicy(pullPolicy(*pauseImage)))))),
		metav1.ApplyOptions{FieldManager: "e2e"}))(t)
	readyPods(t, namespace, first)

	var followers []*follower
	for _, key := range []shard.Key{shard.UID, shard.OwnerUID} {
		for _, set := range shard.All().Split(4) {
			followers = append(followers, follow(t, namespace, Must(shard.NewLocator(key, shard.XXH64))(t), set))
		}
	}
	// The scheduler moves each new pod from the point of the empty node name to the rest of the hash space.
	byNode := Must(shard.NewLocator(shard.NodeName, shard.XXH64))(t)
	point := Must(byNode.Point(&corev1.Pod{}))(t)
	noNode := shard.NewSet(shard.Range{First: point, Last: point})
	pending, scheduled := follow(t, namespace, byNode, noNode), follow(t, namespace, byNode,
		shard.All().Difference(noNode))
	followers = append(followers, pending, scheduled)

	for _, replicas := range []int{first, most, last} {
		scale(t, namespace, name, replicas)
		eventually(t, func() (err error) {
			pods := readyPods(t, namespace, replicas)
			for _, f := range followers {
				err = errors.Join(err, f.matches(t, pods))
			}
			return err
		})
	}
	if pending.added != most-first || scheduled.added != most-first {
		t.Errorf("of %d new pods, %d appeared without a node and %d with one", most-first, pending.added, scheduled.added)
	}
	metrics := Must(client.RESTClient().Get().AbsPath("/metrics").DoRaw(t.Context()))(t)
	if Must(controlplane.ParseMetrics(metrics))(t).Sum("apiserver_shard_reads_total", "resource=pods",
		"source=index") == 0 {
		t.Error("no list of pods was served from an index")
	}
}
