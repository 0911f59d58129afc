package library

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	logf "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// eachField runs a test for the fields of Options that its key lists. It fails if a field has none, as one that a newer
// dependency has added.
func eachField[Options any](t *testing.T, tests map[string]func(*testing.T)) {
	var tested []string
	for names, test := range tests {
		tested = append(tested, strings.Fields(names)...)
		t.Run(strings.Fields(names)[0], test)
	}
	for field := range reflect.TypeFor[Options]().Fields() {
		if field.IsExported() && !slices.Contains(tested, field.Name) {
			t.Errorf("%s has no test", field.Name)
		}
	}
}

func inModels(test func(*scene)) func(*testing.T) {
	return func(t *testing.T) { onBothModels(t, test) }
}

func inShardedModels(test func(*scene)) func(*testing.T) {
	return func(t *testing.T) { onShardedModel(t, test) }
}

func onServer(test func(*scene)) func(*testing.T) {
	return func(t *testing.T) { onBoth(t, test) }
}

// reconcileAll runs three replicas until they have reconciled the parents, and returns those.
func (s *scene) reconcileAll(seen *tally) []*corev1.ConfigMap {
	all := s.createParents("p")
	s.wire = func(n *node) error { return n.controlNotingValues(seen, ownsSecrets) }
	s.scale(3)
	seen.await(s, parents)
	return all
}

// countedTransport stands for an HTTP client of the program's own.
type countedTransport struct {
	next http.RoundTripper
	seen *tally
}

func (c countedTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	c.seen.add(r.Method, r.URL.Path, fmt.Sprint("watch=", r.URL.Query().Has("watch")))
	return c.next.RoundTrip(r)
}

func (s *scene) countedClient(seen *tally) *http.Client {
	return &http.Client{Transport: countedTransport{Must(rest.TransportFor(server(s.T, *usual).Config()))(s), seen}}
}

// expectOnlyEven wants the even parents, and no others, to be reconciled and to be found by every replica.
func expectOnlyEven(configure func(*scene, labels.Selector, fields.Selector)) func(*testing.T) {
	return inModels(func(s *scene) {
		var seen tally
		var odd []fields.Selector
		for i := range parents {
			parent := &corev1.ConfigMap{ObjectMeta: s.meta(fmt.Sprint("p", i))}
			if parent.Labels = map[string]string{"even": fmt.Sprint(i%2 == 0)}; i%2 == 1 {
				odd = append(odd, fields.OneTermNotEqualSelector("metadata.name", parent.Name))
			}
			s.create(parent)
		}
		configure(s, labels.SelectorFromSet(labels.Set{"even": "true"}), fields.AndSelectors(odd...))
		s.wire = func(n *node) error { return n.control(seen.addName) }
		s.scale(3)
		for i := range parents {
			err := s.nodes[0].GetClient().Get(s.Context(), s.key(fmt.Sprint("p", i)), &corev1.ConfigMap{})
			Check(s, errors.Join(client.IgnoreNotFound(err), expect(fmt.Sprint("p", i, " is found"), err == nil, i%2 == 0)))
		}
		time.Sleep(settleTime)
		seen.await(s, parents/2)
	})
}

