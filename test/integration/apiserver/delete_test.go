package apiserver

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"sync/atomic"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// An unset shell variable gives such a query.
func TestDeletionWithAnEmptySelectorIsRefused(t *testing.T) {
	r := shared(t, "index").namespace(t, "empty-selector", 3)
	for _, source := range []string{"index", "off"} {
		for _, query := range []string{"shardSelector=", "shardSelector", "shardSelector=&shardSelector="} {
			resp := shared(t, source).fetch(t, http.MethodDelete, r.uri()+query)
			if resp.code != http.StatusBadRequest || !bytes.Contains(resp.body, []byte("shardSelector is empty")) {
				t.Errorf("%s on %s: %d %.200s", query, source, resp.code, resp.body)
			}
		}
	}
	if left := shared(t, "index").list(t, r).Items; len(left) != 3 {
		t.Errorf("%d of 3 objects are left", len(left))
	}
}

func TestShardedDeletionReachesOnlyAnAggregatedAPIThatAdvertisesIt(t *testing.T) {
	var deletions atomic.Int32
	var brokenDiscovery atomic.Bool
	backend := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch {
		case req.Method == http.MethodDelete:
			deletions.Add(1)
			fmt.Fprint(w, `{"kind": "Status", "apiVersion": "v1", "status": "Success"}`)
		case req.URL.Path == "/apis/far.example.com/v1" && !brokenDiscovery.Load():
			fmt.Fprint(w, `{"kind": "APIResourceList", "groupVersion": "far.example.com/v1", "resources": [
				{"name": "plains", "kind": "Plain", "namespaced": true, "verbs": ["deletecollection"]},
				{"name": "shards", "kind": "Shard", "namespaced": true, "verbs": ["deletecollection"],
				 "sharding": {"keys": ["object.metadata.uid"], "hashes": ["fnv1a"]}}]}`)
		default:
			http.NotFound(w, req)
		}
	}))
	defer backend.Close()
	a := connect(t, Server(t, Cluster(t)))
	a.Apply(t, schema.GroupVersionResource{Version: "v1", Resource: "services"}, Parse(t, `{apiVersion: v1, kind: Service,
  metadata: {name: far, namespace: default}, spec: {type: ExternalName, externalName: localhost}}`))
	a.Apply(t, schema.GroupVersionResource{Group: "apiregistration.k8s.io", Version: "v1", Resource: "apiservices"},
		Parse(t, `{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1.far.example.com},
  spec: {group: far.example.com, version: v1, groupPriorityMinimum: 100, versionPriority: 100,
    insecureSkipTLSVerify: true, service: {namespace: default, name: far, port: %s}}}`,
			Must(url.Parse(backend.URL))(t).Port()))
	remove := func(resource string, query ...string) response {
		return a.do(t, request{
			method: http.MethodDelete, namespace: "default", query: query,
			resource: schema.GroupVersionResource{Group: "far.example.com", Version: "v1", Resource: resource},
		})
	}
	// The control: with no selector the request is passed on.
	Eventually(t, func() error {
		if resp := remove("plains"); resp.code != http.StatusOK {
			return fmt.Errorf("the aggregated API is not served: %s", resp.body)
		}
		return nil
	})

	for _, tc := range []struct {
		resource, selector string
		broken             bool
		refusal            string
	}{
		{resource: "shards", selector: lowerHalf},
		{resource: "shards", refusal: "shardSelector is empty"},
		{resource: "plains", selector: lowerHalf, refusal: "does not advertise sharding for plains"},
		{resource: "unlisted", selector: lowerHalf, refusal: "does not advertise sharding for unlisted"},
		{resource: "shards", selector: lowerHalf, broken: true, refusal: "nothing was deleted"},
	} {
		deletions.Store(0)
		brokenDiscovery.Store(tc.broken)
		wantCode, wantDeletions := http.StatusOK, int32(1)
		if tc.refusal != "" {
			wantCode, wantDeletions = http.StatusBadRequest, 0
		}
		resp := remove(tc.resource, "shardSelector", tc.selector)
		if resp.code != wantCode || deletions.Load() != wantDeletions || !bytes.Contains(resp.body, []byte(tc.refusal)) {
			t.Errorf("%+v: %d deletions were passed on; %d %.300s", tc, deletions.Load(), resp.code, resp.body)
		}
	}
}
