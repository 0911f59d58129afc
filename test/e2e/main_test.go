//go:build e2e

// Package e2e tests kubeshard on a cluster with nodes. `make test-e2e` runs it.
package e2e

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var (
	kubeconfig      = flag.String("kubeconfig", "", "the cluster to test; there is no default")
	controllerImage = flag.String("controller-image", "kubeshard/example-controller:dev",
		"the image of examples/controller")
	pauseImage = flag.String("pause-image", "kubeshard/pause:dev", "any image that runs until it is stopped")
)

var (
	config *rest.Config
	client *kubernetes.Clientset
)

var namespaces = corev1.SchemeGroupVersion.WithResource("namespaces")

func TestMain(m *testing.M) {
	flag.Parse()
	if err := connect(); err != nil {
		fmt.Fprintln(os.Stderr, "e2e:", err)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// connect fails unless the named cluster runs our server, before any test changes it.
func connect() error {
	if *kubeconfig == "" {
		return errors.New("name a cluster with -kubeconfig FILE; your default one is never used")
	}
	// Unlike client-go's usual loaders, these never fall back to another cluster.
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: *kubeconfig}).Load()
	if err != nil {
		return err
	}
	config, err = clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	if err != nil {
		return fmt.Errorf("%s: %w", *kubeconfig, err)
	}
	config.QPS, config.Burst = 200, 200
	client, err = kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	version, err := client.ServerVersion()
	if err == nil && !strings.Contains(version.GitVersion, "+kubeshard.") {
		return fmt.Errorf("%s runs %s, and not the patched server", config.Host, version)
	}
	return err
}

// pullPolicy keeps a cluster from looking for our local images in a public registry.
func pullPolicy(image string) corev1.PullPolicy {
	if strings.HasPrefix(image, "kubeshard/") {
		return corev1.PullNever
	}
	return corev1.PullIfNotPresent
}

// eventually leaves time for pods to start and Leases to expire.
func eventually(t *testing.T, check func() error) {
	t.Helper()
	Poll(t, 500*time.Millisecond, 3*time.Minute, check)
}

// reserve ends the test if a cluster-scoped object exists, as it is then somebody else's.
// Otherwise the object is deleted after the test.
func reserve(t *testing.T, resource schema.GroupVersionResource, name string) {
	t.Helper()
	objects := Must(dynamic.NewForConfig(config))(t).Resource(resource)
	if _, err := objects.Get(t.Context(), name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		Check(t, err)
		t.Fatalf("the cluster already has %s %q, which this test would change and delete", resource.Resource, name)
	}
	t.Cleanup(func() {
		if err := wait.PollUntilContextTimeout(context.Background(), time.Second, 3*time.Minute, true,
			func(ctx context.Context) (bool, error) {
				return apierrors.IsNotFound(objects.Delete(ctx, name, metav1.DeleteOptions{})), nil
			}); err != nil {
			t.Errorf("%s %q is left over: %v", resource.Resource, name, err)
		}
	})
}

func newNamespace(t *testing.T, name string) string {
	t.Helper()
	reserve(t, namespaces, name)
	return Must(client.CoreV1().Namespaces().Create(t.Context(),
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{}))(t).Name
}

func scale(t *testing.T, namespace, deployment string, replicas int) {
	t.Helper()
	Must(client.AppsV1().Deployments(namespace).Patch(t.Context(), deployment, types.MergePatchType,
		fmt.Appendf(nil, `{"spec":{"replicas":%d}}`, replicas), metav1.PatchOptions{}))(t)
}

// readyPods waits until the namespace has exactly n pods, all ready, and returns them. A restart fails the test.
func readyPods(t *testing.T, namespace string, n int) (pods []corev1.Pod) {
	t.Helper()
	eventually(t, func() error {
		pods = Must(client.CoreV1().Pods(namespace).List(t.Context(), metav1.ListOptions{}))(t).Items
		for _, pod := range pods {
			containers := pod.Status.ContainerStatuses
			if len(containers) == 0 || !containers[0].Ready || pod.DeletionTimestamp != nil {
				return fmt.Errorf("pod %s is not ready: %v", pod.Name, &pod.Status)
			}
			if containers[0].RestartCount > 0 {
				t.Fatalf("pod %s has restarted: %v", pod.Name, &containers[0].LastTerminationState)
			}
		}
		if len(pods) != n {
			return fmt.Errorf("%s has %d pods, want %d", namespace, len(pods), n)
		}
		return nil
	})
	return pods
}
