package testenv

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
)

// Resources that many tests use. Each server from Kinds has Widgets.
var (
	Pods       = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
	ConfigMaps = schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}
	Namespaces = schema.GroupVersionResource{Version: "v1", Resource: "namespaces"}
	CRDs       = schema.GroupVersionResource{
		Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions",
	}
	Widgets = schema.GroupVersionResource{Group: "test.example.com", Version: "v1", Resource: "widgets"}
)

// API is a server, with ways to store objects in it.
type API struct {
	*controlplane.Server
	Dynamic *dynamic.DynamicClient
}

// NewAPI connects to a server.
func NewAPI(t *testing.T, server *controlplane.Server) *API {
	t.Helper()
	config := server.Config()
	config.WarningHandler = rest.NoWarnings{}
	return &API{server, Must(dynamic.NewForConfig(config))(t)}
}

// Kinds holds one server of each kind, all on one etcd.
type Kinds struct {
	Cluster *controlplane.Cluster
	started map[string]*API
}

// Get starts a server on first use. Its kind is where it reads shards from, "index", "scan" or "etcd", or
// else "off" or "stock".
func (k *Kinds) Get(t *testing.T, kind string) *API {
	t.Helper()
	if k.started[kind] != nil {
		return k.started[kind]
	}
	flags := map[string][]string{
		"scan": {"--feature-gates=ShardedWatchCacheIndex=false,ShardedResponseEncoding=false"},
		"etcd": {"--watch-cache=false"},
		"off":  {controlplane.GateOff},
	}[kind]
	options := controlplane.ServerOptions{
		Binary: Binary("kube-apiserver"), Flags: append(flags, "--feature-gates=CBORServingAndStorage=true"),
	}
	if kind == "stock" {
		options.Binary += "-stock"
	}
	a := NewAPI(t, Must(k.Cluster.StartServer(t.Context(), options))(t))
	a.InstallCRD(t, "widgets", "Widget", ".spec.color")
	if k.started == nil {
		k.started = map[string]*API{}
	}
	k.started[kind] = a
	return a
}

// Parse formats an object in YAML, and reads it.
func Parse(t *testing.T, format string, args ...any) *unstructured.Unstructured {
	t.Helper()
	u := &unstructured.Unstructured{}
	Check(t, yaml.Unmarshal(fmt.Appendf(nil, format, args...), &u.Object))
	return u
}

// Apply stores an object.
func (a *API) Apply(
	t *testing.T, resource schema.GroupVersionResource, u *unstructured.Unstructured,
) *unstructured.Unstructured {
	t.Helper()
	return Must(a.Dynamic.Resource(resource).Namespace(u.GetNamespace()).Apply(t.Context(), u.GetName(), u,
		metav1.ApplyOptions{FieldManager: "test", Force: true}))(t)
}

// Populate creates a namespace with n ConfigMaps.
func (a *API) Populate(t *testing.T, name string, n int) {
	t.Helper()
	a.Apply(t, Namespaces, Parse(t, `{apiVersion: v1, kind: Namespace, metadata: {name: %s}}`, name))
	for i := range n {
		a.Apply(t, ConfigMaps, Parse(t, `{apiVersion: v1, kind: ConfigMap, metadata: {name: c%d, namespace: %s}}`, i, name))
	}
}

// InstallCRD defines a resource like Widgets, and waits until it is served.
func (a *API) InstallCRD(t *testing.T, plural, kind string, selectable ...string) {
	t.Helper()
	fields := make([]string, len(selectable))
	for i, path := range selectable {
		fields[i] = "{jsonPath: " + path + "}"
	}
	a.Apply(t, CRDs, Parse(t, `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %s.test.example.com}
spec:
  group: test.example.com
  scope: Namespaced
  names: {plural: %[1]s, kind: %s}
  versions:
  - name: v1
    served: true
    storage: true
    subresources: {status: {}}
    selectableFields: [%s]
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec: {type: object, properties: {color: {type: string}, max-size: {type: integer}}}
`, plural, kind, strings.Join(fields, ", ")))
	Eventually(t, func() error {
		_, err := a.Dynamic.Resource(Widgets.GroupVersion().WithResource(plural)).List(t.Context(), metav1.ListOptions{})
		return err
	})
}
