package rival

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"
)

const allOff = "--controllers=*,-deployment,-replicaset-controller,-statefulset,-job,-cronjob"

func TestEnabled(t *testing.T) {
	for command, want := range map[string]string{
		"--leader-elect=true":                           "deployment replicaset statefulset job cronjob",
		"--controllers=*,bootstrapsigner,-job":          "deployment replicaset statefulset cronjob",
		"--profiling --controllers job-controller -v 2": "job",
		"--controllers=job,-job":                        "job",
		"--controllers=job --controllers=cronjob":       "job cronjob",
		"--bind-address 127.0.0.1 " + allOff:            "",
		"'" + allOff + "' 2>&1":                         "",
	} {
		if got := strings.Join(enabled([]string{stock, command}), " "); got != want {
			t.Errorf("%s leaves %q on, want %q", command, got, want)
		}
	}
}

func stockPod() *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: metav1.NamespaceSystem, Name: stock, Labels: map[string]string{"component": stock},
		},
		Spec: corev1.PodSpec{NodeName: "one", Containers: []corev1.Container{{Name: stock}}},
	}
}

func TestAwaitAbsenceOutlastsTheReplacementOfAStaticPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pod := stockPod()
		client := fake.NewClientset(pod)
		result := make(chan error, 1)
		go func() { result <- AwaitAbsence(t.Context(), client, time.Second) }()
		pods := client.CoreV1().Pods(pod.Namespace)
		for step, change := range []func(context.Context) error{
			func(ctx context.Context) error { return pods.Delete(ctx, stock, metav1.DeleteOptions{}) },
			func(ctx context.Context) error {
				pod.Spec.Containers[0].Args = []string{allOff}
				_, err := pods.Create(ctx, pod, metav1.CreateOptions{})
				return err
			},
		} {
			time.Sleep(time.Minute)
			if len(result) > 0 {
				t.Fatalf("it returned before step %d", step)
			}
			if err := change(t.Context()); err != nil {
				t.Fatal(err)
			}
		}
		if err := <-result; err != nil {
			t.Error(err)
		}
	})
}

func TestAwaitAbsenceForgetsANodeThatIsGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pod := stockPod()
		client := fake.NewClientset(pod)
		time.AfterFunc(time.Minute, func() {
			_ = client.CoreV1().Pods(pod.Namespace).Delete(t.Context(), stock, metav1.DeleteOptions{})
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if err := AwaitAbsence(ctx, client, time.Second); err != nil {
			t.Error(err)
		}
	})
}
