package library

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// Under the UID key, a request that is placed by its name must not pass for a deletion when that place changes hands.
func TestMappedRequestIsNoDeletionAfterAHandoff(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		s.createParents("p")
		sameName := handler.EnqueueRequestsFromMapFunc(func(_ context.Context, obj client.Object) []reconcile.Request {
			return requestFor(obj.GetNamespace(), obj.GetName())
		})
		s.wire = func(n *node) error {
			return n.control(func(ctx context.Context, r reconcile.Request) error {
				if apierrors.IsNotFound(n.GetClient().Get(ctx, r.NamespacedName, &corev1.ConfigMap{})) {
					s.Errorf("%s exists, and was not found", r.Name)
				}
				if n.GetClient().Get(ctx, r.NamespacedName, &corev1.Secret{}) == nil {
					seen.add(r.Name)
				}
				return nil
			}, func(b *sharded.Builder) { b.Watches(&corev1.Secret{}, sameName) })
		}
		s.scale(2)
		for i := range parents {
			s.create(&corev1.Secret{ObjectMeta: s.meta(fmt.Sprint("p", i))})
		}
		seen.await(s, parents)
		s.scale(4)
		time.Sleep(settleTime) // Forwarded requests would arrive now.
	}, shard.UID)
}

func TestRequestOfAHandWrittenHandlerReachesTheOwner(t *testing.T) {
	onBoth(t, func(s *scene) {
		var seen tally
		s.wire = func(n *node) error {
			byHand := source.Func(func(ctx context.Context, q workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
				secrets, err := n.GetCache().GetInformer(sharded.ShardOnly(ctx), &corev1.Secret{})
				if err != nil {
					return err
				}
				_, err = secrets.AddEventHandler(toolscache.ResourceEventHandlerFuncs{AddFunc: func(obj any) {
					q.Add(requestFor(s.namespace, "for-"+obj.(client.Object).GetName())[0])
				}})
				return err
			})
			return n.control(seen.addName, func(b *sharded.Builder) { b.WatchesRawSource(byHand) })
		}
		s.scale(3)
		for i := range parents {
			s.create(&corev1.Secret{ObjectMeta: s.meta(fmt.Sprint("s", i))})
		}
		seen.await(s, parents)
	})
}

func TestOneShardsObjectRefutesAnOwnerIndexForAll(t *testing.T) {
	onBoth(t, func(s *scene) {
		var found tally
		var names []string
		for _, parent := range s.createParents("p") {
			names = append(names, parent.Name)
		}
		shared := &corev1.Secret{ObjectMeta: s.meta("shared")}
		shared.Labels = map[string]string{"shared": "true"}
		s.wire = func(n *node) error {
			Check(s, n.GetFieldIndexer().IndexField(s.Context(), &corev1.Secret{}, "parent", func(obj client.Object) []string {
				if controller := metav1.GetControllerOf(obj); controller != nil {
					return []string{controller.Name}
				}
				if obj.GetLabels()["shared"] != "" {
					return names
				}
				return nil
			}))
			return n.control(func(ctx context.Context, r reconcile.Request) error {
				var list corev1.SecretList
				err := n.GetClient().List(ctx, &list, client.InNamespace(r.Namespace), client.MatchingFields{"parent": r.Name})
				if len(list.Items) == 1 {
					found.add(r.Name)
				}
				return err
			})
		}
		if s.plain {
			s.create(shared) // Nothing would make a plain manager reconcile again.
		}
		s.scale(3)
		if !s.plain {
			s.create(shared)
		}
		found.await(s, parents)
	})
}

// postRequests forwards requests for objects that do not exist, as another replica would.
func (s *scene) postRequests(queue string) {
	locator := Must(shard.NewLocator(shard.NamespacedName, ""))(s)
	var letters []string
	for i := range parents {
		name := fmt.Sprint("gone", i)
		point, _ := locator.PointOfName(s.namespace, name)
		letters = append(letters, fmt.Sprintf(`{"queue":%q,"namespace":%q,"name":%q,"point":"%d"}`,
			queue, s.namespace, name, point))
	}
	lease := &coordinationv1.Lease{ObjectMeta: s.meta("g.requests-x")}
	lease.Labels = map[string]string{"kubeshard.io/requests": "g"}
	lease.Annotations = map[string]string{"kubeshard.io/requests": "[" + strings.Join(letters, ",") + "]"}
	s.create(lease)
}

