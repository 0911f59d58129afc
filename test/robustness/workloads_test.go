package robustness

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/version"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workload"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

var withControllers = flag.Bool("controllers", false, "run the tests that need the programs of `make test-controllers`")

const tenants = 200

// workloadRig runs a script of workloads, beside a stock kube-controller-manager with some controllers.
type workloadRig struct {
	*rig
	patient kubernetes.Interface
	script  *workloads.Script
	audit   *workloads.Audit
	rounds  int
}

func needControllers(t *testing.T) {
	if !*withControllers {
		t.Skip("run `make test-controllers`")
	}
}

func newWorkloadRig(t *testing.T, servers int, stockControllers, binary string) *workloadRig {
	needControllers(t)
	r := &workloadRig{rig: startRig(t, servers), audit: workloads.NewAudit()}
	r.patient = Must(workload.Client(r.config))(t)
	r.script = workloads.NewScript(r.patient, tenants, *Seed)
	r.fleet.As = workloads.Account
	r.command = func() (string, []string) {
		return Binary(binary), []string{"--secure-port=0", "--lease-duration", (2 * leaseDuration).String()}
	}
	Check(t, workloads.Install(t.Context(), r.config, Root()))
	Check(t, r.audit.Watch(t.Context(), r.patient))
	kubeconfig := Must(r.servers[0].WriteKubeconfig())(t)
	t.Cleanup(Must(workloads.StartStock(Binary(workloads.Stock), kubeconfig, stockControllers, "--kube-api-qps=200"))(t).
		Kill)
	var kubelet sync.WaitGroup
	kubelet.Go(func() { workloads.RunKubelet(t.Context(), r.patient) })
	t.Cleanup(kubelet.Wait)
	return r
}

// during runs the script while do runs, and then to the end of its round.
func (r *workloadRig) during(do func()) {
	var stop atomic.Bool
	result := make(chan error, 1)
	go func() {
		var err error
		for ; err == nil && !stop.Load(); r.rounds++ {
			err = r.script.Round(r.t.Context())
		}
		result <- err
	}()
	do()
	stop.Store(true)
	Check(r.t, <-result)
}

// onStock returns the audit of some rounds on kube-controller-manager alone.
func onStock(t *testing.T, rounds int) (audit *workloads.Audit) {
	if !t.Run("stock", func(t *testing.T) {
		r := newWorkloadRig(t, 1, "*", "")
		for range rounds {
			Check(t, r.script.Round(t.Context()))
		}
		audit = r.audit
		Check(t, audit.Check(audit))
	}) {
		t.FailNow()
	}
	return audit
}

func TestWorkloadsUnderFaults(t *testing.T) {
	needControllers(t)
	var graceful, unguarded *workloads.Audit
	var rounds int
	t.Run("graceful", func(t *testing.T) {
		r := newWorkloadRig(t, 1, workloads.AllButTheFive, workloads.Sharded)
		r.add()
		r.during(func() {
			r.injectOnly(*faultCount*2/5, changes)
			// A CronJob can only be seen to skip once it has fired again.
			for seen := r.audit.Seen(); seen.Firings <= 2*seen.CronJobs; seen = r.audit.Seen() {
				r.injectOnly(1, changes)
			}
		})
		graceful, rounds = r.audit, r.rounds
		t.Logf("%d rounds: %+v", rounds, graceful.Seen())
		for _, event := range Must(r.patient.CoreV1().Events("").List(t.Context(), metav1.ListOptions{}))(t).Items {
			if strings.Contains(event.Message, "another replica") {
				t.Errorf("a handoff shows as a workload's Event: %s", event.Message)
			}
		}
	})
	t.Run("unguarded", func(t *testing.T) {
		r := newWorkloadRig(t, 1, workloads.AllButTheFive, "../tools/unguarded/"+workloads.Sharded)
		r.add()
		r.during(func() { r.injectOnly(9, changes) })
		unguarded, rounds = r.audit, max(rounds, r.rounds)
	})
	if graceful == nil || unguarded == nil {
		return
	}
	stock := onStock(t, rounds)
	Check(t, graceful.Check(stock))
	err := unguarded.Check(stock)
	if !errors.Is(err, workloads.ErrTooManyPods) && !errors.Is(err, workloads.ErrRanTwice) {
		t.Fatalf("the audit finds no double work with the guard off: %v", err)
	}
	t.Logf("with the guard off, the audit finds %d faults", strings.Count(err.Error(), "\n")+1)
}

func TestWorkloadsConvergeAfterCrashes(t *testing.T) {
	r := newWorkloadRig(t, 2, workloads.AllButTheFive, workloads.Sharded)
	r.add()
	r.during(func() { r.inject(*faultCount * 3 / 5) })
	r.settle()
	Check(t, r.script.Round(t.Context()))
	t.Logf("%d rounds", r.rounds+1)
	Eventually(t, func() error { return checkPods(t.Context(), r.patient) })
}