func TestEveryFieldOfTheCachesOptions(t *testing.T) {
	eachField[cache.Options](t, map[string]func(*testing.T){
		"DefaultLabelSelector DefaultNamespaces": expectOnlyEven(func(s *scene, even labels.Selector, _ fields.Selector) {
			s.managerOptions.Cache.DefaultLabelSelector = even
		}),
		"DefaultFieldSelector": expectOnlyEven(func(s *scene, _ labels.Selector, even fields.Selector) {
			s.managerOptions.Cache.DefaultFieldSelector = even
		}),
		"ByObject": expectOnlyEven(func(s *scene, even labels.Selector, _ fields.Selector) {
			s.managerOptions.Cache.ByObject = map[client.Object]cache.ByObject{&corev1.ConfigMap{}: {Label: even}}
		}),
		"HTTPClient": inModels(func(s *scene) {
			var requests tally
			s.managerOptions.Cache.HTTPClient = s.countedClient(&requests)
			s.reconcileAll(&tally{})
			requests.await(s, 1, "configmaps watch=true")
			Check(s, expect("requests beside the cache's client", s.nodes[0].reads("configmaps"), 0))
		}),
		"Scheme Mapper": inModels(func(s *scene) {
			mapper := meta.NewDefaultRESTMapper(nil)
			s.managerOptions.Cache.Scheme, s.managerOptions.Cache.Mapper = runtime.NewScheme(), mapper
			Check(s, corev1.AddToScheme(s.managerOptions.Cache.Scheme))
			for _, kind := range []string{"ConfigMap", "Secret"} {
				mapper.Add(corev1.SchemeGroupVersion.WithKind(kind), meta.RESTScopeNamespace)
			}
			s.reconcileAll(&tally{})
			if err := s.nodes[0].GetCache().List(s.Context(), &corev1.ServiceAccountList{}); !meta.IsNoMatchError(err) {
				s.Errorf("a type that the mapper lacks: %v", err)
			}
		}),
		"SyncPeriod": inModels(func(s *scene) {
			var seen tally
			s.managerOptions.Cache.SyncPeriod = new(10 * time.Second)
			s.reconcileAll(&seen)
			time.Sleep(settleTime)
			seen.reset()
			time.Sleep(35 * time.Second)
			if distinct, total := seen.with(); distinct != parents || total < 2*parents || total > 4*parents {
				s.Errorf("%d objects were reconciled %d times in three and a half periods", distinct, total)
			}
		}),
		"ReaderFailOnMissingInformer": inModels(func(s *scene) {
			s.managerOptions.Cache.ReaderFailOnMissingInformer = true
			s.reconcileAll(&tally{})
			var missing *cache.ErrResourceNotCached
			if err := s.nodes[0].GetClient().List(s.Context(), &corev1.ServiceAccountList{}); !errors.As(err, &missing) {
				s.Errorf("a type with no informer: %v", err)
			}
		}),
		"DefaultTransform": inModels(func(s *scene) {
			s.managerOptions.Cache.DefaultTransform = func(obj any) (any, error) {
				obj.(client.Object).SetAnnotations(map[string]string{"value": "transformed"})
				return obj, nil
			}
			for _, parent := range s.reconcileAll(&tally{}) {
				Check(s, s.nodes[0].GetClient().Get(s.Context(), s.key(parent.Name), parent))
				Check(s, expect("the value", valueOf(parent), "transformed"))
			}
		}),
		"DefaultWatchErrorHandler": inModels(func(s *scene) {
			var failures tally
			s.managerOptions.Cache.DefaultWatchErrorHandler = func(_ context.Context, r *toolscache.Reflector, err error) {
				failures.add(r.TypeDescription(), fmt.Sprint(strings.Contains(err.Error(), "Forbidden")))
			}
			s.reconcileAll(&tally{})
			s.nodes[0].net.setIntercept(refuse("/secrets"))
			s.nodes[0].net.disconnect()
			failures.await(s, 1, "Secret true")
		}),
		"DefaultUnsafeDisableDeepCopy": inModels(func(s *scene) {
			s.managerOptions.Cache.DefaultUnsafeDisableDeepCopy = new(true)
			s.annotate(s.reconcileAll(&tally{})[0], "x")
			s.scale(1)
			var first, second corev1.ConfigMap
			Eventually(s, func() error {
				c := s.nodes[0].GetClient()
				return errors.Join(c.Get(s.Context(), s.key("p0"), &first), c.Get(s.Context(), s.key("p0"), &second),
					expect("the value", valueOf(&first), "x"),
					expect("the two maps", fmt.Sprintf("%p", first.Annotations), fmt.Sprintf("%p", second.Annotations)))
			})
		}),
		// There is no control, since the streaming list of a plain informer ends with a bookmark.
		"DefaultEnableWatchBookmarks": inShardedModels(func(s *scene) {
			var seen tally
			s.managerOptions.Cache.DefaultEnableWatchBookmarks = new(false)
			s.expectWorkGoesOn(s.reconcileAll(&seen), &seen)
			for _, c := range s.nodes[0].net.calls() {
				if strings.HasSuffix(c.path, "/configmaps") && c.query.Has("allowWatchBookmarks") {
					s.Errorf("a watch asks for bookmarks: %v", c.query)
				}
			}
		}),
		"NewInformer": inShardedModels(func(s *scene) {
			s.managerOptions.Cache.NewInformer = toolscache.NewSharedIndexInformer
			if _, err := s.newNode(); err == nil || !strings.Contains(err.Error(), "cannot use cache.Options.NewInformer") {
				s.Errorf("got %v", err)
			}
		}),
	})
}

// withOptions runs three replicas of a controller with some options, until it has begun on every parent.
func (s *scene) withOptions(options controller.Options, each func(context.Context, reconcile.Request) error) {
	var begun tally
	s.createParents("p")
	s.wire = func(n *node) error {
		return n.control(func(ctx context.Context, r reconcile.Request) error {
			begun.add(r.Name)
			return each(ctx, r)
		}, func(b *sharded.Builder) { b.WithOptions(options) })
	}
	s.scale(3)
	begun.await(s, parents)
}

func succeed(context.Context, reconcile.Request) error { return nil }

