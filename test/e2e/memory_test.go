//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// Any kill fails the test, in readyPods.
func TestTooFewPodsKeepWorkingWithinTheirLimits(t *testing.T) {
	const count, size = 1000, 48 << 10 // With a ConfigMap for each, about 100 MB.
	ctx := t.Context()
	deployController(t)
	Must(client.AppsV1().Deployments(bundles.LeaseNamespace).Patch(ctx, controllerName, types.StrategicMergePatchType,
		[]byte(`{"spec": {"replicas": 4, "template": {"spec": {"containers": [
			{"name": "controller", "resources": {"limits": {"memory": "72Mi"}}}]}}}}`), metav1.PatchOptions{}))(t)
	readyPods(t, bundles.LeaseNamespace, 4)
	namespace, objects := newNamespace(t, "kubeshard-e2e-heavy"), Must(bundles.Client(config))(t)
	Check(t, bundles.Create(ctx, objects, namespace, count, 1))
	Check(t, bundles.Inflate(ctx, objects.Namespace(namespace), count, size))
	awaitWork := func() {
		t.Helper()
		status(t, "--wait", "--replicas", "4", "--timeout", "3m")
		eventually(t, func() error { return bundles.Converged(ctx, client, namespace, count) })
		readyPods(t, bundles.LeaseNamespace, 4)
	}
	awaitWork()

	scale(t, bundles.LeaseNamespace, controllerName, 2)
	readyPods(t, bundles.LeaseNamespace, 2)
	eventually(t, func() error {
		events := Must(client.CoreV1().Events(bundles.LeaseNamespace).
			List(ctx, metav1.ListOptions{FieldSelector: "reason=NoRoom"}))(t)
		if text := status(t); !strings.Contains(text, "add replicas or memory") || len(events.Items) == 0 {
			return fmt.Errorf("there are %d Events, and the status is:\n%s", len(events.Items), text)
		}
		return nil
	})
	time.Sleep(time.Minute)
	t.Log("\n" + status(t))
	readyPods(t, bundles.LeaseNamespace, 2)

	scale(t, bundles.LeaseNamespace, controllerName, 4)
	Check(t, bundles.Inflate(ctx, objects.Namespace(namespace), count, size+1))
	awaitWork()
	t.Log("\n" + status(t))
}
