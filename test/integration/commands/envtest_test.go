package commands

import (
	"path/filepath"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// This follows the recipe in docs/manager.md.
func TestEnvtestRunsThePatchedServer(t *testing.T) {
	if !*withTools {
		t.Skip("needs -tools")
	}
	t.Setenv("KUBEBUILDER_ASSETS", filepath.Join(Root(), "_output", "envtest"))
	env := &envtest.Environment{UseExistingCluster: new(false)}
	env.ControlPlane.GetAPIServer().Configure().Append("feature-gates", "ShardedListAndWatch=true")
	client := Must(kubernetes.NewForConfig(Must(env.Start())(t)))(t)
	defer func() { Check(t, env.Stop()) }()
	const selector = "shardRange(object.metadata.name, '0x0000000000000000', '0x8000000000000000', 'xxh64')"
	if list := Must(client.CoreV1().Namespaces().List(t.Context(), metav1.ListOptions{ShardSelector: selector}))(
		t); list.ShardInfo == nil || list.ShardInfo.Selector != selector {
		t.Errorf("the list's proof is %v", list.ShardInfo)
	}
}
