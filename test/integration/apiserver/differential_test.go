package apiserver

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// TestDifferential drives random writes, lists, pages and watches through three servers
// on one etcd, and compares each with the model, for every key and hash.
func TestDifferential(t *testing.T) {
	for resource, field := range map[schema.GroupVersionResource]string{Pods: "spec.nodeName", Widgets: "spec.color"} {
		t.Run(resource.Resource, func(t *testing.T) {
			t.Logf("seed %d", *Seed)
			d := &differential{t: t, rng: rand.New(rand.NewPCG(*Seed, 0)), resource: resource, field: field}
			d.start()
			scanned := func() float64 {
				return shared(t, "index").metric(t, "apiserver_shard_reads_total", "resource="+resource.Resource, "source=scan")
			}
			for _, key := range append(slices.Clone(metadataKeys), "object."+field) {
				scans := scanned()
				for round := range 8 {
					hash := hashes[round%2]
					d.checkList(d.randomQuery(key, hash))
					d.follow(d.randomQuery(key, hash))
					d.write(3)
					d.followers[d.rng.IntN(len(d.followers))].restart(d)
				}
				if more := scanned() - scans; more > 0 {
					t.Errorf("%v reads by %s scanned on the server with the index", more, key)
				}
			}
			d.checkFollowers()
			for _, source := range sources {
				if shared(t, source).metric(t, "apiserver_shard_reads_total", "resource="+resource.Resource,
					"source="+source) == 0 {
					t.Errorf("no read came from %s", source)
				}
			}
		})
	}
}

var differentialNamespaces = []string{"d", "d-1", "d0"} // Their keys sort around "d/".

type differential struct {
	t         *testing.T
	rng       *rand.Rand
	resource  schema.GroupVersionResource
	field     string
	history   history
	record    *stream // unsharded, from etcd: the source of the history
	first     uint64
	followers []*follower
}

func (d *differential) start() {
	for _, source := range sources {
		shared(d.t, source)
	}
	for _, name := range differentialNamespaces {
		shared(d.t, "index").namespace(d.t, name, 0)
	}
	all := request{resource: d.resource}
	list := shared(d.t, "etcd").list(d.t, all)
	slices.SortFunc(list.Items, func(a, b object) int {
		return int(revision(a.ResourceVersion)) - int(revision(b.ResourceVersion))
	})
	for _, o := range list.Items {
		d.history = append(d.history, event{"ADDED", o})
	}
	d.record = shared(d.t, "etcd").watch(d.t, all.with("resourceVersion", list.ResourceVersion))
	d.write(1)
	d.first = d.latest()
	d.write(40)
}

func (d *differential) latest() uint64 {
	return revision(d.history[len(d.history)-1].Object.ResourceVersion)
}

func (d *differential) pick(format string, n int) string { return fmt.Sprintf(format, d.rng.IntN(n)) }

func (d *differential) randomNamespace() string {
	return differentialNamespaces[d.rng.IntN(len(differentialNamespaces))]
}

// write creates, deletes, relabels, adopts, orphans and schedules objects.
func (d *differential) write(n int) {
	t := d.t
	for range n {
		namespace, name := d.randomNamespace(), d.pick("o%d", 15)
		client := shared(t, "index").Dynamic.Resource(d.resource).Namespace(namespace)
		objects := d.history.at(math.MaxUint64)
		i := slices.IndexFunc(objects, func(o *object) bool { return o.key() == namespace+"/"+name })
		patch := func(format string, args ...any) {
			// The annotation makes every patch a write.
			text := fmt.Sprintf(`{"metadata":{"annotations":{"n":"%d"}%s}`, len(d.history), fmt.Sprintf(format, args...))
			Must(client.Patch(t.Context(), name, types.MergePatchType, []byte(text), metav1.PatchOptions{}))(t)
		}
		last := "MODIFIED"
		switch action := d.rng.IntN(7); {
		case i < 0:
			Must(client.Create(t.Context(), d.newObject(name), metav1.CreateOptions{}))(t)
			last = "ADDED"
		case action == 0:
			Check(t, client.Delete(t.Context(), name, *metav1.NewDeleteOptions(0)))
			last = "DELETED"
		case action == 1:
			patch(`,"labels":{"team":%q}}`, d.pick("team-%d", 4))
		case action == 2:
			patch(`,"ownerReferences":[{"apiVersion":"v1","kind":"Secret","name":%q,"uid":%q,"controller":%v}]}`,
				d.pick("o%d", 15), d.pick("%d-uid", 5), d.rng.IntN(4) > 0)
		case action == 3:
			patch(`,"ownerReferences":null}`)
		case action <= 5 && d.resource == Widgets:
			patch(`},"spec":{"color":%q}`, d.pick("%d-value", 4))
		case action <= 5 && objects[i].Spec.NodeName == "":
			binding := Parse(t, `{apiVersion: v1, kind: Binding, metadata: {name: %s}, target: {name: %s}}`,
				name, d.pick("%d-value", 4))
			Must(client.Create(t.Context(), binding, metav1.CreateOptions{}, "binding"))(t)
		default:
			patch("}")
		}
		for done := false; !done; {
			e := Must(d.record.next())(t)
			d.history, done = append(d.history, e), e.Type == last
		}
	}
}

