package library

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	clientfeatures "k8s.io/client-go/features"
	featuretesting "k8s.io/client-go/features/testing"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/metadata/metadatainformer"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var halves = shard.All().Split(2)

func configMapConfig(client kubernetes.Interface, namespace string, key shard.Key) informer.Config {
	return informer.Config{Resource: configMaps, Source: informer.From(client.CoreV1().ConfigMaps(namespace)), Key: key}
}

// namesIn asks the patched server which of the namespace's objects lie in the ranges.
func namesIn(t *testing.T, namespace string, key shard.Key, ranges shard.Set, labelSelector string) (names []string) {
	t.Helper()
	text := Must(shard.Selector{Key: key, Ranges: ranges}.Text())(t)
	for _, item := range Must(Must(kubernetes.NewForConfig(server(t, "on").Config()))(t).CoreV1().ConfigMaps(namespace).
		List(t.Context(), metav1.ListOptions{ShardSelector: text, LabelSelector: labelSelector}))(t).Items {
		names = append(names, namespace+"/"+item.Name)
	}
	return names
}

func expectKeys(t *testing.T, store cache.Store, want []string) {
	t.Helper()
	if got := slices.Sorted(slices.Values(store.ListKeys())); !slices.Equal(got, want) {
		t.Errorf("the store holds %v, want %v", got, want)
	}
}

func TestEveryKindOfInformerOnEveryServer(t *testing.T) {
	namespace := newNamespace(t, 40)
	for _, tc := range []struct {
		server string
		key    shard.Key
		modes  [3]string // typed, dynamic, metadata
	}{
		{"on", shard.NamespacedName, [3]string{"server", "server", "server"}},
		{"off", shard.NamespacedName, [3]string{"local", "local", "local"}},
		{"off", shard.UID, [3]string{"local", "local", "local"}},
		{"stock", shard.UID, [3]string{"server", "server", "unproven"}},
		{"stock", shard.OwnerName, [3]string{"local", "local", "local"}},
		{"stock-v1.38", shard.UID, [3]string{"server", "server", "server"}},
		{"stock-v1.38", shard.OwnerName, [3]string{"local", "local", "local"}},
		{"stock-off", shard.UID, [3]string{"local", "local", "local"}},
	} {
		for _, watchList := range []bool{true, false} {
			t.Run(fmt.Sprint(tc.server, "/", tc.key, "/WatchList=", watchList), func(t *testing.T) {
				featuretesting.SetFeatureDuringTest(t, clientfeatures.WatchListClient, watchList)
				net, registry, stop := newNetwork(t, tc.server), prometheus.NewRegistry(), t.Context().Done()
				client := Must(kubernetes.NewForConfig(net.config()))(t)
				dynamicClient, metadataClient := Must(dynamic.NewForConfig(net.config()))(t),
					Must(metadata.NewForConfig(net.config()))(t)
				s := informer.NewShard(client.Discovery(), halves[0], informer.Options{Metrics: registry})
				config := configMapConfig(client, namespace, tc.key)
				config.TweakListOptions = func(o *metav1.ListOptions) {
					o.LabelSelector, o.FieldSelector = "parity=0", "metadata.name!=absent"
				}

				typed := informers.NewSharedInformerFactory(client, 0)
				Must(informer.Register(s, typed, config))(t)
				whole := typed.Core().V1().Namespaces().Lister()
				config.Source = informer.From(dynamicClient.Resource(configMaps).Namespace(namespace))
				dynamicFactory := Must(informer.Overlay(s,
					dynamicinformer.NewDynamicSharedInformerFactory(dynamicClient, 0), 0, config))(t)
				config.Source = informer.From(metadataClient.Resource(configMaps).Namespace(namespace))
				metadataFactory := Must(informer.Overlay(s,
					metadatainformer.NewSharedInformerFactory(metadataClient, 0), 0, config))(t)
				wholeMetadata := metadataFactory.ForResource(corev1.SchemeGroupVersion.WithResource("namespaces")).Lister()
				for _, factory := range []interface {
					Start(<-chan struct{})
					Shutdown()
				}{typed, dynamicFactory, metadataFactory} {
					factory.Start(stop)
					t.Cleanup(factory.Shutdown)
				}
				typed.WaitForCacheSync(stop)
				metadataFactory.WaitForCacheSync(stop)

				for _, ranges := range []shard.Set{halves[0], halves[1], shard.All().Split(4)[0].Union(halves[1])} {
					s.SetRanges(ranges)
					Check(t, s.WaitForSync(t.Context(), ranges))
					want := namesIn(t, namespace, tc.key, ranges, "parity=0")
					expectKeys(t, dynamicFactory.ForResource(configMaps).Informer().GetStore(), want)
					expectKeys(t, metadataFactory.ForResource(configMaps).Informer().GetStore(), want)
					if listed := Must(typed.Core().V1().ConfigMaps().Lister().ConfigMaps(namespace).
						List(labels.Everything()))(t); len(listed) != len(want) {
						t.Errorf("the lister has %d objects, want %d", len(listed), len(want))
					}
					if !ranges.Equal(halves[0]) {
						continue
					}
					for _, mode := range tc.modes {
						if got := gather(t, registry).
							Sum("kubeshard_informers", "mode="+mode); int(got) != strings.Count(strings.Join(tc.modes[:], " "), mode) {
							t.Errorf("%v informers are in the mode %s, want %v", got, mode, tc.modes)
						}
					}
				}
				Must(whole.Get("kube-system"))(t)
				Must(wholeMetadata.Get("kube-system"))(t)
				if i := slices.IndexFunc(net.calls(), func(c call) bool { return c.status >= 400 }); i >= 0 {
					t.Errorf("a request failed: %v", net.calls()[i])
				}
			})
		}
	}
}

