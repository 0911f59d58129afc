package library

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var epochs = flag.Int("epochs", 12, "the length of the informer's property test")

// notice is one call of a handler.
type notice struct {
	kind string
	obj  *corev1.ConfigMap
}

type recorder struct {
	mu      sync.Mutex
	notices []notice
}

func record(t *testing.T, i *informer.Informer) *recorder {
	r := &recorder{}
	note := func(kind string, obj any) {
		if tombstone, ok := obj.(cache.DeletedFinalStateUnknown); ok {
			obj = tombstone.Obj
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.notices = append(r.notices, notice{kind, obj.(*corev1.ConfigMap)})
	}
	Must(i.AddEventHandler(informer.HandlerFuncs{
		ResourceEventHandlerFuncs: cache.ResourceEventHandlerFuncs{
			AddFunc: func(obj any) {
				note("add", obj)
			}, UpdateFunc: func(_, obj any) { note("update", obj) }, DeleteFunc: func(obj any) { note("delete", obj) },
		},
		EvictFunc: func(obj runtime.Object) { note("evict", obj) },
	}))(t)
	return r
}

// of returns the notices of one kind, or all for "".
func (r *recorder) of(kind string) []notice {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.notices), func(n notice) bool { return kind != "" && n.kind != kind })
}

// change is one write in the model. Either side may be nil.
type change struct{ before, after *corev1.ConfigMap }

// world interleaves writes, reshards and faults, in epochs. Through each epoch one range is kept.
type world struct {
	t        *testing.T
	rng      *rand.Rand
	writer   kubernetes.Interface
	ns       string
	net      *network
	own      *controlplane.Server // set if the test restarts its server
	locator  shard.Locator
	shard    *informer.Shard
	informer *informer.Informer
	seen     *recorder
	logs     tally
	expire   atomic.Bool
	// relists is set in an epoch that may relist. As in any informer, a name that was reused then shows as an update.
	relists bool

	objects map[string]*corev1.ConfigMap
	changes []change
	held    map[string]*corev1.ConfigMap // by the handler's notices
	checked int                          // how many of those are checked
}

func TestInformerAgreesWithAModel(t *testing.T) {
	for _, servers := range []string{
		"on", "off", "on,off", "restarts", "stock", "stock-v1.38", "on,stock,stock-off",
	} {
		for _, key := range []shard.Key{shard.UID, shard.NamespacedName, shard.Label("team")} {
			if servers == "restarts" && key != shard.Label("team") && !*withStock {
				continue // Restarts are slow.
			}
			t.Run(servers+"/"+string(key), func(t *testing.T) {
				t.Logf("seed %d", *Seed)
				w := &world{
					t:      t,
					rng:    rand.New(rand.NewPCG(*Seed, uint64(len(servers)+len(key)))),
					writer: admin(t),
					ns:     newNamespace(t, 0),
				}
				if servers == "restarts" {
					w.own = Server(t, sharedCluster)
					w.net = &network{servers: []apiServer{w.own}}
					defer w.own.Kill()
				} else {
					w.net = newNetwork(t, strings.Split(servers, ",")...)
				}
				w.run(key, servers == "restarts")
			})
		}
	}
}

func (w *world) run(key shard.Key, restarts bool) {
	t, client := w.t, Must(kubernetes.NewForConfig(w.net.config()))(w.t)
	// Connections are pooled, and etcd runs in this process.
	others := []goleak.Option{goleak.IgnoreCurrent()}
	for _, function := range []string{
		"golang.org/x/net/http2.(*clientConnReadLoop).run", "net/http.(*http2clientConnReadLoop).run",
	} {
		others = append(others, goleak.IgnoreAnyFunction(function))
	}
	w.net.setIntercept(func(req *http.Request) (*http.Response, error) {
		if req.URL.Query().Has("watch") && w.expire.Swap(false) {
			return expired(), nil
		}
		time.Sleep(rand.N(8 * time.Millisecond)) // Writes and reshards then land in the middle of everything.
		return nil, nil
	})
	w.objects, w.held, w.locator = map[string]*corev1.ConfigMap{}, map[string]*corev1.ConfigMap{},
		Must(shard.NewLocator(key, ""))(t)
	w.shard = informer.NewShard(client.Discovery(), shard.None(), informer.Options{})
	w.informer = Must(informer.New(w.shard, configMapConfig(client, w.ns, key), 0, nil))(t)
	Check(t, w.informer.SetWatchErrorHandler(func(*cache.Reflector, error) {}))
	w.seen = record(t, w.informer)
	stop := background(t, w.logs.logging(w.informer.RunWithContext))
	for i := range *epochs {
		var restart func()
		if restarts && i%6 == 1 {
			restart = func() {
				Check(t, w.own.Restart(t.Context(),
					"--feature-gates=ShardedListAndWatch="+strconv.FormatBool(i%12 != 1)))
			}
		}
		w.epoch(i%3 == 2, restart)
	}
	stop()
	if !restarts {
		goleak.VerifyNone(t, others...)
	}
	t.Logf("%d writes, %d notices, %d evictions, %d requests",
		len(w.changes), w.checked, len(w.seen.of("evict")), len(w.net.calls()))
}

