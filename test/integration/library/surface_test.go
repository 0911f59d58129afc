package library

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"github.com/google/go-cmp/cmp"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// surface is a checklist of an interface's methods. A release of a dependency that adds one fails the test.
type surface struct {
	t       *testing.T
	untried map[string]bool
}

func surfaceOf[T any](t *testing.T) surface {
	s := surface{t, map[string]bool{}}
	for method := range reflect.TypeFor[T]().Methods() {
		s.untried[method.Name] = true
	}
	t.Cleanup(func() {
		if len(s.untried) > 0 && !t.Failed() {
			t.Errorf("these methods of %v were not tried: %v", reflect.TypeFor[T](), slices.Sorted(maps.Keys(s.untried)))
		}
	})
	return s
}

// tried ticks methods off, with the results of trying them.
func (s surface) tried(methods string, results ...error) {
	s.t.Helper()
	for method := range strings.FieldsSeq(methods) {
		delete(s.untried, method)
	}
	if err := errors.Join(results...); err != nil {
		s.t.Errorf("%s: %v", methods, err)
	}
}

func second[T any](_ T, err error) error { return err }

var configMapKind = corev1.SchemeGroupVersion.WithKind("ConfigMap")

// Each object is written and read through one of two replicas, so about half are the other's.
func TestEveryMethodOfTheClient(t *testing.T) {
	onBoth(t, func(s *scene) {
		s.options.For = append(s.options.For, &corev1.ServiceAccount{})
		s.managerOptions.Client.Cache = &client.CacheOptions{Unstructured: true, EnableReadYourWritesConsistency: new(true)}
		s.scale(2)
		ctx, c, methods := s.Context(), s.nodes[0].GetClient(), surfaceOf[client.Client](s.T)
		stored := func(name, want string) error {
			var found corev1.ConfigMap
			err := c.Get(ctx, s.key(name), &found)
			return expect(name, fmt.Sprint(found.Data["v"], apierrors.ReasonForError(err)), want)
		}
		for i := range 8 {
			obj := &corev1.ConfigMap{ObjectMeta: s.meta(fmt.Sprint("p", i)), Data: map[string]string{"v": "created"}}
			methods.tried("Create Get", c.Create(ctx, obj), stored(obj.Name, "created"))
			obj.Data["v"] = "updated"
			methods.tried("Update", c.Update(ctx, obj), stored(obj.Name, "updated"))
			methods.tried("Patch", c.Patch(ctx, obj,
				client.RawPatch("application/merge-patch+json", []byte(`{"data":{"v":"patched"}}`))), stored(obj.Name, "patched"))
			applied := corev1apply.ConfigMap(obj.Name, s.namespace).WithData(map[string]string{"v": "applied"})
			methods.tried("Apply", c.Apply(ctx, applied, client.FieldOwner("test"), client.ForceOwnership),
				stored(obj.Name, "applied"))
			if !s.plain { // controller-runtime's own consistency would wait for this deletion for ever.
				methods.tried("Delete", c.Delete(ctx, obj, client.DryRunAll), stored(obj.Name, "applied"))
			}
			methods.tried("Status", expect("a ConfigMap has no status", apierrors.IsNotFound(c.Status().Update(ctx, obj)), true))
			account := &corev1.ServiceAccount{ObjectMeta: s.meta(obj.Name)}
			s.create(account)
			methods.tried("SubResource", c.SubResource("token").Create(ctx, account, &authenticationv1.TokenRequest{}))
			for _, other := range []client.Object{&unstructured.Unstructured{}, &metav1.PartialObjectMetadata{}} {
				other.GetObjectKind().SetGroupVersionKind(configMapKind)
				Eventually(s, func() error { return c.Get(ctx, s.key(obj.Name), other) })
				methods.tried("Get", expect("the UID in another form", other.GetUID(), obj.UID))
			}
		}
		methods.tried("Delete", c.Delete(ctx, &corev1.ConfigMap{ObjectMeta: s.meta("p7")}), stored("p7", "NotFound"))
		var list corev1.ConfigMapList
		methods.tried("List", c.List(ctx, &list, client.Limit(6)), expect("a limited List", len(list.Items), 6))
		methods.tried("List", c.List(ctx, &list, client.UnsafeDisableDeepCopy), expect("a List", len(list.Items), 7))
		methods.tried("List", expect("a List by no index fails",
			c.List(ctx, &list, client.MatchingFields{"none": "a"}) != nil, true))
		s.managerOptions.Client.Cache = nil // With read-your-writes, controller-runtime refuses DeleteAllOf.
		methods.tried("DeleteAllOf",
			s.start().GetClient().DeleteAllOf(ctx, &corev1.ConfigMap{}, client.InNamespace(s.namespace)),
			s.admin.List(ctx, &list, client.InNamespace(s.namespace)), expect("objects left in any shard", len(list.Items), 0))
		methods.tried("GroupVersionKindFor",
			expect("the kind", Must(c.GroupVersionKindFor(&corev1.ConfigMap{}))(s), configMapKind))
		methods.tried("IsObjectNamespaced", expect("namespaced", Must(c.IsObjectNamespaced(&corev1.ConfigMap{}))(s), true))
		methods.tried("Scheme RESTMapper", expect("known", c.Scheme().Recognizes(configMapKind), true),
			second(c.RESTMapper().RESTMapping(configMapKind.GroupKind())))
	})
}

