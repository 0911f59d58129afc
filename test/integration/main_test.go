// Package integration tests the patched kube-apiserver over the wire, on real etcd.
package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/kubeshard/kubeshard/test/internal/controlplane"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

const (
	lowerHalf = "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')"
	upperHalf = "shardRange(object.metadata.uid, '0x8000000000000000', '0x10000000000000000')"
	wholeLine = "shardRange(object.metadata.uid, '0x0000000000000000', '0x10000000000000000')"
)

var (
	pods       = schema.GroupVersionResource{Version: "v1", Resource: "pods"}
	configMaps = schema.GroupVersionResource{Version: "v1", Resource: "configmaps"}
	namespaces = schema.GroupVersionResource{Version: "v1", Resource: "namespaces"}
	crds       = schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}
	widgets    = schema.GroupVersionResource{Group: "test.example.com", Version: "v1", Resource: "widgets"}
)

var (
	sharedCluster *controlplane.Cluster
	sharedAPIs    = map[string]*api{}
)

func TestMain(m *testing.M) { os.Exit(Main(m, &sharedCluster)) }

// sources names the three ways of serving a shard, which must give the same answers.
var sources = []string{"index", "scan", "etcd"}

// shared returns a server on the shared etcd, starting it on first use.
func shared(t *testing.T, source string) *api {
	t.Helper()
	if sharedAPIs[source] == nil {
		flags := map[string][]string{
			"scan": {"--feature-gates=ShardedWatchCacheIndex=false"},
			"etcd": {"--watch-cache=false"},
			"off":  {controlplane.GateOff},
		}[source]
		options := controlplane.ServerOptions{Binary: Binary("kube-apiserver"), Flags: append(flags, "--feature-gates=CBORServingAndStorage=true")}
		if source == "stock" {
			if !*withTools {
				t.Skip("needs -tools")
			}
			options.Binary += "-stock"
		}
		a := connect(t, Must(sharedCluster.StartServer(t.Context(), options))(t))
		a.installCRD(t, "widgets", "Widget", ".spec.color")
		sharedAPIs[source] = a
	}
	return sharedAPIs[source]
}

// api speaks plain HTTP, so that tests see status codes, headers and bodies as they are sent.
type api struct {
	*controlplane.Server
	http    *http.Client
	dynamic *dynamic.DynamicClient
}

func connect(t *testing.T, server *controlplane.Server) *api {
	t.Helper()
	config := server.Config()
	config.WarningHandler = rest.NoWarnings{}
	return &api{Server: server, http: Must(rest.HTTPClientFor(config))(t), dynamic: Must(dynamic.NewForConfig(config))(t)}
}

// request is a call on a collection. headers and query alternate names and values.
type request struct {
	method    string
	resource  schema.GroupVersionResource
	namespace string
	query     []string
	headers   []string
}

func (r request) with(query ...string) request {
	r.query = append(r.query[:len(r.query):len(r.query)], query...)
	return r
}

func (r request) uri() string {
	path := "/apis/" + r.resource.GroupVersion().String()
	if r.resource.Group == "" {
		path = "/api/v1"
	}
	if r.namespace != "" {
		path += "/namespaces/" + r.namespace
	}
	values := url.Values{}
	for i := 0; i < len(r.query); i += 2 {
		values.Set(r.query[i], r.query[i+1])
	}
	return path + "/" + r.resource.Resource + "?" + values.Encode()
}

func (a *api) open(ctx context.Context, method, uri string, headers ...string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, "https://"+a.Address()+uri, nil)
	if err != nil {
		return nil, err
	}
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	return a.http.Do(req)
}

type response struct {
	code   int
	header http.Header
	body   []byte
	// compressed is set if the body came in gzip.
	compressed bool
}

func (a *api) fetch(t *testing.T, method, uri string, headers ...string) response {
	t.Helper()
	resp, err := a.open(t.Context(), method, uri, headers...)
	Check(t, err)
	defer resp.Body.Close()
	return response{resp.StatusCode, resp.Header, Must(io.ReadAll(resp.Body))(t), resp.Uncompressed}
}

