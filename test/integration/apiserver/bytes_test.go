package apiserver

import (
	"bufio"
	"bytes"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/fxamacker/cbor/v2"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// convert is a webhook that notes the version in each object's spec.
func convert(w http.ResponseWriter, req *http.Request) {
	var review apiextensionsv1.ConversionReview
	if err := json.NewDecoder(req.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	review.Response = &apiextensionsv1.ConversionResponse{
		UID: review.Request.UID, Result: metav1.Status{Status: metav1.StatusSuccess},
	}
	for _, raw := range review.Request.Objects {
		obj := &unstructured.Unstructured{}
		if obj.UnmarshalJSON(raw.Raw) == nil &&
			unstructured.SetNestedField(obj.Object, review.Request.DesiredAPIVersion, "spec", "convertedTo") == nil {
			obj.SetAPIVersion(review.Request.DesiredAPIVersion)
			review.Response.ConvertedObjects = append(review.Response.ConvertedObjects, runtime.RawExtension{Object: obj})
		}
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(review) // The server reports a broken answer.
}

// installVersions installs a CRD with the versions v1, which is stored, and v2.
func (a *api) installVersions(t *testing.T, plural, kind, conversion string) (versions []schema.GroupVersionResource) {
	const version = `served: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}`
	a.Apply(t, CRDs,
		Parse(t, `{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: %s.test.example.com},
  spec: {group: test.example.com, scope: Namespaced, names: {plural: %[1]s, kind: %s}, conversion: %s,
    versions: [{name: v1, storage: true, %s}, {name: v2, storage: false, %[4]s}]}}`, plural, kind, conversion, version))
	for _, name := range []string{"v1", "v2"} {
		versions = append(versions, schema.GroupVersionResource{Group: Widgets.Group, Version: name, Resource: plural})
		a.awaitServed(t, request{resource: versions[len(versions)-1]})
	}
	return versions
}

// awkward is JSON that an encoder could get wrong.
const awkward = `{"<&>":"a \"b\" \\ \n\t\u0001\u007f \u00e9\u2028\ud83d\ude00",` +
	`"numbers":[0,-1,9007199254740993,0.1,1e21,1e-7],"empty":[[],{},"",false],"Z":1,"z":2}`

// The server that scans has ShardedResponseEncoding off too, so upstream's code encodes and compresses there.
func TestShardedBytesAreUpstreams(t *testing.T) {
	ours, upstream := shared(t, "index"), shared(t, "scan")
	ours.namespace(t, "bytes", 0)
	webhook := httptest.NewTLSServer(http.HandlerFunc(convert))
	defer webhook.Close()
	authority := base64.StdEncoding.EncodeToString(
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: webhook.Certificate().Raw}))
	plain := ours.installVersions(t, "plains", "Plain", `{strategy: None}`)
	hooked := ours.installVersions(t, "hookeds", "Hooked",
		fmt.Sprintf(`{strategy: Webhook, webhook: {conversionReviewVersions: [v1], clientConfig: {url: %q, caBundle: %s}}}`,
			webhook.URL, authority))
	defer ours.fetch(t, http.MethodDelete,
		"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/hookeds.test.example.com")
	services := schema.GroupVersionResource{Version: "v1", Resource: "services"} // They are changed as they are read.

	record := func(kind string) func(int) *unstructured.Unstructured {
		return func(i int) *unstructured.Unstructured {
			u := Parse(t, `{apiVersion: test.example.com/v1, kind: %s}`, kind)
			u.Object["spec"] = map[string]any{"record": workload.Record(i), "awkward": json.RawMessage(awkward)}
			return u
		}
	}
	for _, tc := range []struct {
		versions []schema.GroupVersionResource
		object   func(i int) *unstructured.Unstructured
	}{
		{plain, record("Plain")},
		{hooked, record("Hooked")},
		{[]schema.GroupVersionResource{Pods}, func(i int) *unstructured.Unstructured {
			return &unstructured.Unstructured{
				Object: Must(runtime.DefaultUnstructuredConverter.ToUnstructured(workload.Pod(i)))(t),
			}
		}},
		{[]schema.GroupVersionResource{services}, func(int) *unstructured.Unstructured {
			return Parse(t, `{apiVersion: v1, kind: Service, spec: {clusterIP: None}}`)
		}},
	} {
		for _, resource := range tc.versions {
			upstream.awaitServed(t, request{resource: resource})
		}
		client := ours.Dynamic.Resource(tc.versions[0]).Namespace("bytes")
		from := ours.list(t, request{resource: tc.versions[0]}).ResourceVersion
		const objects = 70 // Their list is above the size at which it is compressed, for all but services.
		for i := range objects {
			u := tc.object(i)
			u.SetName(fmt.Sprint("o", i))
			u.SetNamespace("bytes")
			Must(client.Create(t.Context(), u, metav1.CreateOptions{}))(t)
		}
		Check(t, client.Delete(t.Context(), "o0", *metav1.NewDeleteOptions(0)))
		last := Must(client.Patch(t.Context(), "o1", types.MergePatchType, []byte(`{"metadata":{"labels":{"last":"yes"}}}`),
			metav1.PatchOptions{}))(t)
		for _, resource := range tc.versions {
			r := request{resource: resource, namespace: "bytes"}.with("shardSelector", wholeLine)
			before := ours.do(t, r.with("resourceVersion", last.GetResourceVersion(), "resourceVersionMatch", "Exact"))
			compareLists(t, ours, upstream,
				r.with("resourceVersion", last.GetResourceVersion(), "resourceVersionMatch", "Exact"))
			compareWatches(t, ours, upstream, r.with(watchList...), objects-1)
			compareWatches(t, ours, upstream, r.with("resourceVersion", from), objects+2)
			if after := ours.do(t, r.with("resourceVersion", last.GetResourceVersion(),
				"resourceVersionMatch", "Exact")); !bytes.Equal(before.body, after.body) {
				t.Errorf("serving %v changed the objects in the cache", resource)
			}
		}
	}
}

// Only reads of all namespaces have their encodings kept, and the third is the first to use them.
func TestRepeatedReadsFollowEveryChange(t *testing.T) {
	ours, upstream := shared(t, "index"), shared(t, "scan")
	ours.namespace(t, "repeated", 0)
	versions := ours.installVersions(t, "repeats", "Repeat", `{strategy: None}`)
	client := ours.Dynamic.Resource(versions[0]).Namespace("repeated")
	create := func(name, colour string) *unstructured.Unstructured {
		return Must(client.Create(t.Context(), Parse(t,
			`{apiVersion: test.example.com/v1, kind: Repeat, metadata: {name: %s}, spec: {colour: %s}}`, name, colour),
			metav1.CreateOptions{}))(t)
	}
	create("a", "red")
	revisions := []string{create("b", "red").GetResourceVersion()}
	compare := func() {
		for _, resource := range slices.Repeat(versions, 3) {
			upstream.awaitServed(t, request{resource: resource})
			r := request{resource: resource}.with("shardSelector", wholeLine)
			for _, revision := range revisions {
				exact := r.with("resourceVersion", revision, "resourceVersionMatch", "Exact")
				got, want := ours.do(t, exact), upstream.do(t, exact)
				if got.code != http.StatusOK || !bytes.Equal(got.body, want.body) {
					t.Errorf("%s:\n got %s\nwant %s", exact.uri(), got.body, want.body)
				}
			}
			r = r.with(watchList...)
			if got, want := ours.firstEvents(t, r, asJSON, 2), upstream.firstEvents(t, r, asJSON, 2); !bytes.Equal(got, want) {
				t.Errorf("%s:\n got %s\nwant %s", r.uri(), got, want)
			}
		}
	}
	compare()
	revisions = append(revisions, Must(client.Patch(t.Context(), "a", types.MergePatchType,
		[]byte(`{"spec":{"colour":"blue"}}`), metav1.PatchOptions{}))(t).GetResourceVersion())
	compare()
	Check(t, client.Delete(t.Context(), "b", metav1.DeleteOptions{}))
	revisions = append(revisions, create("b", "green").GetResourceVersion())
	compare()
}

const (
	asJSON     = "application/json"
	asCBOR     = "application/cbor"
	asProtobuf = "application/vnd.kubernetes.protobuf"
	asTable    = ";as=Table;g=meta.k8s.io;v=v1"
)

func compareLists(t *testing.T, ours, upstream *api, r request) {
	for _, accept := range []string{
		asJSON, asJSON + ";pretty=1", "application/yaml", asCBOR, asProtobuf, asJSON + asTable,
		asJSON + ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
		asProtobuf + ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
	} {
		for _, r := range []request{
			r.with("includeObject", "Object"), r.with("limit", "3"), r.with("labelSelector", "none"),
		} {
			// A Table shows ages, which can change between two requests.
			Eventually(t, func() error {
				got, want := ours.fetch(t, http.MethodGet, r.uri(), "Accept", accept), upstream.fetch(t, http.MethodGet, r.uri(),
					"Accept", accept)
				if accept == asCBOR && got.code == http.StatusOK && want.code == http.StatusOK {
					got.body, want.body = firstCBOR(t, bytes.NewReader(got.body), 1), firstCBOR(t, bytes.NewReader(want.body), 1)
				}
				same := got.code == want.code && got.compressed == want.compressed &&
					got.header.Get("Content-Type") == want.header.Get("Content-Type")
				if !same || !bytes.Equal(got.body, want.body) {
					return fmt.Errorf("%s as %s:\n got %d %v %.300q\nwant %d %v %.300q",
						r.uri(), accept, got.code, got.compressed, got.body, want.code, want.compressed, want.body)
				}
				return nil
			})
		}
	}
}

// firstCBOR returns a stream's first n items with their maps sorted, since upstream writes maps in any order.
func firstCBOR(t *testing.T, stream io.Reader, n int) (sorted []byte) {
	decoder := Must(cbor.DecOptions{MapKeyByteString: cbor.MapKeyByteStringAllowed}.DecMode())(t).NewDecoder(stream)
	encoding := Must(cbor.CanonicalEncOptions().EncMode())(t)
	for range n {
		var item any
		Check(t, decoder.Decode(&item))
		sorted = append(sorted, Must(encoding.Marshal(item))(t)...)
	}
	return sorted
}

// firstEvents returns the bytes of a watch's first n events.
func (a *api) firstEvents(t *testing.T, r request, accept string, n int) (events []byte) {
	//nolint:bodyclose // It is closed below.
	resp := Must(a.open(t.Context(), http.MethodGet, r.with("watch", "true").uri(),
		"Accept", accept))(t)
	defer resp.Body.Close()
	body := bufio.NewReaderSize(resp.Body, 1<<20)
	if accept == asCBOR {
		return fmt.Appendln(firstCBOR(t, body, n), resp.StatusCode, resp.Header.Get("Content-Type"))
	}
	for range n {
		if strings.HasPrefix(accept, asJSON) {
			events = append(events, Must(body.ReadBytes('\n'))(t)...)
			continue
		}
		length := Must(body.Peek(4))(t)
		frame := Must(body.Peek(4 + int(length[1])<<16 + int(length[2])<<8 + int(length[3])))(t)
		events = append(events, frame...)
		Must(body.Discard(len(frame)))(t)
	}
	return fmt.Appendln(events, resp.StatusCode, resp.Uncompressed, resp.Header.Get("Content-Type"))
}

func compareWatches(t *testing.T, ours, upstream *api, r request, n int) {
	const asMetadata = ";as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
	accepts := []string{asJSON, asCBOR, asJSON + asTable, asJSON + asMetadata, asProtobuf + asMetadata}
	if r.resource.Group == "" {
		accepts = append(accepts, asProtobuf)
	}
	r = r.with("includeObject", "Object")
	for _, accept := range accepts {
		Eventually(t, func() error {
			if got, want := ours.firstEvents(t, r, accept, n), upstream.firstEvents(t, r, accept, n); !bytes.Equal(got, want) {
				return fmt.Errorf("%s as %s:\n got %.600q\nwant %.600q", r.uri(), accept, got, want)
			}
			return nil
		})
	}
}