func (d *differential) newObject(name string) *unstructured.Unstructured {
	if d.resource == Widgets {
		return Parse(d.t, `{apiVersion: test.example.com/v1, kind: Widget, metadata: {name: %s}}`, name)
	}
	return Parse(d.t, `{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {containers: [{name: c, image: i}]}}`, name)
}

type query struct {
	request
	shard   shard
	selects func(*object) bool
}

func (d *differential) randomQuery(key, hash string) query {
	q := query{request: request{resource: d.resource}, shard: randomShard(d.rng, key, hash, d.history.at(math.MaxUint64))}
	q.request = q.with("shardSelector", q.shard.String())
	filters := []func(*object) bool{q.shard.holds}
	if d.rng.IntN(3) == 0 {
		namespace := d.randomNamespace()
		q.namespace, filters = namespace, append(filters, func(o *object) bool { return o.Namespace == namespace })
	}
	if d.rng.IntN(4) == 0 {
		team := d.pick("team-%d", 4)
		q.request, filters = q.with("labelSelector", "team!="+team), append(filters, func(o *object) bool {
			return o.Labels["team"] != team
		})
	}
	switch value, name := d.pick("%d-value", 4), d.pick("o%d", 15); {
	case d.rng.IntN(8) == 0:
		q.request, filters = q.with("fieldSelector", "metadata.name="+name), append(filters, func(o *object) bool {
			return o.Name == name
		})
	case d.rng.IntN(4) == 0:
		q.request, filters = q.with("fieldSelector", d.field+"="+value), append(filters, func(o *object) bool {
			return o.Spec.NodeName+o.Spec.Color == value
		})
	}
	q.selects = func(o *object) bool {
		return !slices.ContainsFunc(filters, func(keeps func(*object) bool) bool { return !keeps(o) })
	}
	return q
}

func (d *differential) pastRevision() uint64 { return d.first + d.rng.Uint64N(d.latest()-d.first+1) }

func (d *differential) compare(what string, want, got []string) {
	d.t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		d.t.Fatalf("%s (-model +server):\n%s", what, diff)
	}
}

// checkList pages through a list on every server, with writes between the pages.
func (d *differential) checkList(q query) {
	t := d.t
	r := q.with("limit", strconv.Itoa([]int{0, 1, 3, 7}[d.rng.IntN(4)]))
	first := r
	rv := d.latest()
	if d.rng.IntN(2) == 0 {
		rv = d.pastRevision()
		first = r.with("resourceVersion", strconv.FormatUint(rv, 10), "resourceVersionMatch", "Exact")
	}
	pages := map[string][]objectList{}
	for _, source := range sources {
		pages[source] = []objectList{shared(t, source).list(t, first)}
	}
	for more := true; more; {
		more = false
		d.write(d.rng.IntN(2))
		for _, source := range sources {
			if token := pages[source][len(pages[source])-1].Continue; token != "" {
				more, pages[source] = true, append(pages[source], shared(t, source).list(t, r.with("continue", token)))
			}
		}
	}
	for _, source := range sources {
		var got []string
		for _, page := range pages[source] {
			if page.proof() != q.shard.String() || page.RemainingItemCount != nil {
				t.Fatalf("%s from %s: a page has the metadata %v", first.uri(), source, page.ListMeta)
			}
			for i := range page.Items {
				got = append(got, describe("ADDED", &page.Items[i]))
			}
		}
		d.compare(first.uri()+" from "+source, d.history.listed(rv, q.selects), got)
	}
	// A server's own writes can move the latest revision between the two first pages.
	if pages["index"][0].ResourceVersion == pages["scan"][0].ResourceVersion {
		if diff := cmp.Diff(pages["scan"], pages["index"]); diff != "" {
			t.Fatalf("%s: pages or tokens differ (-scan +index):\n%s", first.uri(), diff)
		}
	}
}

