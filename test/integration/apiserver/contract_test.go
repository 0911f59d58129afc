package apiserver

import (
	"bytes"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/net/websocket"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

const proofHeader = "X-Kubernetes-Shard-Selector"

func TestBadSelectorsGet400(t *testing.T) {
	a := shared(t, "index")
	builtIn := a.namespace(t, "bad", 3)
	for selector, cause := range map[string]string{
		"junk":                      "expected shardRange",
		" ":                         "blank",
		"nonsense." + lowerHalf:     "expected shardRange",
		lowerHalf + "." + upperHalf: "or the end of the selector",
		lowerHalf + " || shardRange(owner.uid, '0x0', '0x8000000000000000')": "one key",
		"shardRange(owner.uid, '0x8000000000000000', '0x8000000000000000')":  "less than its end",
		"shardRange(owner.uid, '0x0', '0x8')":                                "'0x0000000000000008' or '0x8000000000000000'",
		"shardRange(object.spec.nodeName, '0x0', '0x8000000000000000')":      "this resource has no key",
		strings.Repeat(lowerHalf+"||", 256) + lowerHalf:                      "more than 256 ranges",
		"[" + strings.Repeat("1,", 49000) + "]." + lowerHalf:                 "the limit is 32768",
	} {
		for _, r := range []request{builtIn, {resource: Widgets, namespace: "bad"}} {
			r = r.with("shardSelector", selector)
			remove := r
			remove.method = http.MethodDelete
			for _, r := range []request{r, r.with("watch", "true"), remove} {
				if resp := a.do(t, r); resp.code != http.StatusBadRequest || !bytes.Contains(resp.body, []byte(cause)) {
					t.Errorf("%s %.120s: %d %s, want 400 and %q", r.method, r.uri(), resp.code, resp.body, cause)
				}
			}
		}
	}
	if left := a.list(t, builtIn).Items; len(left) != 3 {
		t.Errorf("%d of 3 objects are left", len(left))
	}
}

func TestProofInEveryForm(t *testing.T) {
	const (
		sent      = `( shardRange(namespacedName(owner),"0x0","0xFFFFFFFFFFFFFFFF","xxh64") )`
		canonical = "shardRange(namespacedName(owner), '0x0000000000000000', '0xffffffffffffffff', 'xxh64')"
	)
	shared(t, "index").namespace(t, "proof", 2)
	shared(t, "index").Apply(t, Widgets,
		Parse(t, `{apiVersion: test.example.com/v1, kind: Widget, metadata: {name: w, namespace: proof}}`))
	for _, source := range sources {
		for _, resource := range []schema.GroupVersionResource{ConfigMaps, Widgets} {
			a, r := shared(t, source), request{resource: resource, namespace: "proof"}.with("shardSelector", sent)
			for _, encoding := range []string{
				"application/json", "application/yaml", "application/cbor", "application/vnd.kubernetes.protobuf",
			} {
				for _, as := range []string{
					"", ";as=Table;g=meta.k8s.io;v=v1", ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
					";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1beta1",
				} {
					binary := strings.HasSuffix(encoding, "protobuf") || strings.HasSuffix(encoding, "cbor")
					if binary && strings.Contains(as, "Table") ||
						strings.HasSuffix(encoding, "protobuf") && as == "" && resource == Widgets {
						continue // Upstream does not serve these.
					}
					for _, r := range []request{r, r.with("limit", "1"), r.with("fieldSelector", "metadata.name=absent")} {
						resp := a.fetch(t, http.MethodGet, r.uri(), "Accept", encoding+as)
						if text := strings.Join(strings.Fields(string(resp.body)), " "); resp.code != http.StatusOK ||
							!strings.Contains(text, canonical) {
							t.Errorf("%s from %s as %s: %d %q", r.uri(), source, encoding+as, resp.code, resp.body)
						}
					}
				}
			}
			for _, accept := range []string{"application/json", "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"} {
				r.headers = []string{"Accept", accept}
				s := a.watch(t, r.with(watchList...))
				e := Must(s.next())(t)
				for e.Type != "BOOKMARK" {
					e = Must(s.next())(t)
				}
				if s.header.Get(proofHeader) != canonical || e.Object.Annotations["k8s.io/shard-selector"] != canonical ||
					e.Object.Annotations["k8s.io/initial-events-end"] != "true" {
					t.Errorf("watch of %s from %s: header %q, bookmark %v",
						resource.Resource, source, s.header.Get(proofHeader), e.Object.Annotations)
				}
				s.stop()
			}
		}
	}
}

func TestProofOnAWebSocket(t *testing.T) {
	a := shared(t, "index")
	config := a.Config()
	config.NextProtos = []string{"http/1.1"}
	uri := a.namespace(t, "socket", 1).with("shardSelector", wholeLine, "watch", "true").uri()
	upgrader := &api{API: a.API, http: Must(rest.HTTPClientFor(config))(t)}
	resp, err := upgrader.open(t.Context(), http.MethodGet, uri, "Connection", "Upgrade", "Upgrade", "websocket",
		"Sec-WebSocket-Version", "13", "Sec-WebSocket-Key", "MDEyMzQ1Njc4OWFiY2RlZg==", "Origin", "https://localhost")
	Check(t, err)
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusSwitchingProtocols || resp.Header.Get(proofHeader) != wholeLine {
		t.Errorf("the handshake is %d %v", resp.StatusCode, resp.Header)
	}
	socketConfig := Must(websocket.NewConfig("wss://"+a.Address()+uri, "https://localhost"))(t)
	socketConfig.TlsConfig = Must(rest.TLSConfigFor(config))(t)
	socket := Must(socketConfig.DialContext(t.Context()))(t)
	defer socket.Close()
	var e event
	if err := websocket.JSON.Receive(socket, &e); err != nil || e.Object.Name != "c0" {
		t.Errorf("the first event is %v, %v", e, err)
	}
}

func TestUnshardedRequestsCarryNoProof(t *testing.T) {
	a := shared(t, "index")
	r := a.namespace(t, "plain", 0)
	s := a.watch(t, r.with(watchList...))
	if e := Must(s.next())(t); a.list(t, r).ShardInfo != nil || s.header.Get(proofHeader) != "" ||
		len(e.Object.Annotations) != 1 {
		t.Errorf("found a proof: header %v, bookmark %v", s.header, e)
	}
}

func TestBookmarksReachAnIdleShard(t *testing.T) {
	const nothing = "shardRange(object.metadata.uid, '0x0000000000000000', '0x0000000000000001')"
	a := shared(t, "index")
	r := a.namespace(t, "idle", 0)
	// The server sends a bookmark two seconds before the timeout.
	s := a.watch(t, r.with("shardSelector", nothing, "allowWatchBookmarks", "true", "timeoutSeconds", "5",
		"resourceVersion", a.list(t, r).ResourceVersion))
	written := a.Apply(t, ConfigMaps,
		Parse(t, `{apiVersion: v1, kind: ConfigMap, metadata: {name: other, namespace: idle}}`))
	e := Must(s.next())(t)
	if e.Type != "BOOKMARK" || revision(e.Object.ResourceVersion) < revision(written.GetResourceVersion()) ||
		e.Object.Annotations["k8s.io/shard-selector"] != nothing {
		t.Errorf("got %v, want a bookmark at %s or later", e, written.GetResourceVersion())
	}
}

func TestDeleteCollectionKeepsOtherShards(t *testing.T) {
	for _, source := range sources {
		a := shared(t, source)
		r := a.namespace(t, "delete-"+source, 20)
		kept := a.list(t, r.with("shardSelector", upperHalf)).Items
		remove := r.with("shardSelector", lowerHalf)
		remove.method = http.MethodDelete
		deleted := a.list(t, remove)
		if left := a.list(t, r).Items; fmt.Sprint(left) != fmt.Sprint(kept) || len(deleted.Items)+len(kept) != 20 ||
			deleted.proof() != lowerHalf {
			t.Errorf("%s: deleted %d and left %d, want %d left", source, len(deleted.Items), len(left), len(kept))
		}
	}
}

func TestStorageThatCannotShardSaysSo(t *testing.T) {
	a := shared(t, "index")
	r := request{resource: schema.GroupVersionResource{Version: "v1", Resource: "componentstatuses"}}
	resp := a.do(t, r.with("shardSelector", lowerHalf))
	if resp.code != http.StatusOK || bytes.Contains(resp.body, []byte("shardInfo")) ||
		!strings.Contains(fmt.Sprint(resp.header["Warning"]), "cannot be sharded") {
		t.Errorf("got %d %v %s", resp.code, resp.header, resp.body)
	}
	if resp := a.do(t, r.with("shardSelector", "junk")); resp.code != http.StatusBadRequest {
		t.Errorf("junk got %d", resp.code)
	}
}

func TestNamespaceKeyOnAClusterScopedResourceWarns(t *testing.T) {
	a := shared(t, "index")
	// The empty string hashes into the upper half.
	r := request{resource: Namespaces}.with("shardSelector", strings.Replace(upperHalf, "uid", "namespace", 1))
	if warning := a.do(t, r).header.Get("Warning"); !strings.Contains(warning, "cluster-scoped") {
		t.Errorf("the warning is %q", warning)
	}
	if got, want := len(a.list(t, r).Items), len(a.list(t, request{resource: Namespaces}).Items); got != want {
		t.Errorf("got %d of %d namespaces", got, want)
	}
}

func TestSelectorNeverWidensAccess(t *testing.T) {
	a := shared(t, "index")
	mine, theirs := a.namespace(t, "rbac", 4), a.namespace(t, "rbac-other", 4)
	rbac := schema.GroupVersion{Group: "rbac.authorization.k8s.io", Version: "v1"}
	grant := func(user, names string) []string {
		a.Apply(t, rbac.WithResource("roles"), Parse(t, `{apiVersion: %s, kind: Role, metadata: {name: %s, namespace: rbac},
  rules: [{apiGroups: [""], resources: [configmaps], verbs: [list, watch], resourceNames: [%s]}]}`, rbac, user, names))
		a.Apply(t, rbac.WithResource("rolebindings"),
			Parse(t, `{apiVersion: %s, kind: RoleBinding, metadata: {name: %s, namespace: rbac},
  roleRef: {kind: Role, name: %[2]s}, subjects: [{kind: User, name: %[2]s}]}`, rbac, user))
		return []string{"Impersonate-User", user}
	}
	wholeNamespace, oneName := grant("namespace-reader", ""), grant("name-reader", "c1")
	remove := mine
	remove.method = http.MethodDelete
	for _, tc := range []struct {
		user    []string
		request request
		want    int // objects, or -1 for a refusal
	}{
		{wholeNamespace, mine, 4},
		{oneName, mine.with("fieldSelector", "metadata.name=c1"), 1},
		{wholeNamespace, theirs, -1},
		{wholeNamespace, request{resource: ConfigMaps}, -1},
		{wholeNamespace, remove, -1},
		{oneName, mine, -1},
	} {
		for _, key := range metadataKeys {
			r := tc.request.with("shardSelector", strings.Replace(wholeLine, "object.metadata.uid", key, 1))
			r.headers = tc.user
			Eventually(t, func() error {
				if code := a.do(t, r).code; (code == http.StatusForbidden) != (tc.want < 0) {
					return fmt.Errorf("%v %s: %d", tc.user, r.uri(), code)
				}
				return nil
			})
			if tc.want < 0 {
				if code := a.do(t, r.with("watch", "true")).code; code != http.StatusForbidden {
					t.Errorf("%v watch %s: %d", tc.user, r.uri(), code)
				}
				continue
			}
			s, watched := a.watch(t, r.with(watchList...)), 0
			for Must(s.next())(t).Type != "BOOKMARK" {
				watched++
			}
			s.stop()
			if listed := len(a.list(t, r).Items); listed != tc.want || watched != tc.want {
				t.Errorf("%v %s: listed %d and watched %d, want %d", tc.user, r.uri(), listed, watched, tc.want)
			}
		}
	}
}

func TestGateOnOffOn(t *testing.T) {
	a := connect(t, Server(t, Cluster(t)))
	all := a.namespace(t, "gate", 20)
	r := all.with("shardSelector", lowerHalf)
	before := a.list(t, r).Items

	Check(t, a.Restart(t.Context(), controlplane.GateOff))
	if list := a.list(t, r); len(list.Items) != 20 || list.ShardInfo != nil {
		t.Errorf("gate off: %d objects, proof %q", len(list.Items), list.proof())
	}
	s := a.watch(t, r)
	for _, header := range []http.Header{a.do(t, r).header, a.do(t, all.with("shardSelector", "junk")).header, s.header} {
		if !strings.Contains(header.Get("Warning"), "feature gate is off") || header.Get(proofHeader) != "" {
			t.Errorf("gate off: the header is %v", header)
		}
	}
	s.stop()
	remove := r
	remove.method = http.MethodDelete
	if code, left := a.do(t, remove).code, len(a.list(t, all).Items); code != http.StatusBadRequest || left != 20 {
		t.Errorf("gate off: the delete got %d and left %d of 20", code, left)
	}
	a.installCRD(t, "widgets", "Widget")
	for resource, entry := range discover(t, a) {
		if entry.Sharding != nil {
			t.Errorf("gate off: %v is advertised", resource)
		}
	}

	Check(t, a.Restart(t.Context()))
	if after := a.list(t, r); fmt.Sprint(after.Items) != fmt.Sprint(before) ||
		after.proof() != lowerHalf || len(before) == 20 {
		t.Errorf("gate on again: %d objects, want %d; proof %q", len(after.Items), len(before), after.proof())
	}
}
