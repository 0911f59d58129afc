package robustness

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/watch"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

var loadTime = flag.Duration("load", 0, "how long to run the load test of watchers; 0 skips it")

const watcherCount, loadObjects = 1024, 4096

// watcher follows one shard, and keeps what it saw. After a 410 it lists again, and notes the gap.
type watcher struct {
	selector string
	ranges   shard.Set
	stalled  bool

	mu     sync.Mutex
	last   uint64
	seen   []uint64    // the revisions of its events
	gaps   [][2]uint64 // the revisions after the first and up to the second were covered by a list
	listed map[string]uint64
}

func revisionOf(obj metav1.Common) uint64 {
	revision, _ := strconv.ParseUint(obj.GetResourceVersion(), 10, 64)
	return revision
}

func (w *watcher) run(
	ctx context.Context, objects corev1client.ConfigMapInterface, rng *rand.Rand, unstall <-chan struct{},
) {
	for ctx.Err() == nil {
		patience := time.Duration(1+rng.IntN(20)) * time.Second
		if w.stalled {
			patience = time.Hour
		}
		watchCtx, cancel := context.WithTimeout(ctx, patience)
		stream, err := objects.Watch(watchCtx, metav1.ListOptions{
			ShardSelector: w.selector, ResourceVersion: strconv.FormatUint(w.last, 10), AllowWatchBookmarks: true,
		})
		if err == nil {
			if w.stalled {
				<-unstall
			}
			err = w.read(stream)
		}
		cancel()
		if apierrors.IsResourceExpired(err) {
			err = w.relist(ctx, objects)
		}
		if err != nil {
			time.Sleep(time.Duration(rng.IntN(2000)) * time.Millisecond)
		}
	}
}

func (w *watcher) read(stream watch.Interface) error {
	defer stream.Stop()
	for e := range stream.ResultChan() {
		if e.Type == watch.Error {
			return apierrors.FromObject(e.Object)
		}
		obj := e.Object.(*corev1.ConfigMap)
		w.mu.Lock()
		w.last = revisionOf(obj)
		if e.Type != watch.Bookmark {
			w.seen, w.listed[obj.Name] = append(w.seen, w.last), w.last
		}
		w.mu.Unlock()
	}
	return nil
}

func (w *watcher) relist(ctx context.Context, objects corev1client.ConfigMapInterface) error {
	list, err := objects.List(ctx, metav1.ListOptions{ShardSelector: w.selector})
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.gaps, w.last, w.listed = append(w.gaps, [2]uint64{w.last, revisionOf(list)}), revisionOf(list), map[string]uint64{}
	for i := range list.Items {
		w.listed[list.Items[i].Name] = revisionOf(&list.Items[i])
	}
	return nil
}

type write struct {
	name            string
	point, revision uint64
}

func (w *watcher) check(writes []write) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	var want []uint64
	final := map[string]uint64{}
	for _, write := range writes {
		if w.ranges.Contains(write.point) {
			final[write.name] = write.revision
			if !slices.ContainsFunc(w.gaps, func(gap [2]uint64) bool {
				return gap[0] < write.revision && write.revision <= gap[1]
			}) {
				want = append(want, write.revision)
			}
		}
	}
	if !slices.Equal(want, w.seen) || fmt.Sprint(final) != fmt.Sprint(w.listed) {
		return fmt.Errorf("%s saw %v and holds %v, want %v and %v", w.selector, w.seen, w.listed, want, final)
	}
	return nil
}

// usage returns the server's goroutines and live heap.
func usage(t *testing.T, server *controlplane.Server) (goroutines, heap float64) {
	heap = Must(server.LiveHeap(t.Context()))(t)
	return Must(server.Metrics(t.Context()))(t).Sum("go_goroutines"), heap
}