func TestEveryFieldOfTheControllersOptions(t *testing.T) {
	eachField[controller.Options](t, map[string]func(*testing.T){
		"SkipNameValidation": inModels(func(s *scene) {
			n, name := Must(s.newNode())(s), fmt.Sprint("unique", names.Add(1))
			build := func(skip bool) error {
				return builderOf(n).Named(name).WithOptions(controller.Options{SkipNameValidation: &skip}).
					Complete(reconcilerOf(succeed))
			}
			Check(s, errors.Join(build(false), build(true), expect("a second use fails", build(false) != nil, true)))
		}),
		"MaxConcurrentReconciles": inModels(func(s *scene) {
			var working tally
			s.withOptions(controller.Options{MaxConcurrentReconciles: parents}, func(context.Context, reconcile.Request) error {
				working.add("now")
				defer working.change(-1, "now")
				time.Sleep(settleTime)
				return nil
			})
			if now := working.change(0, "now"); now <= 3*s.managerOptions.Controller.MaxConcurrentReconciles {
				s.Errorf("%d reconciles run at once", now)
			}
		}),
		"CacheSyncTimeout": inModels(func(s *scene) {
			s.wire = func(n *node) error {
				n.net.setIntercept(refuse("/configmaps"))
				return builderOf(n).WithOptions(controller.Options{CacheSyncTimeout: settleTime}).Complete(reconcilerOf(succeed))
			}
			began := time.Now()
			_, result := s.startFallible()
			if err := awaitResult(s.T, result); err == nil || time.Since(began) > 3*settleTime {
				s.Errorf("after %v: %v", time.Since(began), err)
			}
		}),
		"RecoverPanic RateLimiter": inModels(func(s *scene) {
			var calls tally
			s.withOptions(controller.Options{
				RecoverPanic: new(true),
				RateLimiter:  workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](settleTime, settleTime),
			}, func(_ context.Context, r reconcile.Request) error { calls.add(r.Name); panic("again") })
			time.Sleep(2 * settleTime)
			calls.reset()
			time.Sleep(4 * settleTime)
			if distinct, total := calls.with(); distinct != parents || total < 3*parents || total > 5*parents {
				s.Errorf("%d objects were tried %d times in four periods", distinct, total)
			}
		}),
		// A sharded controller runs on every replica, so it is always warm.
		"NeedLeaderElection EnableWarmup": onServer(func(s *scene) {
			s.electLeader()
			s.withOptions(controller.Options{NeedLeaderElection: new(true), EnableWarmup: new(true)}, succeed)
		}),
		"Reconciler": inShardedModels(func(s *scene) {
			var seen tally
			s.createParents("p")
			s.wire = func(n *node) error {
				return builderOf(n).WithOptions(controller.Options{Reconciler: reconcilerOf(seen.addName)}).Complete(nil)
			}
			s.scale(2)
			seen.await(s, parents)
		}),
		"NewQueue": inModels(func(s *scene) {
			var taken tally
			s.withOptions(controller.Options{
				NewQueue: func(string, workqueue.TypedRateLimiter[reconcile.Request]) requestQueue {
					return observedQueue{priorityqueue.New[reconcile.Request](""), func(r reconcile.Request, _ int) {
						taken.add(r.Name)
					}}
				},
			}, succeed)
			taken.await(s, parents, "p")
		}),
		"UsePriorityQueue": inModels(func(s *scene) {
			var count, place atomic.Int32
			options := controller.Options{UsePriorityQueue: new(false), MaxConcurrentReconciles: 1}
			s.createParents("p")
			s.wire = func(n *node) error {
				return n.control(func(_ context.Context, r reconcile.Request) error {
					if count.Add(1); r.Name == "new" {
						place.Store(count.Load())
					}
					time.Sleep(time.Second / 2)
					return nil
				}, func(b *sharded.Builder) { b.WithOptions(options) })
			}
			s.scale(1)
			time.Sleep(time.Second)
			s.create(&corev1.ConfigMap{ObjectMeta: s.meta("new")})
			Eventually(s, func() error { return expect("the new object's place", place.Load(), parents+1) })
		}),
		"Logger LogConstructor": inModels(func(s *scene) {
			var logs tally
			s.withOptions(controller.Options{
				Logger:         logs.logger(),
				LogConstructor: func(r *reconcile.Request) logr.Logger { return logs.logger().WithValues("own", r != nil) },
			}, func(ctx context.Context, r reconcile.Request) error {
				logf.FromContext(ctx).Info(r.Name + "!")
				return nil
			})
			logs.await(s, 1, `"p7!"`, `"own"=true`)
		}),
		"ReconciliationTimeout": inModels(func(s *scene) {
			var ended tally
			s.withOptions(controller.Options{ReconciliationTimeout: time.Second, MaxConcurrentReconciles: parents},
				func(ctx context.Context, r reconcile.Request) error {
					<-ctx.Done()
					ended.add(r.Name, fmt.Sprint(errors.Is(ctx.Err(), context.DeadlineExceeded)))
					return nil
				})
			ended.await(s, parents, "true")
		}),
	})
}
