// Package workload makes the objects and the load of the tests and the benchmarks.
package workload

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// Namespace holds the pods.
const Namespace = metav1.NamespaceDefault

// PodName names the i-th pod.
func PodName(i int) string { return fmt.Sprintf("pod-%06d", i) }

// Pod returns the i-th pod. Stored by an API server, it takes about 2 KB.
func Pod(i int) *corev1.Pod {
	container := corev1.Container{
		Name:  "app",
		Image: "example.com/app:v1",
		Ports: []corev1.ContainerPort{{Name: "http", ContainerPort: 8080}},
	}
	for v := range 6 {
		container.Env = append(container.Env,
			corev1.EnvVar{Name: "SETTING_" + strconv.Itoa(v), Value: strings.Repeat(strconv.Itoa(100000+i*7+v), 10)})
	}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name:      PodName(i),
			Namespace: Namespace,
			Labels:    map[string]string{"app": "app-" + strconv.Itoa(i%100), "tier": "web"},
		},
		Spec: corev1.PodSpec{Containers: []corev1.Container{container}},
	}
}

// Client returns a clientset that speaks protobuf.
func Client(config *rest.Config) (*kubernetes.Clientset, error) {
	config = rest.CopyConfig(config)
	config.ContentType = runtime.ContentTypeProtobuf
	return kubernetes.NewForConfig(config)
}

// Touch changes an annotation of the i-th pod.
func Touch(ctx context.Context, client kubernetes.Interface, i, value int) (*corev1.Pod, error) {
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{"touched":"%d"}}}`, value)
	return client.CoreV1().Pods(Namespace).Patch(ctx, PodName(i), types.MergePatchType, patch, metav1.PatchOptions{})
}

// Parallel calls do for 0 to n-1 from several goroutines, until one call fails.
func Parallel(ctx context.Context, workers, n int, do func(ctx context.Context, i int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for range workers {
		group.Go(func() error {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				if err := do(ctx, i); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}
