package library

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	corelisters "k8s.io/client-go/listers/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func countOf(ctx context.Context, t *testing.T, r client.Reader, list client.ObjectList, o ...client.ListOption) int {
	t.Helper()
	Check(t, r.List(ctx, list, o...))
	return meta.LenList(list)
}

func TestEveryFormIsCachedForTheReplicasNamespacesAlone(t *testing.T) {
	forms := map[string]func() client.ObjectList{
		"typed":        func() client.ObjectList { return &corev1.SecretList{} },
		"unstructured": func() client.ObjectList { return &unstructured.UnstructuredList{} },
		"metadata":     func() client.ObjectList { return &metav1.PartialObjectMetadataList{} },
	}
	onShardedTenancy(t, func(t *tenancy) {
		secrets := func(form string) client.ObjectList {
			list := forms[form]()
			list.GetObjectKind().SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("SecretList"))
			return list
		}
		var seen tally
		t.wire = func(n *node) error {
			return n.control(func(ctx context.Context, r reconcile.Request) (err error) {
				for form := range forms {
					list := secrets(form)
					err = errors.Join(err, n.GetCache().List(ctx, list, client.InNamespace(r.Namespace)))
					seen.add(r.Namespace, form, fmt.Sprint("count=", meta.LenList(list)))
				}
				return err
			})
		}
		t.throughScaling(func(int) {
			time.Sleep(4 * settleTime)
			Check(t, errors.Join(seen.has(tenants*len(forms))(), seen.has(tenants*len(forms), "count=1")()))
			for form := range forms {
				total := 0
				for _, n := range t.nodes {
					total += countOf(sharded.ShardOnly(t.Context()), t.T, n.GetCache(), secrets(form))
				}
				Check(t, expect(form+" Secrets in all shards", total, tenants+1))
			}
		})
		for _, n := range t.nodes {
			Check(t, expect("fallbacks", n.fallbacks(t.T), 0))
			for _, c := range n.net.calls() {
				if resource := path.Base(c.path); c.query.Has("watch") &&
					!slices.Contains([]string{"configmaps", "secrets", "leases"}, resource) {
					t.Errorf("nobody asked for an informer of %s", resource)
				}
			}
		}
	})
}

func TestReadInAnotherNamespaceCostsThatNamespace(t *testing.T) {
	onTenancies(t, func(t *tenancy) {
		t.useCA(cached)
		t.settle(3)
		t.awaitUsers(tenants, "1")
		_, other := t.ownerOf(t.shared)
		before := other.reads("secrets")
		for round := range 3 {
			time.Sleep(2 * settleTime)
			value := fmt.Sprint("round ", round)
			t.annotate(t.ca(), value)
			time.Sleep(time.Second)
			for _, namespace := range t.namespaces {
				t.annotate(&corev1.ConfigMap{ObjectMeta: t.in(namespace, "user", "")}, value)
			}
			t.awaitUsers(tenants, value)
		}
		Check(t, errors.Join(expect("further requests", other.reads("secrets"), before),
			expect("Secrets that are cached whole", t.wholeObjects("secrets"), 0)))
	})
}

// A webhook reads with a context of its own, in any replica.
func TestReadsOutsideReconcileAreTrueInEveryNamespace(t *testing.T) {
	onTenancies(t, func(t *tenancy) {
		t.useCA(cached)
		t.settle(3)
		c := t.nodes[0].GetClient()
		for range 5 {
			for _, namespace := range t.namespaces {
				var own corev1.Secret
				Check(t, c.Get(t.Context(), client.ObjectKey{Namespace: namespace, Name: "own"}, &own))
				absent := c.Get(t.Context(), client.ObjectKey{Namespace: namespace, Name: "absent"}, &corev1.Secret{})
				Check(t, errors.Join(expect("the value", valueOf(&own), namespace),
					expect("NotFound", apierrors.IsNotFound(absent), true),
					expect("Secrets", countOf(t.Context(), t.T, c, &corev1.SecretList{}, client.InNamespace(namespace)), 1)))
			}
		}
	})
}

