package library

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/examples/controller/api"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

// trio is client-go's informer, as the control, and ours for each half of the same collection.
type trio struct {
	*testing.T
	all    []cache.SharedIndexInformer // the control first
	shards []*informer.Shard
}

func newTrio(
	t *testing.T, config *rest.Config, resource schema.GroupVersionResource, lw *cache.ListWatch, example runtime.Object,
) *trio {
	x := &trio{T: t, all: []cache.SharedIndexInformer{cache.NewSharedIndexInformer(lw, example, 0, cache.Indexers{})}}
	for _, half := range halves {
		s := informer.NewShard(Must(kubernetes.NewForConfig(config))(t).Discovery(), half, informer.Options{})
		source := informer.Source{ListWatch: lw, Object: example}
		x.shards, x.all = append(x.shards, s), append(x.all,
			Must(informer.New(s, informer.Config{Resource: resource, Source: source, Key: shard.NamespacedName}, 0, nil))(t))
	}
	return x
}

func configMapTrio(t *testing.T, config *rest.Config, namespace string, selector fields.Selector) *trio {
	client := Must(kubernetes.NewForConfig(config))(t).CoreV1().RESTClient()
	return newTrio(t, config, configMaps, cache.NewListWatchFromClient(client, "configmaps", namespace, selector),
		&corev1.ConfigMap{})
}

func (x *trio) run() {
	for _, i := range x.all {
		background(x.T, i.RunWithContext)
	}
}

// swap gives each of our informers the other's half.
func (x *trio) swap() {
	first, second := x.shards[0].Ranges(), x.shards[1].Ranges()
	for i, ranges := range []shard.Set{second, first} {
		x.shards[i].SetRanges(shard.All())
		Check(x, x.shards[i].CatchUp(x.Context(), shard.All()))
		x.shards[i].SetRanges(ranges)
	}
}

// await waits until the control holds n objects, and the halves hold the same.
func (x *trio) await(n int) {
	x.Helper()
	Eventually(x, func() error {
		want, got := x.all[0].GetStore().ListKeys(), slices.Concat(x.all[1].GetStore().ListKeys(),
			x.all[2].GetStore().ListKeys())
		slices.Sort(want)
		slices.Sort(got)
		if len(want) != n || !slices.Equal(got, want) {
			return fmt.Errorf("the control holds %d objects of %d, and the halves %d", len(want), n, len(got))
		}
		return nil
	})
}

func TestNamespaceAsAFieldSelector(t *testing.T) {
	t.Parallel()
	// The server's fault shows in one way if the names sort before the namespace's, and in another if they sort after.
	for _, prefix := range []string{"a", "z"} {
		const count = 1400
		namespace, client := newNamespace(t, 0), admin(t)
		Check(t, workload.Parallel(t.Context(), 4, count, func(ctx context.Context, i int) error {
			_, err := client.CoreV1().ConfigMaps(namespace).Create(ctx,
				&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(prefix, i)}}, metav1.CreateOptions{})
			return err
		}))
		for _, name := range []string{"on", "off", "stock"} {
			t.Run(prefix+"/"+name, func(t *testing.T) {
				x := configMapTrio(t, newNetwork(t, name).config(),
					"", fields.OneTermEqualSelector("metadata.namespace", namespace))
				x.run()
				x.await(count)
				x.swap()
				x.await(count)
			})
		}
	}
}

func TestInformerRecoversOnceAnUndecodableObjectIsDeleted(t *testing.T) {
	t.Parallel()
	s := newScene(t, true)
	kind := s.installThings("{strategy: None}")
	scheme := runtime.NewScheme()
	scheme.AddKnownTypeWithName(kind, &api.Bundle{})
	scheme.AddKnownTypeWithName(kind.GroupVersion().WithKind("ThingList"), &api.BundleList{})
	metav1.AddToGroupVersion(scheme, kind.GroupVersion())
	config := server(t, *usual).Config()
	typed := rest.CopyConfig(config)
	typed.GroupVersion, typed.APIPath, typed.ContentType = new(kind.GroupVersion()), "/apis", runtime.ContentTypeJSON
	typed.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	lw := cache.NewListWatchFromClient(Must(rest.RESTClientFor(typed))(t), "things", s.namespace, fields.Everything())
	x := newTrio(t, config, kind.GroupVersion().WithResource("things"), lw, &api.Bundle{})
	x.run()
	x.await(1)

	bad := s.thing(kind, "bad")
	bad.Object["spec"] = map[string]any{"copies": "not a number"}
	s.create(bad)
	Check(t, s.admin.Delete(t.Context(), bad))
	for i := range 10 {
		s.create(s.thing(kind, fmt.Sprint("later", i)))
	}
	x.await(11)
}

func TestInformerGoesOnAfterAWriteIntoItsStore(t *testing.T) {
	t.Parallel()
	namespace := newNamespace(t, 20)
	x := configMapTrio(t, server(t, *usual).Config(), namespace, fields.Everything())
	var writes atomic.Int32
	for _, i := range x.all {
		Must(i.AddEventHandler(cache.ResourceEventHandlerFuncs{UpdateFunc: func(_, obj any) {
			changed := obj.(*corev1.ConfigMap).DeepCopy()
			changed.ResourceVersion = "1"
			Check(t, i.GetStore().Update(changed))
			writes.Add(1)
		}}))(t)
	}
	x.run()
	x.await(20)
	client := admin(t).CoreV1().ConfigMaps(namespace)
	for i := range 20 {
		Must(client.Update(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("c", i)}},
			metav1.UpdateOptions{}))(t)
	}
	Eventually(t, func() error { return expect("writes into the stores", writes.Load(), 40) })
	x.swap()
	Check(t, client.Delete(t.Context(), "c0", metav1.DeleteOptions{}))
	x.await(19)
}

func TestListThatOutlastsTheServersHistoryFinishes(t *testing.T) {
	t.Parallel()
	net := newNetwork(t, *usual)
	net.setIntercept(func(req *http.Request) (*http.Response, error) {
		req.URL.RawQuery = strings.Replace(req.URL.RawQuery, "limit=500", "limit=5", 1)
		if req.URL.Query().Has("continue") {
			return expired(), nil
		}
		return nil, nil
	})
	x := configMapTrio(t, net.config(), newNamespace(t, 40), fields.Everything())
	x.run()
	x.await(40)
	Check(t, expect("a page was refused", slices.ContainsFunc(net.calls(), func(c call) bool {
		return c.status == http.StatusGone
	}), true))
}
