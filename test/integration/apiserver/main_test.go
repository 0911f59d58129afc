// Package apiserver tests the patched kube-apiserver over the wire, on real etcd.
package apiserver

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

const (
	lowerHalf = "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')"
	upperHalf = "shardRange(object.metadata.uid, '0x8000000000000000', '0x10000000000000000')"
	wholeLine = "shardRange(object.metadata.uid, '0x0000000000000000', '0x10000000000000000')"
)

var servers Kinds

func TestMain(m *testing.M) { os.Exit(Main(m, &servers.Cluster)) }

// sources names the three ways of serving a shard, which must give the same answers.
var sources = []string{"index", "scan", "etcd"}

// shared returns a server on the shared etcd, starting it on first use.
func shared(t *testing.T, source string) *api {
	t.Helper()
	return connect(t, servers.Get(t, source).Server)
}

// api speaks plain HTTP, so that tests see status codes, headers and bodies as they are sent.
type api struct {
	*API
	http *http.Client
}

func connect(t *testing.T, server *controlplane.Server) *api {
	t.Helper()
	return &api{NewAPI(t, server), Must(rest.HTTPClientFor(server.Config()))(t)}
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
		resp = a.do(t, r)
		if resp.code == http.StatusTooManyRequests {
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
	//nolint:bodyclose // The context closes it.
	resp, err := a.open(ctx, http.MethodGet, r.with("watch", "true").uri(),
		r.headers...)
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

var watchList = []string{
	"sendInitialEvents", "true", "allowWatchBookmarks", "true", "resourceVersionMatch", "NotOlderThan",
}

// namespace creates a namespace with n ConfigMaps.
func (a *api) namespace(t *testing.T, name string, n int) request {
	t.Helper()
	a.Populate(t, name, n)
	return request{resource: ConfigMaps, namespace: name}
}

func (a *api) installCRD(t *testing.T, plural, kind string, selectable ...string) request {
	t.Helper()
	a.InstallCRD(t, plural, kind, selectable...)
	return request{resource: Widgets.GroupVersion().WithResource(plural)}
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