func TestListAcrossNamespacesCachesTheTypeOnlyWhileItIsFrequent(t *testing.T) {
	onTenancies(t, func(t *tenancy) {
		t.managerOptions.Cache.DefaultTransform = func(obj any) (any, error) {
			if user, ok := obj.(*corev1.ConfigMap); ok && user.Namespace < "3" {
				user.Annotations["value"] = "transformed"
			}
			return obj, nil
		}
		t.useCA(cached)
		t.settle(3)
		list := func(options ...client.ListOption) int {
			return countOf(t.Context(), t.T, t.nodes[0].GetClient(), &corev1.ConfigMapList{}, options...)
		}
		isWhole := func() bool { return t.wholeObjects("configmaps") > 0 }
		occasional := func() error {
			return errors.Join(expect("by an index", list(client.MatchingFields{"value": "transformed"}), 5),
				expect("with a limit", list(client.Limit(7)), 7), expect("whole", isWhole(), false))
		}
		Check(t, occasional())
		for range 10 {
			Check(t, errors.Join(expect("all", list(), tenants), expect("by a label", list(client.HasLabels{"none"}), 0)))
		}
		Check(t, expect("whole after frequent Lists", isWhole(), !t.plain))
		time.Sleep(90 * time.Second)
		Check(t, occasional())
		if t.nodes[0].GetClient().List(t.Context(), &corev1.ConfigMapList{}, client.MatchingFields{"none": ""}) == nil {
			t.Error("a List by an index that does not exist has succeeded")
		}
	})
}

func TestWholeCacheOfAListedTypeShrinksAgain(t *testing.T) {
	if *forReal {
		t.Skip("it takes a quarter of an hour")
	}
	onShardedModel(t, func(s *scene) {
		var seen tally
		s.createParents("p")
		s.wire = func(n *node) error {
			return n.control(func(_ context.Context, r reconcile.Request) error {
				seen.add(r.Name, fmt.Sprint("by ", n.id))
				return nil
			})
		}
		s.scale(2)
		n := s.nodes[1]
		whole := func() float64 { return n.metric(s.T, "kubeshard_whole_cache_objects") }
		Check(s, expect("objects", countOf(s.Context(), s.T, n.GetCache(), &corev1.ConfigMapList{}), parents))
		time.Sleep(2 * settleTime)
		Check(s, errors.Join(expect("cached whole", whole(), parents), n.logs.has(1, "Caching every", "ShardOnly")()))
		time.Sleep(15 * time.Minute)
		Check(s, expect("cached whole later", whole(), 0))
		s.scale(1)
		seen.await(s, parents, "by 2")
	})
}

func TestEveryReaderOfTheManagerTellsTheTruth(t *testing.T) {
	onBothModels(t, func(s *scene) {
		byNamespace := s.options.Key == "namespaces"
		t := newTenancy(s)
		if !byNamespace {
			t.options.For, t.options.Owns = []client.Object{&corev1.ConfigMap{}}, []client.Object{&corev1.Secret{}}
		}
		t.useCA(live)
		t.settle(3)
		n, ctx := t.nodes[0], t.Context()
		built := Must(client.New(n.GetConfig(), client.Options{Cache: &client.CacheOptions{Reader: n.GetCache()}}))(t)
		informer := func(ctx context.Context) toolscache.SharedIndexInformer {
			return Must(n.GetCache().GetInformer(ctx, &corev1.Secret{}))(t).(toolscache.SharedIndexInformer)
		}
		lister := corelisters.NewSecretLister(informer(ctx).GetIndexer())
		for _, namespace := range t.namespaces {
			Check(t, built.Get(ctx, client.ObjectKey{Namespace: namespace, Name: "user"}, &corev1.ConfigMap{}))
			Must(lister.Secrets(namespace).Get("own"))(t)
		}
		var heard tally
		listen := func(ctx context.Context, who string) {
			Must(informer(ctx).AddEventHandler(toolscache.ResourceEventHandlerFuncs{AddFunc: func(obj any) {
				heard.add(who, obj.(*corev1.Secret).Namespace)
			}}))(t)
		}
		listen(ctx, "all:")
		listen(sharded.ShardOnly(ctx), "shard:")
		own := countOf(sharded.ShardOnly(ctx), t.T, n.GetClient(), &corev1.SecretList{})
		heard.await(t, tenants+1, "all:")
		heard.await(t, own, "shard:")
		Check(t, errors.Join(expect("the shard is all", own == tenants+1, t.plain),
			expect("listed", len(Must(lister.List(t.labels.AsSelector()))(t)), tenants+1),
			expect("the shard's indexer", len(informer(sharded.ShardOnly(ctx)).GetIndexer().List()), own)))
	}, "namespaces", "listed")
}

