package demo

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

const namespace = metav1.NamespaceDefault

func newClient(config *rest.Config) (*kubernetes.Clientset, error) {
	config.ContentType = runtime.ContentTypeProtobuf
	return kubernetes.NewForConfig(config)
}

func podName(i int) string { return fmt.Sprintf("pod-%06d", i) }

func newPod(i int) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: podName(i)},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Image: "example.com/app:v1"}}},
	}
}

func touch(ctx context.Context, client kubernetes.Interface, i int) (*corev1.Pod, error) {
	const patch = `{"metadata": {"annotations": {"touched": "yes"}}}`
	return client.CoreV1().Pods(namespace).Patch(ctx, podName(i), types.MergePatchType, []byte(patch),
		metav1.PatchOptions{})
}

// writeEach calls write for 0 to n-1, several at a time, until one call fails.
func writeEach(ctx context.Context, n int, write func(ctx context.Context, i int) error) error {
	writers, ctx := errgroup.WithContext(ctx)
	writers.SetLimit(16)
	for i := range n {
		writers.Go(func() error { return write(ctx, i) })
	}
	return writers.Wait()
}