func TestCustomResourceOnEveryServer(t *testing.T) {
	namespace := newNamespace(t, 0)
	Check(t, bundles.Install(t.Context(), server(t, *usual).Config()))
	Check(t, bundles.Create(t.Context(), Must(bundles.Client(server(t, *usual).Config()))(t), namespace, 20, 0))
	for name, mode := range map[string]string{"on": "server", "off": "local", "stock": "unproven"} {
		t.Run(name, func(t *testing.T) {
			config, total := newNetwork(t, name).config(), 0
			for _, half := range halves {
				registry := prometheus.NewRegistry()
				s := informer.NewShard(Must(kubernetes.NewForConfig(config))(t).Discovery(), half,
					informer.Options{Metrics: registry})
				source := informer.From(Must(dynamic.NewForConfig(config))(t).Resource(bundles.Resource).Namespace(namespace))
				i := Must(informer.New(s, informer.Config{Resource: bundles.Resource, Source: source, Key: shard.UID}, 0, nil))(t)
				background(t, i.RunWithContext)
				Check(t, s.WaitForSync(t.Context(), half))
				for _, obj := range i.GetStore().List() {
					total++
					if !Must(i.Owns(obj.(*unstructured.Unstructured)))(t) {
						t.Errorf("%v is not in the shard", obj)
					}
				}
				if gather(t, registry).Sum("kubeshard_informers", "mode="+mode, "resource=bundles") != 1 {
					t.Errorf("the mode is not %s: %v", mode, gather(t, registry))
				}
			}
			if total != 20 {
				t.Errorf("the halves hold %d of 20 objects", total)
			}
		})
	}
}

func TestEmptyShardsSync(t *testing.T) {
	client, namespace := admin(t), newNamespace(t, 1)
	total := 0
	for _, ranges := range append(shard.All().Split(4), shard.None()) {
		i := Must(informer.New(informer.NewShard(client.Discovery(), ranges, informer.Options{}),
			configMapConfig(client, namespace, shard.UID), 0, nil))(t)
		background(t, i.RunWithContext)
		cache.WaitForCacheSync(t.Context().Done(), i.HasSynced)
		total += len(i.GetStore().List())
	}
	if total != 1 {
		t.Errorf("the shards hold %d objects", total)
	}
}