func (w *world) point(obj *corev1.ConfigMap) uint64 { return Must(w.locator.Point(obj))(w.t) }

func (w *world) in(ranges shard.Set, obj *corev1.ConfigMap) bool {
	return obj != nil && ranges.Contains(w.point(obj))
}

func (w *world) randomRanges() (ranges shard.Set) {
	density := w.rng.IntN(5)
	for _, part := range shard.All().Split(8) {
		if w.rng.IntN(4) < density {
			ranges = ranges.Union(part)
		}
	}
	return ranges
}

func (w *world) write() {
	client, name := w.writer.CoreV1().ConfigMaps(w.ns), fmt.Sprint("o", w.rng.IntN(30))
	c := change{before: w.objects[name]}
	next := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"team": fmt.Sprint(w.rng.IntN(400))}},
		Data:       map[string]string{"n": fmt.Sprint(len(w.changes))},
	}
	switch action := w.rng.IntN(4); {
	case c.before == nil:
		c.after = Must(client.Create(w.t.Context(), next, metav1.CreateOptions{}))(w.t)
	case action == 0:
		Check(w.t, client.Delete(w.t.Context(), name, metav1.DeleteOptions{}))
	default:
		if action > 1 {
			next.Labels = c.before.Labels
		}
		c.after = Must(client.Update(w.t.Context(), next, metav1.UpdateOptions{}))(w.t)
	}
	w.objects[name], w.changes = c.after, append(w.changes, c)
}

// epoch ends with the informer caught up. In one that expires, the kept range is listed again and may skip versions.
func (w *world) epoch(expires bool, restart func()) {
	kept := w.shard.Ranges().Intersect(w.randomRanges())
	ever, always := w.shard.Ranges(), w.shard.Ranges()
	firstChange, firstCall := len(w.changes), len(w.net.calls())
	w.logs.reset()
	for step := range 60 {
		switch action := w.rng.IntN(20); {
		case step == 30 && restart != nil:
			restart()
		case action < 3:
			ranges := kept.Union(w.randomRanges())
			w.shard.SetRanges(ranges)
			ever, always = ever.Union(ranges), always.Intersect(ranges)
		case action == 3:
			w.expire.Store(expires)
			w.net.disconnect()
		default:
			w.write()
		}
	}
	w.expire.Store(false)
	ctx, cancel := context.WithTimeout(w.t.Context(), time.Minute)
	defer cancel()
	Check(w.t, w.shard.WaitForSync(ctx, w.shard.Ranges()))
	Check(w.t, w.shard.CatchUp(ctx, w.shard.Ranges()))
	exact := !expires && restart == nil && !w.fellBack(always, firstCall)
	w.relists = !exact
	want := w.checkStore()
	w.checkNotices(want, ever, always, w.changes[firstChange:], exact)
}

func version(obj *corev1.ConfigMap) string { return obj.Name + "@" + obj.ResourceVersion }

// checkStore does not wait: CatchUp has promised this.
func (w *world) checkStore() (want []string) {
	var got []string
	for _, obj := range w.objects {
		if w.in(w.shard.Ranges(), obj) {
			want = append(want, version(obj))
		}
	}
	for _, item := range w.informer.GetStore().List() {
		got = append(got, version(item.(*corev1.ConfigMap)))
	}
	slices.Sort(want)
	slices.Sort(got)
	if !slices.Equal(want, got) {
		w.t.Fatalf("the store after CatchUp (-model +store):\n%s", cmp.Diff(want, got))
	}
	return want
}