// TestWatchersUnderLoad watches one server, which is restarted halfway, and writes through another.
// A third, which is restarted too and gets no watcher, shows what the heap should return to.
func TestWatchersUnderLoad(t *testing.T) {
	if *loadTime == 0 {
		t.Skip("needs -load")
	}
	cluster := Cluster(t)
	watched, control := Server(t, cluster), Server(t, cluster)
	writer := Must(workload.Client(Server(t, cluster).Config()))(t).CoreV1().ConfigMaps("default")
	locator := Must(shard.NewLocator(shard.UID, ""))(t)
	var writes []write
	store := func(i, n int) {
		obj := &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("o", i)}, Data: map[string]string{"n": fmt.Sprint(n)},
		}
		if n == 0 {
			obj = Must(writer.Create(t.Context(), obj, metav1.CreateOptions{}))(t)
		} else {
			obj = Must(writer.Update(t.Context(), obj, metav1.UpdateOptions{}))(t)
		}
		writes = append(writes, write{obj.Name, Must(locator.Point(obj))(t), revisionOf(obj)})
	}
	for i := range loadObjects {
		store(i, 0)
	}
	startGoroutines, _ := usage(t, watched)

	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	unstall, watchers := make(chan struct{}), make([]*watcher, watcherCount)
	release := sync.OnceFunc(func() { close(unstall) })
	defer running.Wait()
	defer release()
	defer stop()
	reader := Must(workload.Client(watched.Config()))(t).CoreV1().ConfigMaps("default")
	for i, ranges := range shard.All().Split(watcherCount) {
		w := &watcher{
			ranges:   ranges,
			selector: Must(shard.Selector{Key: shard.UID, Ranges: ranges}.Text())(t),
			stalled:  i%10 == 0,
		}
		Check(t, w.relist(ctx, reader))
		watchers[i] = w
		running.Go(func() { w.run(ctx, reader, rand.New(rand.NewPCG(*Seed, uint64(i))), unstall) })
	}

	rng, restarted := rand.New(rand.NewPCG(*Seed, 0)), make(chan error, 1)
	time.AfterFunc(*loadTime/2, func() {
		var both errgroup.Group
		both.Go(func() error { return watched.Restart(ctx) })
		both.Go(func() error { return control.Restart(ctx) })
		restarted <- both.Wait()
	})
	for began := time.Now(); time.Since(began) < *loadTime; time.Sleep(10 * time.Millisecond) {
		store(rng.IntN(loadObjects), len(writes))
	}
	Check(t, <-restarted)
	release()
	events, gaps := 0, 0
	for _, w := range watchers {
		Eventually(t, func() error { return w.check(writes) })
	}
	stop()
	running.Wait()
	for _, w := range watchers {
		Check(t, w.check(writes))
		events, gaps = events+len(w.seen), gaps+len(w.gaps)-1
	}
	defer func() { // The profiles explain a failure too.
		for name, server := range map[string]*controlplane.Server{"watched": watched, "control": control} {
			Check(t, os.WriteFile(filepath.Join(t.ArtifactDir(), name+".heap"),
				Must(server.Get(t.Context(), "/debug/pprof/heap"))(t), 0o600))
		}
	}()
	transport := Must(rest.TransportFor(watched.Config()))(t) // client-go shares it among equal configurations.
	// The watch cache holds a watch that has ended, with its buffers, until its next bookmark would have been
	// due: up to a minute. What stays is the index, the metrics of these requests, and Go's records of goroutines.
	ended := time.Now()
	Poll(t, 5*time.Second, 2*time.Minute, func() error {
		utilnet.CloseIdleConnectionsFor(transport) // Reconnecting opened many, and each holds goroutines in the server.
		goroutines, heap := usage(t, watched)
		_, controlHeap := usage(t, control)
		open := Must(watched.Metrics(t.Context()))(t).Sum("apiserver_watch_shards_total")
		report := fmt.Errorf("%v open watches; goroutines %v → %v; heap %.1f MB, and %.1f MB without watchers",
			open, startGoroutines, goroutines, heap/1e6, controlHeap/1e6)
		if goroutines > startGoroutines+20 || heap > controlHeap*1.04 || open != 0 {
			return report
		}
		t.Logf("%d writes, %d events, %d relists after a 410; %v later: %v",
			len(writes)-loadObjects, events, gaps, time.Since(ended).Round(time.Second), report)
		return nil
	})
}
