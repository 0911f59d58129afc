//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/kubeshard/kubeshard/examples/controller/manifests"
	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

const (
	controllerName = "bundle-controller"
	bundleCount    = 60
)

func TestControllerScales(t *testing.T) {
	deployController(t)
	namespace := newNamespace(t, "kubeshard-e2e-bundles")
	objects := Must(bundles.Client(config))(t)
	Check(t, bundles.Create(t.Context(), objects, namespace, bundleCount, 2))

	var names []string
	for _, step := range []struct {
		name      string
		replicas  int
		deletePod bool
	}{{"1 replica", 1, false}, {"scale to 3", 3, false}, {"scale to 2", 2, false}, {"delete a pod", 2, true}} {
		if !t.Run(step.name, func(t *testing.T) {
			stopWriting := keepWriting(t, objects.Namespace(namespace))
			scale(t, bundles.LeaseNamespace, controllerName, step.replicas)
			if step.deletePod {
				Check(t, client.CoreV1().Pods(bundles.LeaseNamespace).Delete(t.Context(), names[0], metav1.DeleteOptions{}))
			}
			names = nil
			for _, pod := range readyPods(t, bundles.LeaseNamespace, step.replicas) {
				names = append(names, pod.Name)
			}
			eventually(t, func() error {
				_, err := bundles.Shares(t.Context(), client, names)
				return err
			})
			stopWriting()
			eventually(t, func() error { return bundles.Converged(t.Context(), client, namespace, bundleCount) })
			eventually(t, func() error { return statusShows(t, names) })
			t.Log("\n" + status(t))
			readyPods(t, bundles.LeaseNamespace, step.replicas)
		}) {
			return
		}
	}
}

// deployController applies the example's own manifests, with the image replaced.
func deployController(t *testing.T) {
	reserve(t, schema.GroupVersionResource{
		Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions",
	}, bundles.Resource.GroupResource().String())
	reserve(t, rbacv1.SchemeGroupVersion.WithResource("clusterroles"), controllerName)
	reserve(t, rbacv1.SchemeGroupVersion.WithResource("clusterrolebindings"), controllerName)
	reserve(t, namespaces, bundles.LeaseNamespace)
	Check(t, bundles.Install(t.Context(), config))
	deployment := Must(manifest.Parse("deployment.yaml", Must(manifests.Files.ReadFile("deployment.yaml"))(t)))(t)
	containers, _, err := unstructured.NestedFieldNoCopy(deployment[0].Object, "spec", "template", "spec", "containers")
	Check(t, err)
	container := containers.([]any)[0].(map[string]any)
	container["image"], container["imagePullPolicy"] = *controllerImage, string(pullPolicy(*controllerImage))
	Check(t, manifest.Apply(t.Context(), config, deployment, 1))
}

// keepWriting changes Bundles until it is stopped, and each of them at least once.
func keepWriting(t *testing.T, objects dynamic.ResourceInterface) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() {
		var err error
		for i := 0; err == nil && (i < bundleCount || ctx.Err() == nil); i++ {
			_, err = bundles.SetMessage(t.Context(), objects, i%bundleCount, int(time.Now().UnixMilli()))
			time.Sleep(50 * time.Millisecond)
		}
		done <- err
	}()
	return func() {
		cancel()
		Check(t, <-done)
	}
}

func status(t *testing.T, flags ...string) string {
	t.Helper()
	args := append([]string{"status", bundles.Group, "--kubeconfig", *kubeconfig, "-n", bundles.LeaseNamespace}, flags...)
	out, err := exec.CommandContext(t.Context(), Binary("kubectl-shard"), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("kubectl shard status: %v\n%s", err, out)
	}
	return string(out)
}

// statusShows fails unless the plugin reports these pods as active, and nothing amiss.
func statusShows(t *testing.T, pods []string) error {
	var report struct{ Groups []groupstatus.Group }
	out := status(t, "-o", "json")
	Check(t, json.Unmarshal([]byte(out), &report))
	groups := report.Groups
	if len(groups) != 1 || len(groups[0].Replicas) != len(pods) || len(groups[0].Handoffs)+len(groups[0].Problems) > 0 ||
		groups[0].Gaps.Share > 0 {
		return fmt.Errorf("want a settled group of %v, got %s", pods, out)
	}
	text := status(t)
	for _, replica := range groups[0].Replicas {
		if replica.State != groupstatus.Active || !slices.Contains(pods, replica.Identity) ||
			!strings.Contains(text, replica.Identity) {
			return fmt.Errorf("want %v active, got %s\n%s", pods, out, text)
		}
	}
	return nil
}
