package workloads

import (
	"context"
	"fmt"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	appsapply "k8s.io/client-go/applyconfigurations/apps/v1"
	batchapply "k8s.io/client-go/applyconfigurations/batch/v1"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	metaapply "k8s.io/client-go/applyconfigurations/meta/v1"
	"k8s.io/client-go/kubernetes"
)

// Tenant is one namespace. Each of its writes may be repeated.
type Tenant struct {
	Client    kubernetes.Interface
	Namespace string
}

// NewTenant names the i-th.
func NewTenant(client kubernetes.Interface, i int) Tenant {
	return Tenant{client, fmt.Sprint("tenant-", i)}
}

var applying = metav1.ApplyOptions{FieldManager: "test", Force: true}

func template(name string, version int) *coreapply.PodTemplateSpecApplyConfiguration {
	container := coreapply.Container().WithName("app").WithImage(fmt.Sprint("example.com/app:v", version)).
		WithPorts(coreapply.ContainerPort().WithContainerPort(8080))
	for i := range 6 {
		container.WithEnv(coreapply.EnvVar().WithName(fmt.Sprint("SETTING_", i)).
			WithValue(fmt.Sprintf("https://%s.example.com/settings/%d", name, i)))
	}
	return coreapply.PodTemplateSpec().WithLabels(map[string]string{"app": name}).
		WithSpec(coreapply.PodSpec().WithContainers(container))
}

func selector(name string) *metaapply.LabelSelectorApplyConfiguration {
	return metaapply.LabelSelector().WithMatchLabels(map[string]string{"app": name})
}

func jobSpec(name string, completions int32) *batchapply.JobSpecApplyConfiguration {
	pod := template(name, 0)
	pod.Spec.WithRestartPolicy(corev1.RestartPolicyNever)
	return batchapply.JobSpec().WithCompletions(completions).WithParallelism(2).
		WithCompletionMode(batchv1.IndexedCompletion).WithTemplate(pod)
}

// Create makes the namespace.
func (t Tenant) Create(ctx context.Context) error {
	_, err := t.Client.CoreV1().Namespaces().Apply(ctx, coreapply.Namespace(t.Namespace), applying)
	return err
}

// Deploy creates, scales or rolls out a Deployment.
func (t Tenant) Deploy(ctx context.Context, name string, replicas int32, version int) error {
	spec := appsapply.DeploymentSpec().WithReplicas(replicas).WithSelector(selector(name)).
		WithTemplate(template(name, version))
	_, err := t.Client.AppsV1().Deployments(t.Namespace).Apply(ctx,
		appsapply.Deployment(name, t.Namespace).WithSpec(spec), applying)
	return err
}

// Deployed fails until a Deployment has come to rest.
func (t Tenant) Deployed(ctx context.Context, name string) error {
	d, err := t.Client.AppsV1().Deployments(t.Namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if s, n := d.Status, *d.Spec.Replicas; s.ObservedGeneration != d.Generation || s.Replicas != n ||
		s.UpdatedReplicas != n || s.AvailableReplicas != n {
		return fmt.Errorf("the Deployment %s/%s wants %d pods at generation %d: %v", t.Namespace, name, n, d.Generation, &s)
	}
	return nil
}

// DeployStateful is Deploy for a StatefulSet.
func (t Tenant) DeployStateful(ctx context.Context, name string, replicas int32, version int) error {
	spec := appsapply.StatefulSetSpec().WithReplicas(replicas).WithSelector(selector(name)).
		WithTemplate(template(name, version))
	_, err := t.Client.AppsV1().StatefulSets(t.Namespace).Apply(ctx,
		appsapply.StatefulSet(name, t.Namespace).WithSpec(spec), applying)
	return err
}

// DeployedStateful is Deployed for a StatefulSet.
func (t Tenant) DeployedStateful(ctx context.Context, name string) error {
	set, err := t.Client.AppsV1().StatefulSets(t.Namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if s, n := set.Status, *set.Spec.Replicas; s.ObservedGeneration != set.Generation || s.Replicas != n ||
		s.UpdatedReplicas != n || s.AvailableReplicas != n {
		return fmt.Errorf("the StatefulSet %s/%s wants %d pods at generation %d: %v",
			t.Namespace, name, n, set.Generation, &s)
	}
	return nil
}

// RunJob creates an indexed Job.
func (t Tenant) RunJob(ctx context.Context, name string, completions int32) error {
	_, err := t.Client.BatchV1().Jobs(t.Namespace).Apply(ctx,
		batchapply.Job(name, t.Namespace).WithSpec(jobSpec(name, completions)), applying)
	return err
}

// Completed fails until a Job is complete.
func (t Tenant) Completed(ctx context.Context, name string) error {
	job, err := t.Client.BatchV1().Jobs(t.Namespace).Get(ctx, name, metav1.GetOptions{})
	if err == nil && job.Status.CompletionTime == nil {
		return fmt.Errorf("the Job %s/%s is not complete: %v", t.Namespace, name, &job.Status)
	}
	return err
}

// Schedule creates a CronJob that fires every minute, and keeps no finished Job.
func (t Tenant) Schedule(ctx context.Context, name string) error {
	spec := batchapply.CronJobSpec().WithSchedule("* * * * *").WithSuccessfulJobsHistoryLimit(0).
		WithJobTemplate(batchapply.JobTemplateSpec().WithSpec(jobSpec(name, 1)))
	_, err := t.Client.BatchV1().CronJobs(t.Namespace).Apply(ctx,
		batchapply.CronJob(name, t.Namespace).WithSpec(spec), applying)
	return err
}
