package informer_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kruntime "k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

var halves = shard.All().Split(2)

func podConfig(client *fake.Clientset, key shard.Key) informer.Config {
	return informer.Config{
		Resource: corev1.SchemeGroupVersion.WithResource("pods"),
		Source:   informer.From(client.CoreV1().Pods("")),
		Key:      key,
	}
}

// fixture is an informer on a fake clientset. It runs in a synctest bubble, which fails on a leaked goroutine.
type fixture struct {
	*informer.Informer
	t      *testing.T
	client *fake.Clientset
	shard  *informer.Shard
}

func withFixture(t *testing.T, key shard.Key, test func(f fixture, start func())) {
	synctest.Test(t, func(t *testing.T) {
		f := fixture{t: t, client: clientWithPods(40)}
		f.shard = informer.NewShard(f.client.Discovery(), halves[0], informer.Options{})
		var err error
		f.Informer, err = informer.New(f.shard, podConfig(f.client, key), time.Minute, nil)
		must(err)
		test(f, func() {
			go f.RunWithContext(t.Context())
			f.set(halves[0])
		})
	})
}

func (f fixture) set(ranges shard.Set) {
	f.shard.SetRanges(ranges)
	must(f.shard.WaitForSync(f.t.Context(), ranges))
	synctest.Wait()
}

// nameIn returns a name in the half: of an existing pod for the prefix "pod-".
func nameIn(half int, prefix string) string {
	locator, _ := shard.NewLocator(shard.NamespacedName, "")
	for i := 0; ; i++ {
		if point, _ := locator.PointOfName("shop", fmt.Sprint(prefix, i)); halves[half].Contains(point) {
			return fmt.Sprint(prefix, i)
		}
	}
}

func TestEvictionIsNotADeletion(t *testing.T) {
	withFixture(t, shard.NamespacedName, func(f fixture, start func()) {
		var naiveDeletes, deletes, evictions atomic.Int32
		_, err := f.AddEventHandler(cache.ResourceEventHandlerFuncs{DeleteFunc: func(any) { naiveDeletes.Add(1) }})
		must(err)
		aware := informer.HandlerFuncs{EvictFunc: func(kruntime.Object) { evictions.Add(1) }}
		aware.DeleteFunc = func(any) { deletes.Add(1) }
		_, err = f.AddEventHandlerWithResyncPeriod(aware, 0)
		must(err)
		start()
		must(f.client.CoreV1().Pods("shop").Delete(f.t.Context(), nameIn(0, "pod-"), metav1.DeleteOptions{}))
		must(f.client.CoreV1().Pods("shop").Delete(f.t.Context(), nameIn(1, "pod-"), metav1.DeleteOptions{}))
		time.Sleep(3 * time.Minute) // Resyncs must not upset anything.
		held := len(f.GetStore().List())
		f.set(halves[1])
		if naiveDeletes.Load() != 1 || deletes.Load() != 1 || int(evictions.Load()) != held ||
			len(f.GetStore().List()) != 38-held {
			f.t.Errorf("%d and %d deletions, %d evictions of %d, %d left",
				naiveDeletes.Load(), deletes.Load(), evictions.Load(), held, len(f.GetStore().List()))
		}
	})
}

func TestGetTellsNotMineFromNotFound(t *testing.T) {
	withFixture(t, shard.NamespacedName, func(f fixture, start func()) {
		get := func(name string) error { _, err := f.Get("shop", name); return err }
		if err := get(nameIn(0, "pod-")); !errors.Is(err, informer.ErrNotSynced) {
			f.t.Errorf("before the start: %v", err)
		}
		start()
		mine, absent, theirs := get(nameIn(0, "pod-")), get(nameIn(0, "absent-")), get(nameIn(1, "pod-"))
		if mine != nil || !apierrors.IsNotFound(absent) || !errors.Is(theirs, informer.ErrNotOwned) {
			f.t.Errorf("mine: %v; absent: %v; theirs: %v", mine, absent, theirs)
		}
		if owns, err := f.Owns(&metav1.ObjectMeta{Namespace: "shop", Name: nameIn(1, "pod-")}); owns || err != nil {
			f.t.Errorf("Owns says %v, %v", owns, err)
		}
		if err := f.shard.WaitForSync(f.t.Context(), shard.All()); !errors.Is(err, informer.ErrNotOwned) {
			f.t.Errorf("waiting for others' ranges: %v", err)
		}
	})
	withFixture(t, shard.OwnerName, func(f fixture, start func()) {
		start()
		if _, err := f.Get("shop", "absent"); !errors.Is(err, informer.ErrNotInShard) {
			f.t.Errorf("with a key that a name does not tell: %v", err)
		}
	})
}

func TestTransformRunsOnceAndMayDropTheKey(t *testing.T) {
	withFixture(t, shard.Label("team"), func(f fixture, start func()) {
		var calls, deletes atomic.Int32
		must(f.SetTransform(func(obj any) (any, error) {
			calls.Add(1)
			return &metav1.PartialObjectMetadata{
				ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: obj.(*corev1.Pod).Name},
			}, nil
		}))
		_, err := f.AddEventHandler(cache.ResourceEventHandlerFuncs{DeleteFunc: func(any) { deletes.Add(1) }})
		must(err)
		start()
		for team, want := range []int{0, 1, 0} { // Only team-2 hashes into the lower half.
			_, err := f.client.CoreV1().Pods("shop").Update(f.t.Context(), &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
				Name: "pod-0", Labels: map[string]string{"team": []string{"team-1", "team-2", "team-1"}[team]},
			}}, metav1.UpdateOptions{})
			must(err)
			synctest.Wait()
			if len(f.GetStore().List()) != want {
				f.t.Errorf("step %d: the store holds %v", team, f.GetStore().ListKeys())
			}
		}
		f.set(shard.All())
		f.set(shard.None())
		if calls.Load() != 41 || deletes.Load() != 1 || len(f.GetStore().List()) != 0 {
			f.t.Errorf("%d transforms, %d deletions, %d objects", calls.Load(), deletes.Load(), len(f.GetStore().List()))
		}
	})
}