// checkPods fails unless the pods themselves are what the workloads ask for.
func checkPods(ctx context.Context, client kubernetes.Interface) error {
	pods, podsErr := client.CoreV1().Pods("").List(ctx, metav1.ListOptions{})
	deployments, deploymentsErr := client.AppsV1().Deployments("").List(ctx, metav1.ListOptions{})
	sets, setsErr := client.AppsV1().StatefulSets("").List(ctx, metav1.ListOptions{})
	if err := errors.Join(podsErr, deploymentsErr, setsErr); err != nil {
		return err
	}
	missing := map[string]int32{}
	key := func(namespace string, spec corev1.PodSpec, labels map[string]string) string {
		return namespace + "/" + labels["app"] + " " + spec.Containers[0].Image
	}
	for _, d := range deployments.Items {
		missing[key(d.Namespace, d.Spec.Template.Spec, d.Spec.Template.Labels)] += *d.Spec.Replicas
	}
	for _, set := range sets.Items {
		missing[key(set.Namespace, set.Spec.Template.Spec, set.Spec.Template.Labels)] += *set.Spec.Replicas
	}
	var problems []error
	for _, pod := range pods.Items {
		if pod.Spec.RestartPolicy != corev1.RestartPolicyNever {
			missing[key(pod.Namespace, pod.Spec, pod.Labels)]--
		} else if len(pod.Finalizers) > 0 {
			problems = append(problems, fmt.Errorf("the pod %s/%s still has its finalizer", pod.Namespace, pod.Name))
		}
	}
	for name, n := range missing {
		if n != 0 {
			problems = append(problems, fmt.Errorf("%s lacks %d pods", name, n))
		}
	}
	return errors.Join(problems...)
}

func TestWorkloadsNoticeKubeControllerManager(t *testing.T) {
	r := newWorkloadRig(t, 1, "*", workloads.Sharded)
	pods := r.patient.CoreV1().Pods(metav1.NamespaceSystem)
	mirror := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: "kube-controller-manager-one", Labels: map[string]string{"component": "kube-controller-manager"},
		},
		Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "kube-controller-manager", Image: "none"}}},
	}
	Must(pods.Create(t.Context(), mirror, metav1.CreateOptions{}))(t)
	endpoint, flags, err := r.servers[0].NewEndpoint(t.Context())
	Check(t, err)
	r.command = func() (string, []string) { return Binary(workloads.Sharded), append(flags, "--skip-first-wait") }
	r.launch()
	answer := func(e *controlplane.Endpoint, path string) error {
		_, err := e.Get(t.Context(), path)
		return errors.Join(err, r.fleet.Crashed())
	}
	Eventually(t, func() error { return answer(endpoint, "/healthz") })
	time.Sleep(time.Second)
	if answer(endpoint, "/readyz") == nil || len(r.members()) > 0 {
		t.Fatal("it has started beside a pod that runs the same controllers")
	}
	anonymous := endpoint.Config()
	anonymous.CertData, anonymous.KeyData = nil, nil
	stranger := Must(kubernetes.NewForConfig(anonymous))(t).RESTClient()
	if stranger.Get().AbsPath("/metrics").Do(t.Context()).Error() == nil ||
		stranger.Get().AbsPath("/livez").Do(t.Context()).Error() != nil {
		t.Error("without credentials, /livez must answer and /metrics must not")
	}

	// The pod now says that they are off. The real process, which has them on, shows by its writes.
	Check(t, pods.Delete(t.Context(), mirror.Name, metav1.DeleteOptions{}))
	mirror.Spec.Containers[0].Args = []string{"--controllers=" + workloads.AllButTheFive}
	Must(pods.Create(t.Context(), mirror, metav1.CreateOptions{}))(t)
	Eventually(t, func() error { return answer(endpoint, "/readyz") })
	tenant, version := workloads.NewTenant(r.patient, 0), 0
	Check(t, tenant.Create(t.Context()))
	Poll(t, time.Second, time.Minute, func() error {
		version++
		Check(t, tenant.Deploy(t.Context(), "web", 1, version))
		if Must(endpoint.Metrics(t.Context()))(t).Sum("kubeshard_rival_writes_total") == 0 {
			return errors.New("no write of kube-controller-manager has been noticed")
		}
		return nil
	})
}

func TestWorkloadsProgramsHaveAVersion(t *testing.T) {
	needControllers(t)
	for _, name := range []string{workloads.Sharded, workloads.ShardedExporter} {
		output, err := exec.CommandContext(t.Context(), Binary(name), "--version").Output()
		if err != nil || !strings.HasSuffix(string(output), version.Release+"\n") {
			t.Errorf("%s --version: %v, %q", name, err, output)
		}
	}
}
