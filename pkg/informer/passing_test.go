package informer_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/kubernetes/scheme"
	restfake "k8s.io/client-go/rest/fake"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

var (
	byTeam = shard.Label("team")
	thirds = shard.All().Split(3)
)

// lagging is an informer by label, on a server that does not filter. Its lists are always empty. The first is at
// revision 10 and the others are at 20, and the watch brings only what the test sends.
type lagging struct {
	*informer.Informer
	t      *testing.T
	shard  *informer.Shard
	events chan watch.Event
}

func startLagging(t *testing.T, server informer.Discovery, ranges shard.Set) lagging {
	l := lagging{t: t, shard: informer.NewShard(server, ranges, informer.Options{}), events: make(chan watch.Event)}
	revision := "10"
	lw := &cache.ListWatch{
		ListWithContextFunc: func(context.Context, metav1.ListOptions) (runtime.Object, error) {
			defer func() { revision = "20" }()
			return &corev1.PodList{ListMeta: metav1.ListMeta{ResourceVersion: revision}}, nil
		},
		WatchFuncWithContext: func(context.Context, metav1.ListOptions) (watch.Interface, error) {
			stream := watch.NewRaceFreeFake()
			go func() {
				for {
					select {
					case event := <-l.events:
						stream.Action(event.Type, event.Object)
					case <-t.Context().Done():
						return
					}
				}
			}()
			return stream, nil
		},
	}
	var err error
	l.Informer, err = informer.New(l.shard, informer.Config{
		Resource: corev1.SchemeGroupVersion.WithResource("pods"),
		Source:   informer.Source{ListWatch: lw, Object: &corev1.Pod{}}, Key: byTeam,
	}, 0, nil)
	must(err)
	must(l.SetWatchErrorHandler(func(*cache.Reflector, error) {}))
	go l.RunWithContext(t.Context())
	must(l.shard.WaitForSync(t.Context(), ranges))
	synctest.Wait()
	return l
}

func stockDiscovery() informer.Discovery {
	return discovery.NewDiscoveryClient(&restfake.RESTClient{
		NegotiatedSerializer: scheme.Codecs, Resp: &http.Response{StatusCode: http.StatusNotFound, Body: http.NoBody},
	})
}

// send delivers an event of the one pod, with a label that puts it in a third of the hash space.
func (l lagging) send(eventType watch.EventType, revision string, third int) {
	locator, _ := shard.NewLocator(byTeam, "")
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web", ResourceVersion: revision}}
	for i := 0; ; i++ {
		pod.Labels = map[string]string{"team": fmt.Sprint(i)}
		if point, _ := locator.Point(pod); thirds[third].Contains(point) {
			break
		}
	}
	l.events <- watch.Event{Type: eventType, Object: pod}
	synctest.Wait()
}

func (l lagging) set(ranges shard.Set) {
	l.shard.SetRanges(ranges)
	must(l.shard.WaitForSync(l.t.Context(), ranges))
	synctest.Wait()
}

// listen adds a handler, and returns a check of what it has been told and of how many objects the store holds.
func (l lagging) listen() (expect func(told string, stored int)) {
	var told []string
	note := func(format string, objects ...any) {
		for i, obj := range objects {
			if pod, ok := obj.(*corev1.Pod); ok {
				objects[i] = pod.ResourceVersion
			} else {
				objects[i] = "?"
			}
		}
		told = append(told, fmt.Sprintf(format, objects...))
	}
	_, err := l.AddEventHandler(informer.HandlerFuncs{
		ResourceEventHandlerFuncs: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(obj any) { note("add %s", obj) },
			UpdateFunc: func(old, obj any) { note("update %s to %s", old, obj) },
			DeleteFunc: func(obj any) { note("delete %s", obj) },
		},
		EvictFunc: func(obj runtime.Object) { note("evict %s", obj) },
	})
	must(err)
	return func(want string, stored int) {
		l.t.Helper()
		synctest.Wait()
		if got, held := strings.Join(told, ", "), len(l.GetStore().List()); got != want || held != stored {
			l.t.Errorf("told %q with %d stored, want %q with %d", got, held, want, stored)
		}
	}
}

func TestObjectThatAListDidNotFind(t *testing.T) {
	both := thirds[0].Union(thirds[1])
	for name, goOn := range map[string]func(l lagging, expect func(string, int)){
		"is deleted, and its name reused after the list": func(l lagging, expect func(string, int)) {
			l.send(watch.Modified, "12", 0)
			expect("add 11, update 11 to 12", 0)
			l.send(watch.Deleted, "20", 0)
			l.send(watch.Added, "21", 1)
			expect("add 11, update 11 to 12, delete 20, add 21", 1)
		},
		"is evicted": func(l lagging, expect func(string, int)) {
			l.set(thirds[0])
			expect("add 11, evict 11", 0)
		},
		"outlasts the server's history": func(l lagging, expect func(string, int)) {
			l.events <- watch.Event{Type: watch.Error, Object: &apierrors.NewResourceExpired("old").ErrStatus}
			time.Sleep(time.Minute)
			expect("add 11, delete ?", 0)
		},
		"moves to a range that was gained since": func(l lagging, expect func(string, int)) {
			l.set(shard.All())
			l.send(watch.Modified, "12", 2)
			expect("add 11, delete 11, add 12", 1)
		},
		"gets new handlers": func(l lagging, _ func(string, int)) {
			early := l.listen()
			l.send(watch.Modified, "12", 1)
			late := l.listen()
			l.send(watch.Deleted, "13", 1)
			early("add 12, delete 13", 0)
			late("", 0)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := startLagging(t, stockDiscovery(), both)
				expect := l.listen()
				must(l.shard.CatchUp(t.Context(), thirds[1]))
				l.send(watch.Added, "11", 1)
				expect("add 11", 0)
				if reached := l.GetStore().LastStoreSyncResourceVersion(); reached != "11" {
					t.Errorf("the store is at %q", reached)
				}
				goOn(l, expect)
			})
		})
	}
}

func TestObjectThatMovedOutOfAGainedRangeIsNotTakenForGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startLagging(t, stockDiscovery(), thirds[0])
		expect := l.listen()
		l.set(thirds[0].Union(thirds[1]))
		l.send(watch.Added, "11", 1)
		expect("add 11", 1)
		l.send(watch.Modified, "12", 0)
		expect("add 11, update 11 to 12", 1)
	})
}

// A test may give the objects of a fake client any version.
func TestObjectOfAFakeClientIsAlwaysStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := startLagging(t, nil, thirds[0])
		expect := l.listen()
		must(l.shard.CatchUp(t.Context(), thirds[0]))
		l.send(watch.Added, "11", 0)
		expect("add 11", 1)
	})
}
