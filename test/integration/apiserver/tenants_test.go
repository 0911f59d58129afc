package apiserver

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// These tests are about what a user of one namespace can make the server do.

func byLabel(label string) string {
	return shard{fmt.Sprintf("object.metadata.labels['%s']", label), "xxh64", [][2]uint64{{0, 1 << 63}}}.String()
}

func TestNamespaceIndexesOnlyItselfAndTakesNoIndexFromOthers(t *testing.T) {
	const (
		crowd, label     = 40, "resource=plots"
		indexes, entries = "apiserver_watch_cache_shard_indexes", "apiserver_watch_cache_shard_index_entries"
	)
	a := shared(t, "index")
	all := a.installCRD(t, "plots", "Plot")
	in := func(namespace string, objects int) request {
		a.namespace(t, namespace, 0)
		for i := range objects {
			a.Apply(t, all.resource, Parse(t,
				`{apiVersion: test.example.com/v1, kind: Plot, metadata: {name: p%d, namespace: %s}}`, i, namespace))
		}
		r := request{resource: all.resource, namespace: namespace}
		a.list(t, r) // The cache has every write then.
		return r
	}
	readByLabels := func(r request) {
		for i := range 6 {
			sharded := r.with("shardSelector", byLabel(fmt.Sprint("junk", i)))
			a.list(t, sharded)
			a.watch(t, sharded.with(watchList...)).stop()
		}
	}
	empty, _, crowded := in("plots-empty", 0), in("plots-others", crowd), in("plots-crowded", crowd)
	readByLabels(empty)
	readByLabels(all.with("fieldSelector", "metadata.namespace=plots-empty"))
	a.waitForMetric(t, 0, indexes, label)
	readByLabels(crowded)
	a.waitForMetric(t, 4, indexes, label)
	a.waitForMetric(t, 4*crowd, entries, label)

	scans := a.metric(t, "apiserver_shard_reads_total", label, "source=scan")
	for i := range 4 {
		a.list(t, all.with("shardSelector", byLabel(fmt.Sprint("team", i))))
	}
	if more := a.metric(t, "apiserver_shard_reads_total", label, "source=scan") - scans; more != 0 {
		t.Errorf("%v of a controller's lists scanned", more)
	}
}

func TestIndexOfANamespaceAgreesWithAScan(t *testing.T) {
	a, random := shared(t, "index"), rand.New(rand.NewPCG(*Seed, 0))
	// The second name begins with the first.
	r := a.namespace(t, "scoped", 60).with("shardSelector", byLabel("team"), "limit", "7")
	a.namespace(t, "scoped-too", 60)
	read := func(source, revision string) (objects []string) {
		page := shared(t, source).list(t, r.with("resourceVersion", revision, "resourceVersionMatch", "Exact"))
		for ; ; page = shared(t, source).list(t, r.with("continue", page.Continue)) {
			for _, o := range page.Items {
				objects = append(objects, o.key()+"@"+o.ResourceVersion)
			}
			if page.Continue == "" {
				return objects
			}
		}
	}
	revisions := []string{a.list(t, r).ResourceVersion}
	scans := a.metric(t, "apiserver_shard_reads_total", "resource=configmaps", "source=scan")
	for range 60 {
		namespace, name := []string{"scoped", "scoped-too"}[random.IntN(2)], fmt.Sprint("c", random.IntN(70))
		if random.IntN(5) == 0 {
			a.fetch(t, http.MethodDelete, "/api/v1/namespaces/"+namespace+"/configmaps/"+name)
		} else {
			a.Apply(t, ConfigMaps, Parse(t, `{apiVersion: v1, kind: ConfigMap,
  metadata: {name: %s, namespace: %s, labels: {team: t%d}}}`, name, namespace, random.IntN(9)))
		}
		revisions = append(revisions, a.list(t, r).ResourceVersion)
		revision := revisions[random.IntN(len(revisions))]
		if got, want := read("index", revision), read("scan", revision); !slices.Equal(got, want) {
			t.Fatalf("at %s:\n got %v\nwant %v", revision, got, want)
		}
	}
	if more := a.metric(t, "apiserver_shard_reads_total", "resource=configmaps", "source=scan") - scans; more != 0 {
		t.Errorf("%v reads scanned", more)
	}
}

func TestWatchesFromAFutureRevisionStopAskingEtcd(t *testing.T) {
	const watches = 20
	a := shared(t, "index")
	// The test's etcd runs in this process.
	received := func() float64 {
		metrics := controlplane.Metrics{}
		for _, family := range Must(prometheus.DefaultGatherer.Gather())(t) {
			metrics[family.GetName()] = family
		}
		return metrics.Sum("grpc_server_msg_received_total", "grpc_method=Watch")
	}
	r := request{resource: coreEvents, namespace: "default"}.with("allowWatchBookmarks", "true",
		"resourceVersion", "1000000000", "shardSelector", lowerHalf)
	a.list(t, request{resource: coreEvents})
	// A brief watch asks at once, and any other after a minute.
	requests := func(shardSelector string) float64 {
		before := received()
		var bodies []io.ReadCloser
		for range watches {
			watch := r.with("watch", "true", "timeoutSeconds", "2", "shardSelector", shardSelector)
			response := Must(a.open(t.Context(), http.MethodGet, watch.uri()))(t) //nolint:bodyclose // It is closed below.
			bodies = append(bodies, response.Body)
		}
		time.Sleep(2 * time.Second)
		for _, body := range bodies {
			Check(t, body.Close())
		}
		return (received() - before) / watches
	}
	// Each pause is twice the last, so there are four requests where a steady rate would make eight.
	if stock, sharded := requests(""), requests(lowerHalf); sharded <= stock || sharded > stock+5 {
		t.Errorf("a watch sends etcd %.1f requests, and %.1f without a selector", sharded, stock)
	}
}

func TestSelectorOfEverythingTakesTheSeatsOfAnUnshardedList(t *testing.T) {
	t.Parallel()
	a := connect(t, Server(t, Cluster(t), pollOften))
	r := a.namespace(t, "uneven", 100)
	a.addTenant(t)
	// A sample of a few objects misses this one.
	a.Apply(t, ConfigMaps, Parse(t,
		`{apiVersion: v1, kind: ConfigMap, metadata: {name: c1, namespace: uneven}, data: {a: %s}}`,
		strings.Repeat("x", 700<<10)))
	r.headers = asTenant
	Eventually(t, func() error {
		if full, sharded := a.seats(t, r), a.seats(t, r.with("shardSelector", wholeLine)); full < 6 || sharded < full-1 {
			return fmt.Errorf("a list takes %v seats, and %v with a selector of everything", full, sharded)
		}
		return nil
	})
}
