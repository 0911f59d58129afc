package apiserver

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func TestWatchMetrics(t *testing.T) {
	for _, source := range []string{"index", "scan"} {
		a, plural := shared(t, source), source+"meters"
		r, label := a.installCRD(t, plural, "Meter"+source), "resource="+plural
		write := func(n int) string {
			return a.Apply(t, r.resource,
				Parse(t,
					`{apiVersion: test.example.com/v1, kind: Meter%s, metadata: {name: m, namespace: default}, spec: {max-size: %d}}`,
					source, n)).GetResourceVersion()
		}
		// An event that arrives live has left the dispatcher's queue, and so have all before it.
		barrier := a.watch(t, r.with("resourceVersion", write(-1)))
		from := write(0)
		Must(barrier.next())(t)
		other := lowerHalf
		if len(a.list(t, r.with("shardSelector", lowerHalf)).Items) == 1 {
			other = upperHalf
		}
		var streams []*stream
		for _, selector := range []string{other, wholeLine, wholeLine} {
			streams = append(streams, a.watch(t, r.with("shardSelector", selector, "resourceVersion", from)))
		}
		a.waitForMetric(t, 3, "apiserver_watch_shards_total", label)
		for n := range 5 {
			write(n + 1)
			Must(streams[1].next())(t)
		}
		a.waitForMetric(t, 5, "apiserver_watch_filtered_events_total", label)
		for _, s := range streams {
			s.stop()
		}
		a.waitForMetric(t, 0, "apiserver_watch_shards_total", label)

		indexes := map[string]float64{"index": 5}[source] // one by UID, and no more than four by a label
		for i := range 5 {
			a.list(t, r.with("shardSelector",
				fmt.Sprintf("shardRange(object.metadata.labels['k%d'], '0x0', '0x8000000000000000')", i)))
		}
		a.waitForMetric(t, indexes, "apiserver_watch_cache_shard_indexes", label)
		a.waitForMetric(t, indexes, "apiserver_watch_cache_shard_index_entries", label)
		a.waitForMetric(t, 6-indexes, "apiserver_shard_reads_total", label, "source=scan", "verb=list")

		a.fetch(t, http.MethodDelete, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/"+plural+".test.example.com")
		a.waitForMetric(t, 0, "apiserver_watch_cache_shard_indexes", label)
		a.waitForMetric(t, 0, "apiserver_watch_cache_shard_index_entries", label)
	}
}

func TestPagesStayInTheCacheAfterACompaction(t *testing.T) {
	t.Parallel() // The cache looks for compactions every 15 seconds.
	a := connect(t, Server(t, Cluster(t), "--etcd-compaction-interval=1s"))
	r := a.namespace(t, "quiet", 10).with("shardSelector", wholeLine, "limit", "3")
	old := a.list(t, r)
	exact := r.with("resourceVersion", old.ResourceVersion, "resourceVersionMatch", "Exact")
	Eventually(t, func() error {
		if resp := a.do(t, exact); resp.code != http.StatusGone {
			return fmt.Errorf("a list at a compacted revision gets %d", resp.code)
		}
		return nil
	})
	if code := a.do(t, r.with("continue", old.Continue)).code; code != http.StatusGone {
		t.Errorf("a page at a compacted revision gets %d", code)
	}
	fromEtcd := a.metric(t, "apiserver_shard_reads_total", "source=etcd")
	page := a.list(t, r)
	listed := len(page.Items)
	for page.Continue != "" {
		page = a.list(t, r.with("continue", page.Continue))
		listed += len(page.Items)
	}
	if more := a.metric(t, "apiserver_shard_reads_total", "source=etcd") - fromEtcd; more != 0 || listed != 10 {
		t.Errorf("listed %d of 10 objects, with %v pages from etcd", listed, more)
	}
}

// pollOften has the server count its objects. Until it has, every list takes one seat.
const pollOften = "--etcd-count-metric-poll-period=1s"

// asTenant is for requests that Priority and Fairness counts. Administrators are exempt.
var asTenant = []string{"Impersonate-User", "tenant"}

func (a *api) addTenant(t *testing.T) {
	rbac := schema.GroupVersion{Group: "rbac.authorization.k8s.io", Version: "v1"}
	a.Apply(t, rbac.WithResource("clusterrolebindings"),
		Parse(t, `{apiVersion: %s, kind: ClusterRoleBinding, metadata: {name: tenant},
  roleRef: {kind: ClusterRole, name: cluster-admin}, subjects: [{kind: User, name: tenant}]}`, rbac))
}

func (a *api) seats(t *testing.T, r request) float64 {
	const name, level = "apiserver_flowcontrol_work_estimated_seats", "priority_level=global-default"
	before := a.metric(t, name, level)
	a.do(t, r)
	return a.metric(t, name, level) - before
}

func TestPriorityAndFairnessChargesForTheShard(t *testing.T) {
	t.Parallel()
	a := connect(t, Server(t, Cluster(t), pollOften))
	r := a.namespace(t, "seats", 0)
	for i := range 128 {
		a.Apply(t, ConfigMaps, Parse(t,
			`{apiVersion: v1, kind: ConfigMap, metadata: {name: c%d, namespace: seats}, data: {a: %s}}`,
			i, strings.Repeat("x", 10000)))
	}
	a.addTenant(t)
	r.headers = asTenant
	seats := func(r request) float64 { return a.seats(t, r) }
	var full float64
	Eventually(t, func() error {
		full = seats(r)
		if full < 8 {
			return fmt.Errorf("a full list takes %v seats", full)
		}
		return nil
	})
	narrow := func(key string, point uint64) request {
		return r.with("shardSelector", shard{key, "xxh64", [][2]uint64{{point &^ (1<<58 - 1), point | (1<<58 - 1)}}}.String())
	}
	crowded := (&object{Spec: struct{ NodeName, Color string }{Color: "seats"}}).point("object.spec.color", "xxh64")
	for i, tc := range []struct {
		request request
		want    float64
	}{
		{narrow("object.metadata.uid", 0), 1},
		{narrow("namespacedName(object)", 0), 1}, // by a sample, as it builds the index
		{narrow("namespacedName(object)", 0), 1},
		{narrow("object.metadata.namespace", crowded), full},
		{narrow("object.metadata.namespace", crowded), full},
		{narrow("object.metadata.namespace", ^crowded), 1},
		{narrow("object.metadata.labels['a']", 0), 1},
		{narrow("object.metadata.labels['b']", 0), 1},
		{narrow("object.metadata.labels['c']", 0), 1},
		{narrow("object.metadata.labels['d']", 0), 1},
		{narrow("object.metadata.labels['e']", 0), full}, // gets no index
		{narrow("object.metadata.labels['a']", 0), 1},
	} {
		if got := seats(tc.request); got != tc.want {
			t.Errorf("request %d, %s: %v seats, want %v", i, tc.request.query, got, tc.want)
		}
	}
}
