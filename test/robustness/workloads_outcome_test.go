package robustness

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

const leaderAndWorkers = `
apiVersion: batch/v1
kind: Job
metadata: {name: team, namespace: tenant-0}
spec:
  completionMode: Indexed
  completions: 50
  parallelism: 50
  successPolicy: {rules: [{succeededIndexes: "0"}]}
  template:
    spec: {restartPolicy: OnFailure, containers: [{name: app, image: "app:v0"}]}
`

// When its leader succeeds, this Job's workers are deleted before its success is stored. A new owner that found only
// the first half done would count them as failures.
func TestWorkloadsKeepAJobsSuccessThroughAHandoff(t *testing.T) {
	r := newWorkloadRig(t, 1, workloads.AllButTheFive, workloads.Sharded)
	binary, args := r.command()
	r.command = func() (string, []string) { return binary, append(args, "--kube-api-qps=8", "--kube-api-burst=1") }
	heir, owner := r.add(), r.add()
	r.settle()
	Check(t, r.plugin("drain", heir.Identity))
	ctx, pods := t.Context(), r.patient.CoreV1().Pods("tenant-0")
	Check(t, workloads.NewTenant(r.patient, 0).Create(ctx))
	Check(t, manifest.Apply(ctx, r.config, Must(manifest.Parse("job", []byte(leaderAndWorkers)))(t), 1))
	running := r.awaitJobPods(50)
	leader := &running[slices.IndexFunc(running, func(pod corev1.Pod) bool {
		return pod.Annotations[batchv1.JobCompletionIndexAnnotation] == "0"
	})]
	leader.Status.Phase = corev1.PodSucceeded
	Must(pods.UpdateStatus(ctx, leader, metav1.UpdateOptions{}))(t)

	var left int
	Eventually(t, func() error {
		left = len(slices.DeleteFunc(Must(pods.List(ctx, metav1.ListOptions{}))(t).Items, func(pod corev1.Pod) bool {
			return pod.DeletionTimestamp != nil
		}))
		if left > 40 {
			return fmt.Errorf("%d pods are left", left)
		}
		return nil
	})
	if left < 30 {
		t.Fatal("the deletions were too quick, so this test shows nothing")
	}
	r.stop(owner)
	var conditions []batchv1.JobCondition
	Eventually(t, func() error {
		conditions = Must(r.patient.BatchV1().Jobs("tenant-0").Get(ctx, "team", metav1.GetOptions{}))(t).Status.Conditions
		if len(conditions) == 0 {
			return errors.New("the Job has no outcome")
		}
		return nil
	})
	if conditions[0].Type != batchv1.JobSuccessCriteriaMet {
		t.Errorf("the Job's outcome is %+v", conditions)
	}
}