func (a *api) do(t *testing.T, r request) response {
	t.Helper()
	return a.fetch(t, r.method, r.uri(), r.headers...)
}

// object holds what the tests read of any object.
type object struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct{ NodeName, Color string }
}

type objectList struct {
	metav1.ListMeta `json:"metadata"`
	Items           []object
}

func (l objectList) proof() string {
	if l.ShardInfo == nil {
		return ""
	}
	return l.ShardInfo.Selector
}

func (a *api) list(t *testing.T, r request) (list objectList) {
	t.Helper()
	var resp response
	Eventually(t, func() error {
		if resp = a.do(t, r); resp.code == http.StatusTooManyRequests {
			return fmt.Errorf("the cache is not ready: %s", resp.body)
		}
		return nil
	})
	if resp.code != http.StatusOK {
		t.Fatalf("%s: %d %s", r.uri(), resp.code, resp.body)
	}
	Check(t, json.Unmarshal(resp.body, &list))
	return list
}

type event struct {
	Type   string
	Object object
}

type stream struct {
	header  http.Header
	decoder *json.Decoder
	stop    func()
}

func (a *api) watch(t *testing.T, r request) *stream {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	resp, err := a.open(ctx, http.MethodGet, r.with("watch", "true").uri(), r.headers...) //nolint:bodyclose // The context closes it.
	if err != nil || resp.StatusCode != http.StatusOK {
		cancel()
		t.Fatalf("watch %s: %v %v", r.uri(), resp, err)
	}
	return &stream{header: resp.Header, decoder: json.NewDecoder(resp.Body), stop: cancel}
}

func (s *stream) next() (e event, err error) {
	err = s.decoder.Decode(&e)
	return e, err
}

var watchList = []string{"sendInitialEvents", "true", "allowWatchBookmarks", "true", "resourceVersionMatch", "NotOlderThan"}

func parse(t *testing.T, format string, args ...any) *unstructured.Unstructured {
	t.Helper()
	u := &unstructured.Unstructured{}
	Check(t, yaml.Unmarshal(fmt.Appendf(nil, format, args...), &u.Object))
	return u
}

func (a *api) apply(t *testing.T, resource schema.GroupVersionResource, u *unstructured.Unstructured) *unstructured.Unstructured {
	t.Helper()
	return Must(a.dynamic.Resource(resource).Namespace(u.GetNamespace()).Apply(t.Context(), u.GetName(), u, metav1.ApplyOptions{FieldManager: "test", Force: true}))(t)
}

// namespace creates a namespace with n ConfigMaps.
func (a *api) namespace(t *testing.T, name string, n int) request {
	t.Helper()
	a.apply(t, namespaces, parse(t, `{apiVersion: v1, kind: Namespace, metadata: {name: %s}}`, name))
	for i := range n {
		a.apply(t, configMaps, parse(t, `{apiVersion: v1, kind: ConfigMap, metadata: {name: c%d, namespace: %s}}`, i, name))
	}
	return request{resource: configMaps, namespace: name}
}

func (a *api) installCRD(t *testing.T, plural, kind string, selectable ...string) request {
	t.Helper()
	fields := make([]string, len(selectable))
	for i, path := range selectable {
		fields[i] = "{jsonPath: " + path + "}"
	}
	a.apply(t, crds, parse(t, `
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
	r := request{resource: widgets.GroupVersion().WithResource(plural)}
	a.awaitServed(t, r)
	return r
}

func (a *api) awaitServed(t *testing.T, r request) {
	t.Helper()
	Eventually(t, func() error {
		if resp := a.do(t, r); resp.code != http.StatusOK {
			return fmt.Errorf("%s are not served: %s", r.resource.Resource, resp.body)
		}
		return nil
	})
}

func (a *api) metric(t *testing.T, name string, labels ...string) float64 {
	t.Helper()
	return Must(a.Metrics(t.Context()))(t).Sum(name, labels...)
}

func (a *api) waitForMetric(t *testing.T, want float64, name string, labels ...string) {
	t.Helper()
	Eventually(t, func() error {
		if got := a.metric(t, name, labels...); got != want {
			return fmt.Errorf("%s%v = %v, want %v", name, labels, got, want)
		}
		return nil
	})
}
