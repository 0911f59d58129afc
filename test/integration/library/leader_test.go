package library

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// onLeader runs do on the leader, with its informer of ConfigMaps. It must be called after scale.
func (s *scene) onLeader(do func(*node, cache.Informer) error) {
	for _, n := range s.nodes {
		Check(s, n.Add(manager.RunnableFunc(func(ctx context.Context) error {
			informer, err := n.GetCache().GetInformer(ctx, &corev1.ConfigMap{})
			if err != nil {
				return err
			}
			return do(n, informer)
		})))
	}
}

func TestListerOnTheLeaderShowsEveryObject(t *testing.T) {
	onBoth(t, func(s *scene) {
		s.electLeader()
		// The informers of a cache with DefaultNamespaces have no indexer.
		s.managerOptions.Cache = cache.Options{
			DefaultFieldSelector: fields.OneTermEqualSelector("metadata.namespace", s.namespace),
		}
		s.createParents("p")
		s.scale(2)
		listed := make(chan int, 1)
		s.onLeader(func(_ *node, informer cache.Informer) error {
			listed <- len(informer.(toolscache.SharedIndexInformer).GetIndexer().List())
			return nil
		})
		Check(s, expect("objects", <-listed, parents))
	})
}

func TestRequestsFromAHandlerOnTheLeaderAreForwarded(t *testing.T) {
	onBoth(t, func(s *scene) {
		s.electLeader()
		var seen tally
		type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]
		queues := map[int]chan queue{1: make(chan queue, 1), 2: make(chan queue, 1)}
		s.wire = func(n *node) error {
			return n.control(seen.addName, func(b *sharded.Builder) {
				b.WatchesRawSource(source.Func(func(_ context.Context, q queue) error {
					queues[n.id] <- q
					return nil
				}))
			})
		}
		s.createParents("p")
		s.scale(2)
		s.onLeader(func(n *node, informer cache.Informer) error {
			q := <-queues[n.id]
			_, err := informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{AddFunc: func(obj any) {
				q.Add(requestFor(s.namespace, "for-"+obj.(client.Object).GetName())[0])
			}})
			return err
		})
		seen.await(s, parents, "for-")
	})
}

// A process that has lost its leadership must end, and cannot wait for a successor that is slow to sync.
func TestFailedManagerDoesNotWaitForItsSuccessor(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	s.options.Timings.ShutdownTimeout = 5 * time.Minute
	var seen tally
	s.wire = func(n *node) error { return n.control(seen.addName) }
	s.createParents("p")
	n, result := Must(s.newNode())(t), make(chan error, 1)
	go func() { result <- n.Start(t.Context()) }()
	seen.await(t, parents)
	listing, goOn := context.WithCancel(t.Context())
	defer goOn()
	s.wire = func(n *node) error {
		n.net.setIntercept(func(r *http.Request) (*http.Response, error) {
			if strings.HasSuffix(r.URL.Path, "/configmaps") && r.URL.Query().Get("limit") != "1" {
				seen.add("listing")
				<-listing.Done()
			}
			return nil, nil
		})
		return n.control(seen.addName)
	}
	s.start()
	seen.await(t, 1, "listing")
	failure := errors.New("failed")
	Check(t, n.Add(manager.RunnableFunc(func(context.Context) error { return failure })))
	Eventually(t, func() error { return expect("results of Start", len(result), 1) })
	if err := <-result; !errors.Is(err, failure) {
		t.Errorf("Start returned %v", err)
	}
	goOn()
	s.scale(1)
}