// The replicas' caches together must show each object once, even after a List has made their stores whole.
func TestEveryMethodOfTheCache(t *testing.T) {
	onBoth(t, func(s *scene) {
		all, ctx, methods := s.createParents("p"), sharded.ShardOnly(s.Context()), surfaceOf[cache.Cache](s.T)
		var shown tally
		s.wire = func(n *node) error {
			note := func(by int, how string) func(any) {
				return func(obj any) { shown.change(by, how, obj.(client.Object).GetName()) }
			}
			for how, i := range map[string]cache.Informer{
				"GetInformer": Must(n.GetCache().GetInformer(ctx, &corev1.ConfigMap{}))(s),
				"ForKind":     Must(n.GetCache().GetInformerForKind(ctx, configMapKind))(s),
			} {
				Must(i.AddEventHandler(evicting(note(1, how), note(-1, how))))(s)
			}
			return n.GetCache().IndexField(ctx, &corev1.ConfigMap{}, "all", func(client.Object) []string {
				return []string{"yes"}
			})
		}
		together := func() error {
			found, listed := 0, 0
			for _, n := range s.nodes {
				var list corev1.ConfigMapList
				Check(s, n.GetCache().List(ctx, &list, client.MatchingFields{"all": "yes"}))
				listed += len(list.Items)
				for _, obj := range all {
					if n.GetCache().Get(ctx, s.key(obj.Name), &corev1.ConfigMap{}) == nil {
						found++
					}
				}
			}
			_, told := shown.with()
			return errors.Join(expect("found", found, parents), expect("listed", listed, parents),
				expect("shown to two handlers", told, 2*parents))
		}
		for _, replicas := range []int{2, 3} {
			s.scale(replicas)
			Eventually(s, together)
			for _, n := range s.nodes {
				Check(s, n.GetClient().List(s.Context(), &corev1.ConfigMapList{}))
			}
			methods.tried("Get List IndexField GetInformer GetInformerForKind", together())
		}
		n := s.nodes[0]
		methods.tried("Start WaitForCacheSync", expect("a second Start fails", n.GetCache().Start(ctx) != nil, true),
			expect("synced", n.GetCache().WaitForCacheSync(ctx), true))
		s.create(&corev1.Secret{ObjectMeta: s.meta("secret")})
		for range 2 {
			Eventually(s, func() error { return n.GetClient().Get(s.Context(), s.key("secret"), &corev1.Secret{}) })
			methods.tried("RemoveInformer", n.GetCache().RemoveInformer(ctx, &corev1.Secret{}))
		}
		s.scale(2) // A removed informer holds no handoff up.
	})
}

