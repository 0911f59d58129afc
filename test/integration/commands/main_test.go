// Package commands tests the plugin, kubeshard-up and the example's deployment, on real servers.
package commands

import (
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

const lowerHalf = "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')"

var withTools = flag.Bool("tools", false,
	"also test with kubectl, envtest and kube-apiserver-stock; see `make test-tools`")

var servers Kinds

func TestMain(m *testing.M) {
	ctrllog.SetLogger(logr.Discard())
	os.Exit(Main(m, &servers.Cluster))
}

func shared(t *testing.T, kind string) *API {
	t.Helper()
	if kind == "stock" && !*withTools {
		t.Skip("needs -tools")
	}
	return servers.Get(t, kind)
}

func tool(name string) string { return filepath.Join(Root(), "_output", "tools", name) }

// configMapsIn lists a namespace, or one shard of it.
func configMapsIn(t *testing.T, a *API, namespace, shardSelector string) []unstructured.Unstructured {
	t.Helper()
	return Must(a.Dynamic.Resource(ConfigMaps).Namespace(namespace).List(t.Context(),
		metav1.ListOptions{ShardSelector: shardSelector}))(t).Items
}