// A follower is a client's watch, which resumes after the last event that it saw.
type follower struct {
	query
	source string
	from   uint64
	stream *stream
	done   chan struct{}

	mu   sync.Mutex
	last uint64
	got  []string
}

// follow starts the same watch on every server, in one of the three ways that a watch can start.
func (d *differential) follow(q query) {
	t, way, past := d.t, d.rng.IntN(3), d.pastRevision()
	for _, source := range sources {
		f := &follower{query: q, source: source, from: past}
		if way == 0 {
			f.stream = shared(t, source).watch(t, q.with("resourceVersion", strconv.FormatUint(past, 10)))
		} else {
			f.from = d.latest()
			f.readInitial(d, way == 1)
		}
		f.last = f.from
		f.run()
		d.followers = append(d.followers, f)
	}
}

func (f *follower) readInitial(d *differential, asWatchList bool) {
	t, server := d.t, shared(d.t, f.source)
	want := d.history.listed(f.from, f.selects)
	if asWatchList {
		f.stream = server.watch(t, f.with(watchList...))
	} else {
		server.list(t, request{resource: d.resource}.with("limit", "1")) // Brings the cache up to date.
		f.stream = server.watch(t, f.with("resourceVersion", "0"))
	}
	var got []string
	for asWatchList || len(got) < len(want) {
		e := Must(f.stream.next())(t)
		if e.Type == "BOOKMARK" {
			if proof := e.Object.Annotations["k8s.io/shard-selector"]; proof != f.shard.String() {
				t.Fatalf("%s from %s: the bookmark says %q", f.uri(), f.source, proof)
			}
			break
		}
		got = append(got, describe(e.Type, &e.Object))
	}
	d.compare("initial events of "+f.uri()+" from "+f.source, want, got)
	if !asWatchList && len(want) == 0 && f.source == "etcd" {
		// Nothing shows when etcd has taken its initial state, so the next write could be part of it.
		f.stream.stop()
		f.stream = server.watch(t, f.with("resourceVersion", strconv.FormatUint(f.from, 10)))
	}
}

func (f *follower) run() {
	f.done = make(chan struct{})
	go func() {
		defer close(f.done)
		for e, err := f.stream.next(); err == nil; e, err = f.stream.next() {
			if e.Type != "BOOKMARK" {
				f.mu.Lock()
				f.got, f.last = append(f.got, describe(e.Type, &e.Object)), revision(e.Object.ResourceVersion)
				f.mu.Unlock()
			}
		}
	}()
}

func (f *follower) restart(d *differential, query ...string) {
	f.stream.stop()
	<-f.done
	f.stream = shared(d.t, f.source).watch(d.t, f.with("resourceVersion", strconv.FormatUint(f.last, 10)).with(query...))
	f.run()
}

func (d *differential) checkFollowers() {
	events := 0
	for _, f := range d.followers {
		want := d.history.watched(f.from, f.selects)
		events += len(want)
		Eventually(d.t, func() error {
			f.mu.Lock()
			defer f.mu.Unlock()
			if len(f.got) < len(want) {
				return fmt.Errorf("%s from %s (-model +server):\n%s", f.uri(), f.source, cmp.Diff(want, f.got))
			}
			return nil
		})
		f.restart(d, "timeoutSeconds", "1") // Anything surplus arrives before the end.
	}
	for _, f := range d.followers {
		<-f.done
		d.compare("watch "+f.uri()+" from "+f.source, d.history.watched(f.from, f.selects), f.got)
	}
	d.t.Logf("%d writes, %d watches, %d events", len(d.history), len(d.followers), events)
}
