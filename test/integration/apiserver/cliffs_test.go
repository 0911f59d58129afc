package apiserver

import (
	"bytes"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var coreEvents = schema.GroupVersionResource{Version: "v1", Resource: "events"}

func TestPagesOfOneNamespaceByFieldSelector(t *testing.T) {
	// The objects are named c0 and so on, which sorts after the first namespace and before the second.
	for _, namespace := range []string{"a-pages", "z-pages"} {
		want := shared(t, "index").list(t, shared(t, "index").namespace(t, namespace, 12)).Items
		for _, source := range sources {
			r := request{resource: ConfigMaps}.with("fieldSelector", "metadata.namespace="+namespace,
				"limit", "5", "shardSelector", wholeLine)
			page := shared(t, source).list(t, r)
			got := page.Items
			for page.Continue != "" && len(got) <= len(want) {
				page = shared(t, source).list(t, r.with("continue", page.Continue))
				got = append(got, page.Items...)
			}
			if !slices.EqualFunc(got, want, func(a, b object) bool { return a.UID == b.UID }) {
				t.Errorf("%s from %s: listed %d of %d", namespace, source, len(got), len(want))
			}
		}
	}
}

func TestSelectorThatTheQueryWouldLoseIsRefused(t *testing.T) {
	r := shared(t, "index").namespace(t, "queries", 3)
	selector := "shardSelector=" + url.QueryEscape(lowerHalf)
	for _, source := range []string{"index", "off"} {
		for _, query := range []string{
			selector + ";", selector + "%", selector + "%zz", "limit=1;" + selector, "shardSelector=&" + selector,
			"shard%53elector=;",
		} {
			for _, call := range [][2]string{{http.MethodGet, ""}, {http.MethodGet, "watch=true&"}, {http.MethodDelete, ""}} {
				resp := shared(t, source).fetch(t, call[0], r.uri()+call[1]+query)
				if resp.code != http.StatusBadRequest || !bytes.Contains(resp.body, []byte("invalid shard selector")) {
					t.Errorf("%v %s on %s: %d %.200s", call, query, source, resp.code, resp.body)
				}
			}
		}
	}
	// What is wrong elsewhere in a query is upstream's to ignore.
	resp := shared(t, "index").fetch(t, http.MethodGet, r.uri()+"other=a;b&"+selector+"&"+selector)
	if left := shared(t, "index").list(t, r).Items; len(left) != 3 || !bytes.Contains(resp.body, []byte("shardInfo")) {
		t.Errorf("%d of 3 objects are left; %.200s", len(left), resp.body)
	}
}

func TestQuietShardWithNoWatchCacheResumesAfterACompaction(t *testing.T) {
	t.Parallel()
	a := connect(t, Server(t, Cluster(t), "--etcd-compaction-interval=2s"))
	// A starting server sometimes records an Event of its own, in the default namespace.
	all := request{resource: coreEvents, namespace: metav1.NamespacePublic}.with("allowWatchBookmarks", "true")
	r, from := all.with("shardSelector", lowerHalf), a.list(t, all).ResourceVersion
	unsharded := a.watch(t, all.with("resourceVersion", from, "timeoutSeconds", "5"))
	// This one must not hold back the bookmarks of the others.
	a.watch(t, r.with("resourceVersion", "1000000000"))
	follow := func(from string) event {
		return Must(a.watch(t, r.with("resourceVersion", from, "timeoutSeconds", "3")).next())(t)
	}
	position := from
	Eventually(t, func() error {
		bookmark := follow(position)
		if bookmark.Type != "BOOKMARK" || bookmark.Object.Annotations["k8s.io/shard-selector"] != lowerHalf {
			t.Fatalf("from %s: %+v", position, bookmark)
		}
		position = bookmark.Object.ResourceVersion
		if e := follow(from); e.Type != "ERROR" {
			return fmt.Errorf("the first revision has not been compacted: %+v", e)
		}
		return nil
	})
	if e := follow(position); e.Type != "BOOKMARK" {
		t.Errorf("from the last bookmark: %+v", e)
	}
	if e, err := unsharded.next(); err == nil {
		t.Errorf("an unsharded watch got what upstream would not send: %+v", e)
	}
}

func TestBriefWatchGetsABookmarkAfterWhatItMissed(t *testing.T) {
	r := shared(t, "index").namespace(t, "brief", 0).with("shardSelector", wholeLine)
	from := shared(t, "index").list(t, r).ResourceVersion
	shared(t, "index").namespace(t, "brief", 2)
	for _, source := range sources {
		present := shared(t, source).list(t, r).ResourceVersion
		brief := r.with("resourceVersion", from, "allowWatchBookmarks", "true", "timeoutSeconds", "2")
		for _, r := range []request{brief, brief.with("sendInitialEvents", "false", "resourceVersionMatch", "NotOlderThan")} {
			s := shared(t, source).watch(t, r)
			got := []event{Must(s.next())(t), Must(s.next())(t), Must(s.next())(t)}
			if got[1].Object.Name != "c1" || got[2].Type != "BOOKMARK" ||
				revision(got[2].Object.ResourceVersion) < revision(present) || len(got[2].Object.Annotations) != 1 {
				t.Errorf("%s, %v: got %+v, want two objects and a bookmark at %s", source, r.query, got, present)
			}
		}
	}
}

// Far behind, a watch skips whole runs of the history. The scan reads each event, as upstream does.
func TestWatchFarBehindMissesNothing(t *testing.T) {
	a := shared(t, "index")
	// A watch of one namespace skips runs only if that has an index, and so enough objects.
	r := a.namespace(t, "behind", 60)
	from := shared(t, "scan").list(t, r).ResourceVersion
	for i := range 300 {
		a.Apply(t, ConfigMaps, Parse(t,
			`{apiVersion: v1, kind: ConfigMap, metadata: {name: c%d, namespace: behind, labels: {team: t%d}}}`, i%20, i%23))
		if i%17 == 0 {
			a.fetch(t, http.MethodDelete, fmt.Sprintf("/api/v1/namespaces/behind/configmaps/c%d", i%20))
		}
	}
	for _, key := range []string{"object.metadata.labels['team']", "object.metadata.uid"} {
		for _, ranges := range [][][2]uint64{{{0, 1 << 62}}, {{1 << 62, 1 << 63}, {3 << 62, 1<<64 - 1}}} {
			var got [2][]string
			for i, source := range []string{"index", "scan"} {
				r := r.with("shardSelector", shard{key, "xxh64", ranges}.String())
				shared(t, source).list(t, r) // Its cache has every write then.
				s := shared(t, source).watch(t,
					r.with("resourceVersion", from, "allowWatchBookmarks", "true", "timeoutSeconds", "2"))
				for e := Must(s.next())(t); e.Type != "BOOKMARK"; e = Must(s.next())(t) {
					got[i] = append(got[i], e.Type+e.Object.Name+e.Object.ResourceVersion)
				}
			}
			if len(got[0]) == 0 || !slices.Equal(got[0], got[1]) {
				t.Errorf("by %s:\n got %v\nwant %v", key, got[0], got[1])
			}
		}
	}
}

func TestDiscoverySaysWhatIsIndexed(t *testing.T) {
	for _, source := range sources {
		entries := discover(t, shared(t, source))
		for resource, want := range map[schema.GroupVersionResource]bool{
			Pods: source == "index", Widgets: source == "index", coreEvents: false,
		} {
			if got := entries[resource].Sharding; got == nil || got.Indexed != want {
				t.Errorf("%s on %s: %+v", resource.Resource, source, got)
			}
		}
	}
}

func TestSeatsAfterARestartAndACRDChange(t *testing.T) {
	t.Parallel()
	server := Server(t, Cluster(t), pollOften)
	a := connect(t, server)
	a.namespace(t, "seats", 0)
	a.addTenant(t)
	versions := a.installVersions(t, "heavies", "Heavy", `{strategy: None}`)
	for i := range 128 {
		a.Apply(t, versions[0], Parse(t,
			`{apiVersion: test.example.com/v1, kind: Heavy, metadata: {name: h%d, namespace: seats}, spec: %s}`,
			i, strings.Repeat("x", 10000)))
	}
	for _, change := range []struct {
		name  string
		apply func()
	}{
		{"a restart", func() { Check(t, server.Restart(t.Context(), pollOften)) }},
		{"a CRD change", func() {
			crd := Must(a.Dynamic.Resource(CRDs).Get(t.Context(), "heavies.test.example.com", metav1.GetOptions{}))(t)
			Check(t, unstructured.SetNestedStringSlice(crd.Object, []string{"hv"}, "spec", "names", "shortNames"))
			Must(a.Dynamic.Resource(CRDs).Update(t.Context(), crd, metav1.UpdateOptions{}))(t)
		}},
	} {
		change.apply()
		for _, resource := range versions {
			r := request{resource: resource, headers: asTenant}
			a.awaitServed(t, r.with("labelSelector", "none"))
			Eventually(t, func() error {
				if full := a.seats(t, r); full < 8 {
					return fmt.Errorf("after %s, a full list takes %v seats", change.name, full)
				}
				return nil
			})
			if got := a.seats(t, r.with("shardSelector",
				shard{"namespacedName(object)", "xxh64", [][2]uint64{{0, 1<<56 - 1}}}.String())); got != 1 {
				t.Errorf("after %s, 1/256 of %v takes %v seats", change.name, resource, got)
			}
		}
	}
}