func TestFurtherCachesRunInEveryReplica(t *testing.T) {
	for name, newCache := range map[string]func(*node, cache.Options) (cache.Cache, error){
		"stock": func(n *node, o cache.Options) (cache.Cache, error) { return cache.New(n.GetConfig(), o) },
		"ours":  func(n *node, o cache.Options) (cache.Cache, error) { return sharded.NewCache(n, o) },
	} {
		t.Run(name, func(t *testing.T) {
			onTenancies(t, func(t *tenancy) {
				t.electLeader()
				further := map[*node]cache.Cache{}
				t.useCA(func(n *node) client.Reader { return further[n] })
				for wire, count := t.wire, 0; count < 3 && (count == 0 || !t.plain); count++ {
					t.wire = func(*node) error { return nil }
					n := Must(t.newNode())(t)
					further[n] = Must(newCache(n, cache.Options{
						ByObject: map[client.Object]cache.ByObject{&corev1.Secret{}: {Label: t.labels.AsSelector()}},
					}))(t)
					Check(t, errors.Join(n.Add(further[n]), wire(n)))
					t.nodes = append(t.nodes, n)
				}
				for _, n := range t.nodes {
					t.run(n)
				}
				t.settle(3)
				t.awaitUsers(tenants, "1")
				total := 0
				for _, c := range further {
					total += countOf(sharded.ShardOnly(t.Context()), t.T, c, &corev1.SecretList{})
				}
				Check(t, expect("the cache is sharded", total == tenants+1, name == "ours" || t.plain))
				if name == "stock" || t.plain {
					return
				}
				for _, n := range t.nodes {
					n.net.setLag(4*time.Second, "secrets")
				}
				t.annotate(t.ca(), "2")
				t.mu.Lock()
				clear(t.saw)
				t.mu.Unlock()
				moving := countOf(sharded.ShardOnly(t.Context()), t.T, t.nodes[0].GetCache(), &corev1.ConfigMapList{})
				t.scale(2)
				time.Sleep(settleTime)
				t.awaitUsers(moving, "2")
			})
		})
	}
}

func TestChildThatIsWatchedByItsMetadataIsFetchedSo(t *testing.T) {
	onBoth(t, func(s *scene) {
		var requests tally
		s.wire = func(n *node) error {
			n.net.setIntercept(func(r *http.Request) (*http.Response, error) {
				if path.Base(r.URL.Path) == "secrets" {
					requests.add(fmt.Sprint("metadata=", isForMetadata(r)))
				}
				return nil, nil
			})
			return n.control(func(context.Context, reconcile.Request) error { return nil },
				func(b *sharded.Builder) { b.Owns(&corev1.Secret{}, builder.OnlyMetadata) })
		}
		s.scale(2)
		requests.await(s, 1, "metadata=true")
		Check(s, requests.has(0, "metadata=false")())
	})
}

func isForMetadata(r *http.Request) bool {
	return strings.Contains(r.Header.Get("Accept"), "PartialObjectMetadata")
}
