package library

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/internal/group/slots"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// expectOneLeaseEach fails if a replica has had to join its group again.
func (s *scene) expectOneLeaseEach() {
	s.Helper()
	for _, n := range s.nodes {
		if _, losses := n.logs.with("Stopped all work"); losses > 0 {
			s.Errorf("replica %d lost its Lease %d times", n.id, losses)
		}
	}
}

// Each wiring takes longer than a Lease lasts for the objects of one handoff.
func TestSlowProgramCostsNoLease(t *testing.T) {
	const count = 200
	slowly := func(n *node, obj client.Object) {
		time.Sleep(150 * time.Millisecond)
		_ = n.GetClient().Get(context.Background(), client.ObjectKeyFromObject(obj), &corev1.Secret{}) // It only takes time.
	}
	for name, wire := range map[string]func(*node, *sharded.Builder){
		"a predicate": func(n *node, b *sharded.Builder) {
			b.WithEventFilter(predicate.NewPredicateFuncs(func(obj client.Object) bool { slowly(n, obj); return true }))
		},
		"a handler": func(n *node, b *sharded.Builder) {
			b.Watches(&corev1.ConfigMap{}, sharded.WithinShard(handler.EnqueueRequestsFromMapFunc(
				func(_ context.Context, obj client.Object) []reconcile.Request { slowly(n, obj); return nil })))
		},
		"a hook": func(n *node, b *sharded.Builder) {
			b.OnRelease(func(obj client.Object) { slowly(n, obj); slowly(n, obj) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBothModels(t, func(s *scene) {
				var seen tally
				all := s.createMany(count)
				s.managerOptions.GracefulShutdownTimeout = new(5 * time.Minute)
				s.connect = func(_ *node, config *rest.Config) {
					config.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(20, 30)
				}
				s.wire = func(n *node) error { return n.controlNotingValues(&seen, func(b *sharded.Builder) { wire(n, b) }) }
				s.throughScaling(func(round int) {
					for _, parent := range all {
						s.annotate(parent, fmt.Sprint(round))
					}
					Poll(s, time.Second, 3*time.Minute, seen.has(count, fmt.Sprint("value=", round, ";")))
					s.expectOneLeaseEach()
				})
			})
		})
	}
}

// An informer calls these under a mutex, for which fake time does not wait.
func TestSlowTransformOrIndexFunctionCostsNoLease(t *testing.T) {
	t.Parallel()
	for _, what := range []string{"transform", "index"} {
		t.Run(what, func(t *testing.T) {
			onBoth(t, func(s *scene) {
				var seen tally
				s.createParents("p")
				slowly := func(n *node, in string, obj client.Object) {
					if _, isParent := obj.(*corev1.ConfigMap); in == what && isParent && strings.HasPrefix(obj.GetName(), "p") {
						time.Sleep(quick.LeaseDuration / 10)
						_ = n.GetClient().Get(s.Context(), s.key("x"), &corev1.ServiceAccount{}) // It only takes time.
					}
				}
				s.connect = func(n *node, _ *rest.Config) {
					s.managerOptions.Cache.DefaultTransform = func(obj any) (any, error) {
						slowly(n, "transform", obj.(client.Object))
						return obj, nil
					}
				}
				s.wire = func(n *node) error {
					return errors.Join(n.controlNotingValues(&seen), n.GetFieldIndexer().IndexField(s.Context(),
						&corev1.ConfigMap{}, "slow", func(obj client.Object) []string { slowly(n, "index", obj); return nil }))
				}
				s.scale(1)
				seen.await(s, parents)
				s.scale(2)
				s.expectOneLeaseEach()
			})
		})
	}
}

// controlNotingValues builds a controller that records the value of each object, and who saw it.
func (n *node) controlNotingValues(seen *tally, changes ...func(*sharded.Builder)) error {
	return n.control(func(ctx context.Context, r reconcile.Request) error {
		var parent corev1.ConfigMap
		err := n.GetClient().Get(ctx, r.NamespacedName, &parent)
		if err == nil {
			seen.add(r.Name, "value="+valueOf(&parent)+";")
		}
		return client.IgnoreNotFound(err)
	}, changes...)
}

// inUpperHalf returns an object that a second replica takes from the first.
func inUpperHalf(t *testing.T, all []*corev1.ConfigMap) *corev1.ConfigMap {
	locator := Must(shard.NewLocator(shard.NamespacedName, ""))(t)
	for _, parent := range all {
		if halves[1].Contains(Must(locator.Point(parent))(t)) {
			return parent
		}
	}
	t.Fatal("all objects lie in the lower half")
	return nil
}

// createNeighbour makes an object in the same slot as another, so that their contexts can only end together.
func (s *scene) createNeighbour(of, prefix string) *corev1.ConfigMap {
	locator := Must(shard.NewLocator(shard.NamespacedName, ""))(s)
	slotOf := func(name string) int {
		point, _ := locator.PointOfName(s.namespace, name)
		return slots.Of(point)
	}
	for i := 0; ; i++ {
		if neighbour := (&corev1.ConfigMap{ObjectMeta: s.meta(fmt.Sprint(prefix, i))}); slotOf(neighbour.Name) == slotOf(of) {
			s.create(neighbour)
			return neighbour
		}
	}
}

func TestLongWorkDelaysOnlyItsOwnObject(t *testing.T) {
	onBothModels(t, func(s *scene) {
		const long = 90 * time.Second
		var seen tally
		var working atomic.Int32
		all := s.createParents("p")
		slow := inUpperHalf(s.T, all).Name
		all = append(all, s.createNeighbour(slow, "a"), s.createNeighbour(slow, "b"))
		s.wire = func(n *node) error {
			return n.control(func(ctx context.Context, r reconcile.Request) error {
				var parent corev1.ConfigMap
				err := n.GetClient().Get(ctx, r.NamespacedName, &parent)
				if r.Name == slow {
					if working.Add(1) > 1 {
						s.Error("two replicas work on the slow object")
					}
					defer working.Add(-1)
					if seen.change(1, "slow begun") == 1 {
						time.Sleep(long)
						// Its Lease holds, so it may finish.
						err = n.GetClient().Create(context.WithoutCancel(ctx), &corev1.Secret{ObjectMeta: s.meta("result")})
					}
				}
				seen.add(r.Name, "value="+valueOf(&parent)+";")
				return err
			})
		}
		s.scale(1)
		seen.await(s, 1, "slow begun")
		began := time.Now()
		if !s.plain {
			s.start()
		}
		for round := range 3 { // The last comes after the slow reconcile has been cancelled.
			time.Sleep(15 * time.Second)
			for _, parent := range all {
				s.annotate(parent, fmt.Sprint(round))
			}
			Poll(s, time.Second/10, settleTime, seen.has(len(all)-1, fmt.Sprint("value=", round, ";")))
		}
		time.Sleep(long - time.Since(began))
		seen.await(s, len(all), "value=2;")
		Check(s, s.admin.Get(s.Context(), s.key("result"), &corev1.Secret{}))
		s.scale(2)
		s.expectOneLeaseEach()
		if !s.plain {
			Check(s, expect("the old owner's share at the end", s.nodes[0].metric(s.T, "kubeshard_owned_ratio"), 0.5))
		}
	})
}

// The control is leader election, whose process ends when its Lease is lost.
func TestWorkThatOutlastsTheLeaseCannotWrite(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		var seen tally
		var next atomic.Bool
		s.create(&corev1.ConfigMap{ObjectMeta: s.meta("p")})
		ended, end := context.WithCancel(s.Context())
		defer end()
		s.wire = func(n *node) error {
			return n.control(func(context.Context, reconcile.Request) error {
				if n.id > 1 {
					next.Store(true)
					return nil
				}
				direct := Must(client.New(n.GetConfig(), client.Options{HTTPClient: n.GetHTTPClient()}))(s)
				for i := 0; ended.Err() == nil; i++ {
					late, c := next.Load(), []client.Client{n.GetClient(), direct}[i%2]
					err := c.Create(context.Background(), &corev1.Secret{ObjectMeta: s.meta(fmt.Sprint("s", i))})
					seen.add(fmt.Sprint("late=", late, " written=", err == nil, " lost=", errors.Is(err, coordinator.ErrLeaseLost)))
					time.Sleep(100 * time.Millisecond)
				}
				return nil
			})
		}
		old, result := s.startFallible()
		seen.await(s, 1, "written=true")
		old.net.setIntercept(func(r *http.Request) (*http.Response, error) {
			if strings.Contains(r.URL.Path, "/leases") {
				return failure(http.StatusInternalServerError, ""), nil
			}
			return nil, nil
		})
		s.scale(1)
		seen.await(s, 1, "late=true written=false lost=true")
		if err := awaitResult(s.T, result); !errors.Is(err, coordinator.ErrStuck) {
			s.Errorf("Start returned %v", err)
		}
		time.Sleep(time.Second)
		seen.await(s, 0, "late=true written=true")
	})
}