func TestEveryMethodOfTheManager(t *testing.T) {
	onBoth(t, func(s *scene) {
		s.createParents("p")
		s.electLeader()
		s.managerOptions.WebhookServer = idleWebhookServer{}
		ready, methods := s.serveProbes(), surfaceOf[manager.Manager](s.T)
		var ran tally
		var allowed atomic.Bool
		s.wire = func(n *node) error {
			methods.tried("AddReadyzCheck", n.AddReadyzCheck("own", func(*http.Request) error {
				return expect("allowed", allowed.Load(), true)
			}))
			methods.tried("AddHealthzCheck AddMetricsServerExtraHandler", n.AddHealthzCheck("ping", healthz.Ping),
				n.AddMetricsServerExtraHandler("/extra", http.NotFoundHandler()))
			return n.Add(manager.RunnableFunc(func(context.Context) error { ran.add("leader"); return nil }))
		}
		s.scale(1)
		methods.tried("AddReadyzCheck", expect("ready", ready(), false))
		allowed.Store(true)
		Eventually(s, func() error { return expect("ready", ready(), true) })
		s.managerOptions.HealthProbeBindAddress = ""
		s.scale(2)
		ctx, n := s.Context(), s.nodes[0]
		<-n.Elected()
		ran.await(s, 1)
		methods.tried("Add Elected", expect("runs of a runnable on the leader", ran.change(0, "leader"), 1))
		methods.tried("Start", expect("a second Start fails", n.Start(ctx) != nil, true))
		for method, reader := range map[string]client.Reader{"GetClient": n.GetClient(), "GetAPIReader": n.GetAPIReader()} {
			var list corev1.ConfigMapList
			methods.tried(method, reader.List(ctx, &list, client.InNamespace(s.namespace)),
				expect("objects", len(list.Items), parents))
		}
		var list corev1.ConfigMapList
		methods.tried("GetFieldIndexer", n.GetFieldIndexer().IndexField(ctx, &corev1.ConfigMap{},
			"late", func(obj client.Object) []string { return []string{obj.GetName()[:2]} }),
			n.GetClient().List(ctx, &list, client.MatchingFields{"late": "p1"}), expect("p1 and p10 to p19",
				len(list.Items), 11))
		methods.tried("GetCache", expect("the cache shows everything", cachedIn(s, n) == parents, s.plain))
		n.GetEventRecorder("new").Eventf(&list.Items[0], nil, corev1.EventTypeNormal, "Tried", "Try", "new")
		//nolint:staticcheck // Operators still call it.
		n.GetEventRecorderFor("old").Event(&list.Items[1], corev1.EventTypeNormal,
			"Tried", "old")
		Eventually(s, func() error {
			var events corev1.EventList
			return errors.Join(s.admin.List(ctx, &events, client.InNamespace(s.namespace),
				client.MatchingFields{"reason": "Tried"}), expect("events", len(events.Items), 2))
		})
		methods.tried("GetEventRecorder GetEventRecorderFor")
		n.GetLogger().Info("tried")
		n.logs.await(s, 1, "tried")
		methods.tried("GetLogger GetControllerOptions",
			expect("workers", n.GetControllerOptions().MaxConcurrentReconciles, 4))
		methods.tried("GetWebhookServer", expect("the server", n.GetWebhookServer(), s.managerOptions.WebhookServer))
		methods.tried("GetConfig GetHTTPClient GetScheme GetRESTMapper",
			second(client.New(n.GetConfig(),
				client.Options{HTTPClient: n.GetHTTPClient(), Scheme: n.GetScheme(), Mapper: n.GetRESTMapper()})),
			expect("the host", n.GetConfig().Host, n.net.config().Host))
		methods.tried("GetConverterRegistry", expect("a registry", n.GetConverterRegistry() != nil, true))
	})
}

// For, Owns, Watches, WatchesRawSource and WithEventFilter have tests of their own too.
func TestEveryMethodOfTheBuilder(t *testing.T) {
	for method := range reflect.TypeFor[*builder.Builder]().Methods() {
		if ours, ok := reflect.TypeFor[*sharded.Builder]().MethodByName(method.Name); !ok ||
			ours.Type.NumIn() != method.Type.NumIn() {
			t.Errorf("our builder lacks %s", method.Name)
		}
	}
	onBoth(t, func(s *scene) {
		s.options.Keys = map[client.Object]shard.Key{
			&corev1.ServiceAccount{}: shard.UID, &corev1.PodTemplate{}: shard.NamespacedName,
		}
		all := s.createParents("p")
		var seen tally
		s.wire = func(n *node) error {
			c, err := sharded.NewControllerManagedBy(n).Named("all").For(&corev1.ConfigMap{}).
				WatchesMetadata(&corev1.ServiceAccount{}, toParent("of-")).
				WithOptions(controller.Options{MaxConcurrentReconciles: 2}).
				WithLogConstructor(func(*reconcile.Request) logr.Logger { return n.GetLogger().WithValues("made", "here") }).
				Build(reconcilerOf(func(ctx context.Context, request reconcile.Request) error {
					account := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ServiceAccount"}}
					hasAccount := n.GetClient().Get(ctx, s.key("of-"+request.Name), account) == nil
					hasTemplate := n.GetClient().Get(ctx, request.NamespacedName, &corev1.PodTemplate{}) == nil
					seen.add(request.Name, fmt.Sprint(hasAccount, hasTemplate))
					logr.FromContextOrDiscard(ctx).Info("reconciled")
					return nil
				}))
			if err != nil {
				return err
			}
			return c.Watch(source.Kind[client.Object](n.GetCache(), &corev1.PodTemplate{},
				sharded.WithinShard(&handler.EnqueueRequestForObject{})))
		}
		s.scale(2)
		for _, parent := range all {
			s.create(&corev1.ServiceAccount{ObjectMeta: s.meta("of-" + parent.Name)})
		}
		seen.await(s, parents, "true false")
		for _, parent := range all {
			s.create(&corev1.PodTemplate{
				ObjectMeta: s.meta(parent.Name),
				Template:   corev1.PodTemplateSpec{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "a", Image: "a"}}}},
			})
		}
		seen.await(s, parents, "true true")
		n := s.nodes[0]
		Check(s, expect("fall backs of the type watched WithinShard", n.fallbacks(s.T, "resource=podtemplates"), 0))
		if lines, _ := n.logs.with("reconciled", `"made"="here"`); lines == 0 {
			s.Error("the log constructor was not used")
		}
		if err := sharded.NewControllerManagedBy(n).For(&corev1.Pod{}).Complete(reconcilerOf(nil)); s.plain != (err == nil) {
			s.Errorf("a For type that is not in the options: %v", err)
		}
	})
}