func TestRequestsSurviveARetryOfTheirCollection(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	var seen tally
	s.wire = func(n *node) error { return n.control(seen.addName) }
	s.scale(1)
	var once sync.Once
	s.nodes[0].net.afterEach(http.MethodDelete, "leases/g.requests-", func(response *http.Response) {
		once.Do(func() {
			response.StatusCode = http.StatusServiceUnavailable
			response.Header.Set("Retry-After", "0")
		})
	})
	s.postRequests("configmaps/configmap")
	seen.await(t, parents)
}

func (t *tally) addName(_ context.Context, r reconcile.Request) error {
	t.add(r.Name)
	return nil
}

// controlNotingGone builds a controller that records whether each object is gone.
func (n *node) controlNotingGone(seen *tally, changes ...func(*sharded.Builder)) error {
	return n.control(func(ctx context.Context, request reconcile.Request) error {
		err := n.GetClient().Get(ctx, request.NamespacedName, &corev1.ConfigMap{})
		seen.add(request.Name, fmt.Sprint("gone=", apierrors.IsNotFound(err)))
		return client.IgnoreNotFound(err)
	}, changes...)
}

func (s *scene) deleteParents() {
	var list corev1.ConfigMapList
	Check(s, s.admin.List(s.Context(), &list, client.InNamespace(s.namespace)))
	for _, parent := range list.Items {
		Check(s, s.admin.Delete(s.Context(), &parent))
	}
}

func (s *scene) awaitNoParents(n *node) {
	Eventually(s, func() error {
		var list corev1.ConfigMapList
		err := n.GetCache().List(sharded.ShardOnly(s.Context()), &list)
		return errors.Join(err, expect("cached objects", len(list.Items), 0))
	})
}

func TestDeletionThatAHandlerIsLateToSeeIsReconciled(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		handedOff, release := context.WithCancel(s.Context())
		defer release()
		slow := predicate.Funcs{DeleteFunc: func(event.DeleteEvent) bool {
			<-handedOff.Done()
			return true
		}}
		s.wire = func(n *node) error {
			return n.controlNotingGone(&seen, func(b *sharded.Builder) { b.WithEventFilter(slow) })
		}
		s.createParents("p")
		s.scale(1)
		seen.await(s, parents, "gone=false")
		s.deleteParents()
		s.awaitNoParents(s.nodes[0])
		s.scale(2)
		time.Sleep(3 * time.Minute) // The old owner has long since forwarded what it knew of.
		release()
		seen.await(s, parents, "gone=true")
	})
}

// The old owner has not heard of the deletions when it lets go, and the new owner never saw the objects.
func TestDeletionThatAWatchIsLateToBringIsReconciled(t *testing.T) {
	for name, holdUp := range map[string]func(*network){
		"it lags": func(n *network) { n.setLag(20*time.Second, "configmaps") },
		"the server is busy": func(n *network) {
			until := time.Now().Add(20 * time.Second)
			n.setIntercept(func(r *http.Request) (*http.Response, error) {
				if strings.HasSuffix(r.URL.Path, "/configmaps") && time.Now().Before(until) {
					return failure(http.StatusTooManyRequests, ""), nil
				}
				return nil, nil
			})
			n.disconnectFrom("/configmaps")
		},
	} {
		t.Run(name, func(t *testing.T) { onBothModels(t, func(s *scene) { s.deleteBeforeAHandoff(holdUp) }) })
	}
}

func (s *scene) deleteBeforeAHandoff(holdUp func(*network)) {
	var seen tally
	s.wire = func(n *node) error { return n.controlNotingGone(&seen) }
	s.createParents("p")
	s.scale(1)
	seen.await(s, parents, "gone=false")
	holdUp(s.nodes[0].net)
	s.deleteParents()
	s.scale(2)
	seen.await(s, parents, "gone=true")
}