func TestWatchResumesFromTheList(t *testing.T) {
	namespace, net := newNamespace(t, 1100), newNetwork(t, "off")
	client := Must(kubernetes.NewForConfig(net.config()))(t)
	victim := strings.TrimPrefix(namesIn(t, namespace, shard.UID, halves[0], "")[0], namespace+"/")
	var once sync.Once
	net.setIntercept(func(req *http.Request) (resp *http.Response, err error) {
		if req.URL.Query().Has("watch") {
			once.Do(func() {
				err = admin(t).CoreV1().ConfigMaps(namespace).Delete(t.Context(), victim, metav1.DeleteOptions{})
			})
		}
		return nil, err
	})
	logger := ktesting.NewLogger(t, ktesting.NewConfig(ktesting.BufferLogs(true), ktesting.Verbosity(0)))
	s := informer.NewShard(client.Discovery(), halves[0], informer.Options{})
	i := Must(informer.New(s, configMapConfig(client, namespace, shard.UID), 0, nil))(t)
	seen := record(t, i)
	background(t, func(ctx context.Context) { i.RunWithContext(klog.NewContext(ctx, logger)) })
	Eventually(t, func() error {
		if len(seen.of("delete")) != 1 {
			return errors.New("the object that was deleted between list and watch is a ghost")
		}
		return nil
	})
	want := namesIn(t, namespace, shard.UID, halves[0], "")
	expectKeys(t, i.GetStore(), want)
	lists := slices.DeleteFunc(net.calls(), func(c call) bool { return !c.isList() })
	if len(seen.of("add")) != len(want)+1 || len(seen.of("update")) != 0 || len(lists) != 3 {
		t.Errorf("%d adds and %d updates of %d objects, from %d pages",
			len(seen.of("add")), len(seen.of("update")), len(want)+1, len(lists))
	}
	if log := logger.GetSink().(ktesting.Underlier).GetBuffer().String(); strings.Count(log, `mode="local"`) != 1 {
		t.Errorf("the mode is not logged once:\n%s", log)
	}
}

// The limits are nginx's defaults.
func TestMoreRangesThanAProxyAllows(t *testing.T) {
	net, namespace := newNetwork(t, *usual), newNamespace(t, 60)
	net.afterEach(http.MethodGet, "configmaps", func(r *http.Response) {
		if line, headers := len(r.Request.URL.RequestURI()), len(fmt.Sprint(r.Header)); line > 8<<10 || headers > 4<<10 {
			t.Errorf("a request line has %d bytes, and the headers of its response %d", line, headers)
		}
	})
	client := Must(kubernetes.NewForConfig(net.config()))(t)
	ranges, want := shard.None(), []string{}
	for i, part := range shard.All().Split(600) {
		if i%2 == 0 {
			ranges = ranges.Union(part)
		}
	}
	for _, part := range ranges.Split(2) {
		want = append(want, namesIn(t, namespace, shard.UID, part, "")...)
	}
	s := informer.NewShard(client.Discovery(), ranges, informer.Options{RequireServerFiltering: true})
	i := Must(informer.New(s, configMapConfig(client, namespace, shard.UID), 0, nil))(t)
	background(t, i.RunWithContext)
	Check(t, s.WaitForSync(t.Context(), ranges))
	newNamespace(t, 0) // Only a watch can now show that the informer is up to date.
	Check(t, s.CatchUp(t.Context(), ranges))
	expectKeys(t, i.GetStore(), slices.Sorted(slices.Values(want)))
}

func TestFallbackCanBeAnError(t *testing.T) {
	client, namespace := Must(kubernetes.NewForConfig(newNetwork(t, "off").config()))(t), newNamespace(t, 20)
	for _, key := range []shard.Key{shard.UID, shard.NamespacedName} {
		s := informer.NewShard(client.Discovery(), halves[0], informer.Options{RequireServerFiltering: true})
		i, errs := Must(informer.New(s, configMapConfig(client, namespace, key), 0, nil))(t), make(chan error, 100)
		Check(t, i.SetWatchErrorHandler(func(_ *cache.Reflector, err error) { errs <- err }))
		stop := background(t, i.RunWithContext)
		if err := <-errs; !errors.Is(err, informer.ErrNotFiltered) || i.HasSynced() {
			t.Errorf("%s: %v", key, err)
		}
		stop()
	}
}

