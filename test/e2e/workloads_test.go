//go:build e2e

package e2e

import (
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"slices"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

var withControllers = flag.Bool("controllers", false,
	"install the sharded workload controllers, on a cluster that has them switched off")

// threeManagers waits until three replicas share the namespaces, and returns the name of one that the Deployment made.
func threeManagers(t *testing.T) (scaled string) {
	eventually(t, func() error {
		var names []string
		list := Must(client.CoreV1().Pods(metav1.NamespaceSystem).List(t.Context(),
			metav1.ListOptions{LabelSelector: "app=" + workloads.Sharded}))(t)
		for _, pod := range list.Items {
			names = append(names, pod.Name)
			if pod.Labels["part"] == "scaled" {
				scaled = pod.Name
			}
		}
		if len(names) != 3 {
			return fmt.Errorf("the replicas are %v", names)
		}
		_, err := workloads.Account.Shares(t.Context(), client, names)
		return err
	})
	return scaled
}

// installBeforeThePodNetwork applies the manifests while the kind node has no configuration for its network.
func installBeforeThePodNetwork(t *testing.T) {
	nodes := client.CoreV1().Nodes()
	name := Must(nodes.List(t.Context(), metav1.ListOptions{}))(t).Items[0].Name
	inNode := func(script string) {
		if output, err := exec.CommandContext(t.Context(), "docker", "exec", name, "sh", "-ec", script).
			CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, output)
		}
	}
	inNode("mkdir /etc/cni/aside; mv /etc/cni/net.d/*.conflist /etc/cni/aside")
	eventually(t, func() error {
		taints := Must(nodes.Get(t.Context(), name, metav1.GetOptions{}))(t).Spec.Taints
		if !slices.ContainsFunc(taints, func(taint corev1.Taint) bool { return taint.Key == corev1.TaintNodeNotReady }) {
			return errors.New("the node is still ready")
		}
		return nil
	})
	Check(t, manifest.Apply(t.Context(), config, Must(manifest.Read(workloads.Manifest(Root(), "")))(t), 1))
	eventually(t, func() error {
		scaled := Must(client.CoreV1().Pods(metav1.NamespaceSystem).List(t.Context(),
			metav1.ListOptions{LabelSelector: "part=scaled,app=" + workloads.Sharded}))(t)
		if len(scaled.Items) == 0 {
			return errors.New("the anchor has not made the Deployment's pods")
		}
		return nil
	})
	inNode("cp /etc/cni/aside/* /etc/cni/net.d; rm -r /etc/cni/aside") // containerd notices a write, and no move.
}

func podTemplate(restart corev1.RestartPolicy, args ...string) corev1.PodTemplateSpec {
	return corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"restart": string(restart)}},
		Spec: corev1.PodSpec{
			RestartPolicy: restart,
			Containers: []corev1.Container{
				{Name: "app", Image: *pauseImage, ImagePullPolicy: pullPolicy(*pauseImage), Args: args},
			},
		},
	}
}

func TestWorkloadsRunWhileAReplicaIsDeleted(t *testing.T) {
	if !*withControllers {
		t.Skip("run `make test-e2e-controllers`")
	}
	installBeforeThePodNetwork(t)
	victim := threeManagers(t)

	const completions = 4
	var tenants []workloads.Tenant
	for i := range 6 {
		namespace, web := newNamespace(t, fmt.Sprint("kubeshard-e2e-", i)), podTemplate(corev1.RestartPolicyAlways)
		tenants = append(tenants, workloads.Tenant{Client: client, Namespace: namespace})
		Must(client.AppsV1().Deployments(namespace).Create(t.Context(), &appsv1.Deployment{
			ObjectMeta: metav1.ObjectMeta{Name: "web"},
			Spec: appsv1.DeploymentSpec{
				Replicas: new(int32(2)), Selector: &metav1.LabelSelector{MatchLabels: web.Labels}, Template: web,
			},
		}, metav1.CreateOptions{}))(t)
		Must(client.BatchV1().Jobs(namespace).Create(t.Context(), &batchv1.Job{
			ObjectMeta: metav1.ObjectMeta{Name: "batch"},
			Spec: batchv1.JobSpec{
				Completions: new(int32(completions)), Template: podTemplate(corev1.RestartPolicyNever, "-for=1s"),
			},
		}, metav1.CreateOptions{}))(t)
	}
	// The image has no files, so its time zones must be built in.
	cronJobs := client.BatchV1().CronJobs(newNamespace(t, "kubeshard-e2e-cron"))
	Must(cronJobs.Create(t.Context(), &batchv1.CronJob{
		ObjectMeta: metav1.ObjectMeta{Name: "report"},
		Spec: batchv1.CronJobSpec{
			Schedule: "* * * * *", TimeZone: new("Europe/Berlin"),
			JobTemplate: batchv1.JobTemplateSpec{
				Spec: batchv1.JobSpec{Template: podTemplate(corev1.RestartPolicyNever, "-for=1s")},
			},
		},
	}, metav1.CreateOptions{}))(t)
	Check(t, client.CoreV1().Pods(metav1.NamespaceSystem).Delete(t.Context(), victim, metav1.DeleteOptions{}))
	for _, tenant := range tenants {
		eventually(t, func() error { return tenant.Deployed(t.Context(), "web") })
		eventually(t, func() error { return tenant.Completed(t.Context(), "batch") })
		if pods := Must(client.CoreV1().Pods(tenant.Namespace).List(t.Context(), metav1.ListOptions{}))(t).
			Items; len(pods) != 2+completions {
			t.Errorf("%s has %d pods, want %d", tenant.Namespace, len(pods), 2+completions)
		}
	}
	eventually(t, func() error {
		if status := Must(cronJobs.Get(t.Context(), "report", metav1.GetOptions{}))(t).
			Status; status.LastSuccessfulTime == nil {
			return fmt.Errorf("the CronJob has not run: %v", &status)
		}
		return nil
	})
	threeManagers(t)
}