// The old owner has let go, and the next stops while it is still catching up. Only that one hears of the deletions.
func TestDeletionInAnAbandonedHandoffIsReconciled(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	var seen tally
	s.wire = func(n *node) error { return n.controlNotingGone(&seen) }
	s.createParents("p")
	s.scale(1)
	seen.await(s, parents, "gone=false")
	old := s.nodes[0]
	s.wire = func(n *node) error {
		n.net.setIntercept(func(r *http.Request) (*http.Response, error) {
			catchesUp := strings.HasSuffix(r.URL.Path, "/configmaps") && r.URL.Query().Get("limit") == "1"
			if catchesUp && gather(t, old.registry).Sum("kubeshard_owned_ratio") < 1 {
				<-r.Context().Done()
			}
			return nil, nil
		})
		return n.controlNotingGone(&seen)
	}
	next := s.start()
	Eventually(t, func() error {
		var list corev1.ConfigMapList
		if err := old.GetCache().List(sharded.ShardOnly(t.Context()), &list); err != nil || len(list.Items) == parents {
			return fmt.Errorf("the old owner still caches everything: %w", err)
		}
		return nil
	})
	s.deleteParents()
	s.awaitNoParents(next)
	if _, gone := seen.with("gone=true"); gone >= parents {
		t.Fatal("the handoff was not held up, so this test shows nothing")
	}
	next.stop()
	seen.await(s, parents, "gone=true")
}

func TestRequestThatIsCollectedDuringAHandoffIsPassedOn(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		var seen tally
		collecting, collected := make(chan struct{}, 10), make(chan struct{})
		s.wire = func(n *node) error {
			n.net.setIntercept(func(r *http.Request) (*http.Response, error) {
				switch {
				case n.id == 1 && r.Method == http.MethodDelete && strings.Contains(r.URL.Path, "requests-"):
					collecting <- struct{}{}
					<-collected
				case n.id == 2 && strings.Contains(r.URL.RawQuery, "requests"):
					<-collected // It must not see the Lease before that is deleted.
					time.Sleep(300 * time.Millisecond)
				}
				return nil, nil
			})
			return n.control(seen.addName)
		}
		s.scale(1)
		s.postRequests("configmaps/configmap")
		<-collecting
		s.scale(2)
		close(collected)
		seen.await(s, parents)
	})
}

func TestReadGoesOnWhenTheInformerThatItWaitsForIsRemoved(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	s.wire = func(n *node) error { return n.control(func(context.Context, reconcile.Request) error { return nil }) }
	s.scale(2)
	n, ctx := s.nodes[1], t.Context()
	Check(t, n.GetClient().List(ctx, &corev1.ServiceAccountList{}))
	n.net.setLag(time.Hour, "serviceaccounts")
	s.create(&corev1.ServiceAccount{ObjectMeta: s.meta("late")})
	s.scale(1) // The next read must catch up, and cannot.
	brief, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
	defer cancel()
	if n.GetClient().List(brief, &corev1.ServiceAccountList{}) == nil {
		t.Fatal("a cache that is behind was read after a handoff")
	}
	Check(t, n.GetCache().RemoveInformer(ctx, &corev1.ServiceAccount{}))
	n.net.setLag(0, "serviceaccounts")
	patient, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	Check(t, n.GetClient().Get(patient, s.key("late"), &corev1.ServiceAccount{}))
}

func TestRequestsAreForwardedWhenTheBaseContextEndsWithTheSignal(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	var seen tally
	s.wire = func(n *node) error {
		return n.control(func(ctx context.Context, r reconcile.Request) error {
			err := n.GetClient().Get(ctx, r.NamespacedName, &corev1.ConfigMap{})
			if apierrors.IsNotFound(err) && n.id == 2 {
				seen.add(r.Name, "cleaned")
				return nil
			}
			seen.add(r.Name, fmt.Sprint("gone=", apierrors.IsNotFound(err)))
			return err
		})
	}
	base, signal := context.WithCancel(t.Context())
	defer signal()
	s.managerOptions.BaseContext = func() context.Context { return base }
	s.createParents("p")
	s.scale(1)
	seen.await(t, parents, "gone=false")
	s.deleteParents()
	seen.await(t, parents, "gone=true")
	s.managerOptions.BaseContext = nil
	s.scale(2)
	signal()
	s.scale(1)
	seen.await(t, parents, "cleaned")
}