// fellBack reports whether the informer has said in this epoch that it listed again for want of a bookmark. Only a load
// balancer excuses that: a stock server's cache sends one after a read has made it catch up, and that read may keep
// going to another server than the watch. Nothing else may list a kept range.
func (w *world) fellBack(kept shard.Set, firstCall int) bool {
	if _, times := w.logs.with("for want of a bookmark"); times > 0 {
		briefWatches := slices.DeleteFunc(slices.Clone(w.net.calls()), func(c call) bool {
			timeout := c.query.Get("timeoutSeconds")
			return timeout != "1" && timeout != "3"
		})
		if len(w.net.servers) == 1 || len(briefWatches) < 3 {
			w.t.Fatalf("the shard was listed again for want of a bookmark, after %d brief watches", len(briefWatches))
		}
		w.t.Logf("the shard was listed again %d times for want of a bookmark", times)
		return true
	}
	for _, c := range w.net.calls()[firstCall:] {
		text := c.query.Get("shardSelector")
		if c.isList() && text != "" && !Must(shard.Parse(text))(w.t).Ranges.Intersect(kept).IsEmpty() {
			w.t.Fatalf("a kept range was listed again: %s", text)
		}
	}
	return false
}

// checkNotices waits for the handler to reach the final state, checking each notice on the way.
func (w *world) checkNotices(final []string, ever, always shard.Set, changes []change, exact bool) {
	// A write that touches the kept range must be noticed. A move across its edge is an update
	// or not, depending on the other ranges at that moment, so only what stays inside is compared.
	var want, got []string
	for _, c := range changes {
		if w.in(always, c.after) {
			want = append(want, version(c.after))
		}
	}
	Eventually(w.t, func() error {
		for _, n := range w.seen.of("")[w.checked:] {
			w.checked++
			w.checkNotice(n, ever, always)
			if (n.kind == "add" || n.kind == "update") && w.in(always, n.obj) {
				got = append(got, version(n.obj))
			}
		}
		var held []string
		for _, obj := range w.held {
			held = append(held, version(obj))
		}
		slices.Sort(held)
		if !slices.Equal(held, final) {
			return fmt.Errorf("the handler's state (-model +handler):\n%s", cmp.Diff(final, held))
		}
		if exact && !slices.Equal(want, got) {
			return fmt.Errorf("events in the kept range (-model +handler):\n%s", cmp.Diff(want, got))
		}
		return nil
	})
	// The next epoch starts from a quiet informer: one more write flushes whatever came and went.
	w.flush()
}

func (w *world) flush() {
	ranges := w.shard.Ranges()
	if ranges.IsEmpty() {
		return
	}
	for w.write(); !w.in(ranges, w.changes[len(w.changes)-1].after); {
		w.write()
	}
	last := version(w.changes[len(w.changes)-1].after)
	Eventually(w.t, func() error {
		for _, n := range w.seen.of("")[w.checked:] {
			w.checked++
			w.checkNotice(n, shard.All(), shard.None())
			if version(n.obj) == last && n.kind != "delete" {
				return nil
			}
		}
		return fmt.Errorf("%s has not arrived", last)
	})
}

func (w *world) checkNotice(n notice, ever, always shard.Set) {
	previous := w.held[n.obj.Name]
	fail := func(why string) { w.t.Fatalf("%s of %s: %s", n.kind, version(n.obj), why) }
	switch {
	case !w.in(ever, n.obj):
		fail("the object is outside the ranges")
	case (n.kind == "add") != (previous == nil):
		fail("out of order")
	case n.kind == "update" && (previous.UID != n.obj.UID && !w.relists ||
		Must(strconv.Atoi(previous.ResourceVersion))(w.t) >= Must(strconv.Atoi(n.obj.ResourceVersion))(w.t)):
		fail("it does not follow " + version(previous))
	case n.kind == "evict" && w.in(always, n.obj):
		fail("its range was never lost")
	case n.kind == "delete" && !w.endedAfter(previous):
		fail("the object neither was deleted nor changed its key")
	}
	w.held[n.obj.Name] = n.obj
	if n.kind == "delete" || n.kind == "evict" {
		delete(w.held, n.obj.Name)
	}
}

func (w *world) endedAfter(obj *corev1.ConfigMap) bool {
	from := slices.IndexFunc(w.changes, func(c change) bool { return c.after != nil && version(c.after) == version(obj) })
	return slices.ContainsFunc(w.changes[from+1:], func(c change) bool {
		return c.before != nil && c.before.UID == obj.UID && (c.after == nil || w.point(c.after) != w.point(obj))
	})
}