func TestErrorsReachTheHandlerAndAreRetried(t *testing.T) {
	withFixture(t, shard.NamespacedName, func(f fixture, start func()) {
		var seen []string
		must(f.SetWatchErrorHandler(func(r *cache.Reflector, err error) {
			seen = append(seen, r.TypeDescription()+": "+err.Error())
		}))
		lists, watches := 0, 0
		f.client.PrependReactor("list", "pods", func(clienttesting.Action) (bool, kruntime.Object, error) {
			lists++
			return lists%2 == 1, nil, fmt.Errorf("list %d", lists)
		})
		f.client.PrependWatchReactor("pods", func(clienttesting.Action) (bool, watch.Interface, error) {
			watches++
			return watches == 1, nil, errors.New("watch 1")
		})
		start()
		time.Sleep(time.Second)
		f.set(shard.All())
		got := strings.Join(seen, "\n")
		if len(seen) != 3 || !strings.HasSuffix(seen[0], "list 1") || seen[1] != "*v1.Pod: watch 1" ||
			!strings.HasSuffix(seen[2], "list 3") || len(f.GetStore().List()) != 40 {
			f.t.Errorf("%d objects after the errors:\n%s", len(f.GetStore().List()), got)
		}
	})
}

func TestReshardsWithABlockedHandlerLeaveNothingBehind(t *testing.T) {
	withFixture(t, shard.NamespacedName, func(f fixture, start func()) {
		unblock := make(chan struct{})
		var held atomic.Int32
		handler := informer.HandlerFuncs{EvictFunc: func(kruntime.Object) { held.Add(-1) }}
		handler.AddFunc = func(any) { <-unblock; held.Add(1) }
		_, err := f.AddEventHandler(handler)
		must(err)
		start()
		usage := func() (goroutines int, heap uint64) {
			synctest.Wait()
			f.client.ClearActions()
			var stats runtime.MemStats
			runtime.GC()
			runtime.GC()
			runtime.ReadMemStats(&stats)
			return runtime.NumGoroutine(), stats.HeapAlloc
		}
		goroutines, heap := usage()
		for i := range 100 {
			f.set(halves[(i+1)%2])
		}
		close(unblock)
		// The queued pods take 5 MB. What stays is the fake's watchers and the queue's empty slots.
		if afterGoroutines, afterHeap := usage(); afterGoroutines != goroutines || afterHeap > heap+1<<20 ||
			int(held.Load()) != len(f.GetStore().List()) {
			f.t.Errorf("goroutines %d → %d, heap %d → %d, the handler holds %d",
				goroutines, afterGoroutines, heap, afterHeap, held.Load())
		}
	})
}

func TestBadConfigsAreRefused(t *testing.T) {
	client := clientWithPods(0)
	s := informer.NewShard(nil, shard.All(), informer.Options{})
	factory := informers.NewSharedInformerFactory(client, 0)
	factory.Core().V1().Pods().Informer()
	for want, change := range map[string]func(*informer.Config){
		"already has an informer": func(*informer.Config) {},
		"Key is required":         func(c *informer.Config) { c.Key = "" },
		"unknown key":             func(c *informer.Config) { c.Key = "metadata.uid" },
		"informer.From":           func(c *informer.Config) { c.Source = informer.Source{} },
		"resource name":           func(c *informer.Config) { c.Resource.Resource = "" },
		`has no field "spec"`: func(c *informer.Config) {
			c.Key, c.Source.Object = shard.NodeName, &metav1.PartialObjectMetadata{}
		},
	} {
		config := podConfig(client, shard.UID)
		change(&config)
		if _, err := informer.Register(s, factory, config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if err := s.WaitForSync(ctx, shard.All()); err != nil {
		t.Errorf("a refused informer stayed in the shard: %v", err)
	}
}

func TestWaitForHandlersWaitsForOneThatIsBehind(t *testing.T) {
	withFixture(t, shard.NamespacedName, func(f fixture, start func()) {
		blocked := make(chan struct{})
		defer close(blocked)
		slow, err := f.AddEventHandler(cache.ResourceEventHandlerFuncs{DeleteFunc: func(any) { <-blocked }})
		must(err)
		must(f.shard.WaitForHandlers(f.t.Context())) // An informer that has not listed holds nothing up.
		start()
		must(f.client.CoreV1().Pods("shop").Delete(f.t.Context(), nameIn(0, "pod-"), metav1.DeleteOptions{}))
		synctest.Wait()
		brief, cancel := context.WithTimeout(f.t.Context(), time.Minute)
		defer cancel()
		if f.shard.WaitForHandlers(brief) == nil {
			f.t.Error("a blocked handler was not waited for")
		}
		must(f.RemoveEventHandler(slow))
		_, err = f.AddEventHandler(cache.ResourceEventHandlerFuncs{})
		must(err)
		must(f.shard.WaitForHandlers(f.t.Context()))
	})
}