func TestDeleteCollectionStaysInTheShard(t *testing.T) {
	for _, name := range []string{"on", "off", "stock", "stock-off"} {
		t.Run(name, func(t *testing.T) {
			client, namespace := Must(kubernetes.NewForConfig(newNetwork(t, name).config()))(t), newNamespace(t, 20)
			doomed, kept := namesIn(t, namespace, shard.UID, halves[0], ""), namesIn(t, namespace, shard.UID, halves[1], "")
			s, objects := informer.NewShard(client.Discovery(), halves[0],
				informer.Options{}), client.CoreV1().ConfigMaps(namespace)
			var once sync.Once
			deleted := Must(informer.DeleteCollection(t.Context(), s, configMapConfig(client, namespace, shard.UID),
				metav1.DeleteOptions{},
				func(ctx context.Context, _, name string, options metav1.DeleteOptions) error {
					// The first object is replaced, just before its deletion, by one of the other shard.
					once.Do(func() {
						for !slices.Contains(namesIn(t, namespace, shard.UID, halves[1], ""), namespace+"/"+name) {
							Check(t, objects.Delete(ctx, name, metav1.DeleteOptions{}))
							Must(objects.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}},
								metav1.CreateOptions{}))(t)
						}
					})
					return objects.Delete(ctx, name, options)
				}))(t)
			want := slices.Sorted(slices.Values(append(kept, doomed[0])))
			if left := namesIn(t, namespace, shard.UID, shard.All(), ""); !slices.Equal(left, want) || deleted != len(doomed)-1 {
				t.Errorf("deleted %d and left %v, want %v", deleted, left, want)
			}
		})
	}
}

// heldLists delays the answers to lists while hold is set, so that they are stale when they arrive.
type heldLists struct {
	corev1client.ConfigMapInterface
	hold           *atomic.Bool
	listed, resume chan struct{}
}

func (h heldLists) List(ctx context.Context, options metav1.ListOptions) (*corev1.ConfigMapList, error) {
	list, err := h.ConfigMapInterface.List(ctx, options)
	if h.hold.Swap(false) {
		close(h.listed)
		<-h.resume
	}
	return list, err
}

func TestStaleListDoesNotReviveAnEvictedObject(t *testing.T) {
	client, namespace := admin(t), newNamespace(t, 0)
	objects := heldLists{client.CoreV1().ConfigMaps(namespace), &atomic.Bool{}, make(chan struct{}), make(chan struct{})}
	// With xxh64, team-2 is in the second quarter and team-1 in the third.
	quarters := shard.All().Split(4)
	inTeam := func(team string) *corev1.ConfigMap {
		return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "mover", Labels: map[string]string{"team": team}}}
	}
	Must(objects.Create(t.Context(), inTeam("team-2"), metav1.CreateOptions{}))(t)
	s := informer.NewShard(client.Discovery(), halves[1], informer.Options{})
	i := Must(informer.New(s, informer.Config{
		Resource: configMaps, Source: informer.From(objects), Key: shard.Label("team"),
	}, 0, nil))(t)
	background(t, i.RunWithContext)
	Check(t, s.WaitForSync(t.Context(), halves[1]))

	objects.hold.Store(true)
	s.SetRanges(halves[1].Union(quarters[1]))
	<-objects.listed
	Must(objects.Update(t.Context(), inTeam("team-1"), metav1.UpdateOptions{}))(t)
	Eventually(t, func() error {
		_, err := i.Get(namespace, "mover")
		return err
	})
	s.SetRanges(quarters[3].Union(quarters[1]))
	Check(t, s.WaitForSync(t.Context(), quarters[3]))
	close(objects.resume)
	Check(t, s.WaitForSync(t.Context(), quarters[1]))
	expectKeys(t, i.GetStore(), nil)
}
