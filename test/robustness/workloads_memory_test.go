package robustness

import (
	"errors"
	"fmt"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

// disown makes every new pod an orphan with no labels, so that its ReplicaSet never hears of it.
const disown = `
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata: {name: disown}
spec:
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: "[JSONPatch{op: 'add', path: '/metadata/ownerReferences', value: []},
        JSONPatch{op: 'add', path: '/metadata/labels', value: {}}]"
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata: {name: disown}
spec: {policyName: disown}
`

// A ReplicaSet that expects pods which it will never see does nothing for five minutes, unless that is forgotten.
func TestWorkloadsStartCleanOnTheirReturn(t *testing.T) {
	r := newWorkloadRig(t, 1, workloads.AllButTheFive, workloads.Sharded)
	ctx, tenant := t.Context(), workloads.NewTenant(r.patient, 0)
	Check(t, errors.Join(tenant.Create(ctx),
		manifest.Apply(ctx, r.config, Must(manifest.Parse("disown", []byte(disown)))(t), 1)))
	pods := r.patient.CoreV1().Pods(tenant.Namespace)
	awaitPolicy := func(inForce bool) {
		probe := &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: "probe", Labels: map[string]string{"a": "b"}},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Image: "app:v0"}}},
		}
		Eventually(t, func() error {
			result, err := pods.Create(ctx, probe, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
			if err == nil && (len(result.Labels) == 0) != inForce {
				return errors.New("the policy's change has not taken effect")
			}
			return err
		})
	}
	awaitPolicy(true)
	first := r.add()
	Check(t, tenant.Deploy(ctx, "web", 8, 0))
	Eventually(t, func() error {
		if n := len(Must(pods.List(ctx, metav1.ListOptions{}))(t).Items); n != 8 {
			return fmt.Errorf("there are %d pods", n)
		}
		return nil
	})
	Check(t, r.patient.AdmissionregistrationV1().MutatingAdmissionPolicyBindings().Delete(ctx,
		"disown", metav1.DeleteOptions{}))
	awaitPolicy(false)
	Check(t, tenant.Deploy(ctx, "web", 1, 0))
	time.Sleep(2 * time.Second)
	if tenant.Deployed(ctx, "web") == nil {
		t.Fatal("the ReplicaSet is not stuck, so this test shows nothing")
	}

	second := r.add()
	r.settle()
	Check(t, r.plugin("drain", first.Identity))
	Eventually(t, func() error { return tenant.Deployed(ctx, "web") })
	r.stop(second)
	Check(t, tenant.Deploy(ctx, "web", 2, 0))
	Eventually(t, func() error { return tenant.Deployed(ctx, "web") })
}

// endlessJob has pods that the stand-in for the kubelet leaves running.
const endlessJob = `
apiVersion: batch/v1
kind: Job
metadata: {name: endless, namespace: tenant-0}
spec:
  parallelism: 1 # With neither this nor completions, both would be 1.
  template:
    spec: {restartPolicy: OnFailure, containers: [{name: app, image: "app:v0"}]}
`

func (r *workloadRig) startEndlessJob() {
	ctx := r.t.Context()
	Check(r.t, workloads.NewTenant(r.patient, 0).Create(ctx))
	Check(r.t, manifest.Apply(ctx, r.config, Must(manifest.Parse("job", []byte(endlessJob)))(r.t), 1))
}

// awaitJobPods waits for some running pods of that Job, and for no other pod to have the Job's finalizer.
func (r *workloadRig) awaitJobPods(want int) (running []corev1.Pod) {
	r.t.Helper()
	Eventually(r.t, func() error {
		running = nil
		for _, pod := range Must(r.patient.CoreV1().Pods("tenant-0").List(r.t.Context(), metav1.ListOptions{}))(r.t).Items {
			if pod.Status.Phase == corev1.PodRunning {
				running = append(running, pod)
			} else if len(pod.Finalizers) > 0 {
				return fmt.Errorf("%s is %s, and has %s", pod.Name, pod.Status.Phase, batchv1.JobTrackingFinalizer)
			}
		}
		if len(running) != want {
			return fmt.Errorf("%d pods are running, want %d", len(running), want)
		}
		return nil
	})
	return running
}

// A Job's back-off runs from the end of its failed pod. One that ends tomorrow holds the Job up, unless that is
// forgotten.
func TestWorkloadsForgetAJobsBackOff(t *testing.T) {
	r := newWorkloadRig(t, 1, workloads.AllButTheFive, workloads.Sharded)
	first := r.add()
	r.startEndlessJob()
	pod := r.awaitJobPods(1)[0]
	pod.Status.Phase = corev1.PodFailed
	tomorrow := metav1.NewTime(time.Now().Add(24 * time.Hour))
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{{
		Name: "app", State: corev1.ContainerState{
			Terminated: &corev1.ContainerStateTerminated{ExitCode: 1, FinishedAt: tomorrow},
		},
	}}
	Must(r.patient.CoreV1().Pods(pod.Namespace).UpdateStatus(t.Context(), &pod, metav1.UpdateOptions{}))(t)
	time.Sleep(3 * time.Second) // With no back-off, a new pod would be running by now.
	r.awaitJobPods(0)

	second := r.add()
	r.settle()
	Check(t, r.plugin("drain", first.Identity))
	r.awaitJobPods(1)
	r.stop(second)
	Must(r.patient.BatchV1().Jobs(pod.Namespace).Patch(t.Context(), "endless", types.MergePatchType,
		[]byte(`{"spec":{"parallelism":2}}`), metav1.PatchOptions{}))(t)
	r.awaitJobPods(2)
}

func TestWorkloadsFreeThePodsOfAJobThatWasDeletedWithNoOwner(t *testing.T) {
	r := newWorkloadRig(t, 1, workloads.AllButTheFive, workloads.Sharded)
	heir, owner := r.add(), r.add()
	r.settle()
	Check(t, r.plugin("drain", heir.Identity))
	r.startEndlessJob()
	pod := r.awaitJobPods(1)[0]
	if len(pod.Finalizers) == 0 {
		t.Fatal("the pod has no finalizer, so this test shows nothing")
	}
	r.kill(owner)
	Check(t, r.patient.BatchV1().Jobs(pod.Namespace).Delete(t.Context(), "endless",
		metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}))
	r.awaitJobPods(0)
}
