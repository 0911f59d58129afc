// Package rival finds out whether kube-controller-manager runs the same controllers as this program.
package rival

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"
)

const (
	stock = "kube-controller-manager"
	fix   = "add -deployment,-replicaset,-statefulset,-job,-cronjob to its --controllers"
)

var shared = []string{"deployment", "replicaset", "statefulset", "job", "cronjob"}

// A static pod vanishes while it is replaced, and its old process may still run.
// So it counts until its successor is seen, or for replacementTime.
const replacementTime = 3 * time.Minute

// sighting is the latest of the pods on one node.
type sighting struct {
	conflict error
	at       time.Time
}

// AwaitAbsence returns once no pod of kube-controller-manager runs any of the five controllers, or when ctx ends.
// It finds the pods by kubeadm's label. Where there are none, as on a managed cluster, it cannot tell, and says so.
func AwaitAbsence(ctx context.Context, client kubernetes.Interface, period time.Duration) error {
	logger, seen := klog.FromContext(ctx), map[string]sighting{}
	return wait.PollUntilContextCancel(ctx, period, true, func(ctx context.Context) (bool, error) {
		pods, err := client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx,
			metav1.ListOptions{LabelSelector: "component=" + stock})
		if err != nil {
			logger.Error(err, "Cannot look for kube-controller-manager; trying again")
			return false, nil
		}
		now := time.Now()
		for i := range pods.Items {
			node := pods.Items[i].Spec.NodeName
			if last := seen[node]; !last.at.Equal(now) || last.conflict == nil {
				seen[node] = sighting{conflictOf(&pods.Items[i]), now}
			}
		}
		for _, last := range seen {
			if last.conflict != nil && now.Sub(last.at) < replacementTime {
				logger.Error(last.conflict,
					"Refusing to start beside kube-controller-manager; waiting for it to change", "fix", fix)
				return false, nil
			}
		}
		if len(seen) == 0 {
			logger.Info("No pod of kube-controller-manager is visible, so its flags are not checked",
				"ifItRunsTheseControllers", fix)
		}
		return true, nil
	})
}

func conflictOf(pod *corev1.Pod) error {
	for _, container := range pod.Spec.Containers {
		if container.Name != stock && len(pod.Spec.Containers) > 1 {
			continue
		}
		if running := enabled(slices.Concat(container.Command, container.Args)); len(running) > 0 {
			return fmt.Errorf("the pod %s runs these controllers too: %s", pod.Name, strings.Join(running, ", "))
		}
	}
	return nil
}

// enabled returns those of the five controllers that a command line leaves on.
func enabled(command []string) []string {
	flags := pflag.NewFlagSet(stock, pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	list := flags.StringSlice("controllers", []string{"*"}, "")
	// The command may be one string for a shell. What cannot be parsed leaves everything on.
	_ = flags.Parse(strings.Fields(strings.NewReplacer(`"`, "", "'", "").Replace(strings.Join(command, " "))))
	return slices.DeleteFunc(slices.Clone(shared), func(name string) bool {
		for _, entry := range *list {
			switch strings.TrimSuffix(entry, "-controller") {
			case name:
				return false
			case "-" + name:
				return true
			}
		}
		return !slices.Contains(*list, "*")
	})
}