func TestEveryMethodOfTheInformer(t *testing.T) {
	t.Parallel()
	const count = 20
	net, namespace, methods := newNetwork(t, *usual), newNamespace(t, count), surfaceOf[toolscache.SharedIndexInformer](t)
	net.setIntercept(refuse("/configmaps"))
	x := configMapTrio(t, net.config(), namespace, fields.Everything())
	var seen tally
	var stops []func()
	for number, i := range x.all {
		who := []string{"control", "ours", "ours"}[number]
		note := func(how string) toolscache.ResourceEventHandler {
			return toolscache.ResourceEventHandlerDetailedFuncs{
				AddFunc: func(obj any, initial bool) {
					seen.add(who, how, fmt.Sprint("initial=", initial), obj.(client.Object).GetName())
				},
			}
		}
		removed := Must(i.AddEventHandler(note("removed")))(t)
		methods.tried("AddEventHandler RemoveEventHandler", i.RemoveEventHandler(removed),
			second(i.AddEventHandler(note("plain"))))
		methods.tried("AddEventHandlerWithResyncPeriod", second(i.AddEventHandlerWithResyncPeriod(note("resync"), time.Hour)))
		methods.tried("AddEventHandlerWithOptions",
			second(i.AddEventHandlerWithOptions(note("options"), toolscache.HandlerOptions{})))
		methods.tried("SetWatchErrorHandler SetWatchErrorHandlerWithContext",
			i.SetWatchErrorHandlerWithContext(nil), i.SetWatchErrorHandler(func(*toolscache.Reflector, error) {
				seen.add(fmt.Sprint("error in ", number))
			}))
		methods.tried("SetTransform", i.SetTransform(func(obj any) (any, error) {
			obj.(client.Object).SetGenerateName("transformed")
			return obj, nil
		}))
		methods.tried("AddIndexers", i.AddIndexers(toolscache.Indexers{
			"mark": func(obj any) ([]string, error) { return []string{obj.(client.Object).GetGenerateName()}, nil },
		}))
		stops = append(stops, background(t, func(ctx context.Context) { i.Run(ctx.Done()) }))
	}
	seen.await(t, len(x.all), "error in")
	for _, i := range x.all {
		methods.tried("Run HasSynced", expect("synced with no list", i.HasSynced(), false))
		methods.tried("SetTransform", expect("a late transform fails", i.SetTransform(nil) != nil, true))
		i.RunWithContext(t.Context()) // A second run returns at once, and must leave the first alone.
	}
	net.setIntercept(nil)
	x.await(count)
	for _, who := range []string{"control", "ours"} {
		seen.await(t, 3*count, who, "initial=true")
		seen.await(t, 3*count, who)
	}
	created := Must(admin(t).CoreV1().ConfigMaps(namespace).Create(t.Context(),
		&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "later"}}, metav1.CreateOptions{}))(t)
	seen.await(t, 2*3, "initial=false later")
	var indexed [][]string
	for number, i := range x.all {
		<-i.HasSyncedChecker().Done()
		indexed = append(indexed, Must(i.GetIndexer().IndexKeys("mark", "transformed"))(t))
		if _, has, _ := i.GetStore().Get(created); has {
			Eventually(t, func() error { return expect("the revision", i.LastSyncResourceVersion(), created.ResourceVersion) })
		}
		methods.tried("HasSyncedChecker GetController GetStore LastSyncResourceVersion RunWithContext",
			expect("synced", i.GetController().HasSynced(), true))
		running := !i.IsStopped()
		stops[number]()
		methods.tried("IsStopped", expect("running, then stopped", running && i.IsStopped(), true))
	}
	methods.tried("GetIndexer", expect("the index",
		cmp.Diff(slices.Sorted(slices.Values(indexed[0])), slices.Sorted(slices.Values(slices.Concat(indexed[1:]...)))), ""),
		expect("indexed", len(indexed[0]), count+1))
}

func evicting(add, remove func(any)) toolscache.ResourceEventHandler {
	return informer.HandlerFuncs{
		ResourceEventHandlerFuncs: toolscache.ResourceEventHandlerFuncs{AddFunc: add},
		EvictFunc:                 func(obj runtime.Object) { remove(obj) },
	}
}
