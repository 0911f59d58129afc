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

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func noteNames(seen *tally) func(context.Context, reconcile.Request) error {
	return func(_ context.Context, r reconcile.Request) error {
		seen.add(r.Name)
		return nil
	}
}

// startFallible starts a replica that is not among the scene's nodes, and returns the result of its Start.
func (s *scene) startFallible() (*node, <-chan error) {
	n, result := Must(s.newNode())(s), make(chan error, 1)
	n.stop = background(s.T, func(ctx context.Context) { result <- n.Start(ctx) })
	return n, result
}

func awaitResult(t *testing.T, result <-chan error) error {
	t.Helper()
	select {
	case err := <-result:
		return err
	case <-time.After(time.Minute):
		t.Fatal("Start has not returned")
		return nil
	}
}

// status is what `kubectl shard status` shows of the group in a namespace.
func status(t *testing.T, namespace string) groupstatus.Group {
	list := Must(admin(t).CoordinationV1().Leases(namespace).List(t.Context(),
		metav1.ListOptions{LabelSelector: "kubeshard.io/group"}))(t)
	return append(groupstatus.Describe(list.Items, time.Now()), groupstatus.Group{})[0]
}

func awaitState(t *testing.T, namespace, state, reason string) {
	t.Helper()
	Eventually(t, func() error {
		replicas := status(t, namespace).Replicas
		for _, r := range replicas {
			if r.State == state && strings.Contains(r.Reason, reason) {
				return nil
			}
		}
		return fmt.Errorf("no replica is %s because of %q: %+v", state, reason, replicas)
	})
}

func TestOnlyReplicaThatMayNotListExits(t *testing.T) {
	for _, resource := range []string{"configmaps", "secrets"} {
		t.Run(resource, func(t *testing.T) {
			onBoth(t, func(s *scene) {
				s.managerOptions.Controller.CacheSyncTimeout = 2 * time.Second
				s.wire = func(n *node) error {
					n.net.setIntercept(refuse("/" + resource))
					return n.control(noteNames(&tally{}), ownsSecrets)
				}
				_, result := s.startFallible()
				if err := awaitResult(s.T, result); err == nil || !strings.Contains(err.Error(), "timed out waiting for") {
					s.Errorf("Start returned %v", err)
				}
			})
		})
	}
}

func TestReplicaThatCannotStartTakesNothing(t *testing.T) {
	t.Parallel()
	for resource, reason := range map[string]string{
		"configmaps": "failed to list configmaps", "serviceaccounts": "failed to list serviceaccounts",
	} {
		t.Run(resource, func(t *testing.T) {
			t.Parallel()
			s := newScene(t, false)
			var seen tally
			s.wire = func(n *node) error {
				if n.id == 3 {
					n.net.setIntercept(refuse("/" + resource))
				}
				return n.control(noteNames(&seen), func(b *sharded.Builder) {
					b.Watches(&corev1.ServiceAccount{}, handler.Funcs{})
				})
			}
			s.scale(2)
			sick, _ := s.startFallible()
			awaitState(t, s.namespace, groupstatus.Unable, reason)
			s.scale(1)
			s.createParents("p")
			seen.await(t, parents)
			sick.logs.await(t, 1, "Unable to work", reason)

			sick.net.setIntercept(nil)
			s.nodes = append(s.nodes, sick)
			s.scale(2)
		})
	}
}

func TestReplicaWhoseInformerFailsGivesItsShareUp(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	var seen tally
	s.wire = func(n *node) error { return n.control(noteNames(&seen)) }
	s.scale(2)
	sick := s.nodes[1]
	sick.net.setIntercept(refuse("/configmaps"))
	sick.net.disconnect()
	s.createParents("p")
	seen.await(t, parents)
	awaitState(t, s.namespace, groupstatus.Unable, "Forbidden")
	sick.logs.await(t, 1, "giving the share up")
	sick.net.setIntercept(nil)
	s.scale(2)
}

// stuckCache never catches up.
type stuckCache struct{ slowCache }

func (*stuckCache) WaitForSync(context.Context, shard.Set) error { return nil }
func (*stuckCache) CatchUp(context.Context, shard.Set) error     { return errors.New("frozen") }

func TestRangeThatIsClaimedAndIdleIsShownAndGoesElsewhere(t *testing.T) {
	g := newGroup(t)
	healthy := g.join()
	g.settle(healthy)
	g.join(func(o *coordinator.Options) { o.Cache = &stuckCache{} })
	Eventually(t, func() error {
		return errors.Join(expect("the metric", gather(t, healthy.registry).Sum("kubeshard_unowned_ratio"), 0.5),
			expect("the gap", status(t, g.namespace).Gaps.Share, 0.5))
	})
	Eventually(t, func() error { return expect("the healthy replica's share", healthy.Owned().Fraction(), 1) })
}

func TestRollingUpdateAddsAController(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	var seen tally
	s.options.Owns = nil
	controllers := func(types ...client.Object) {
		s.options.For = types
		s.wire = func(n *node) (err error) {
			for _, obj := range types {
				err = errors.Join(err, sharded.NewControllerManagedBy(n).For(obj).Complete(reconcilerOf(noteNames(&seen))))
			}
			return err
		}
	}
	controllers(&corev1.ConfigMap{})
	s.scale(2)
	for i := range parents {
		s.create(&corev1.Secret{ObjectMeta: s.meta(fmt.Sprint("secret", i))})
	}
	controllers(&corev1.ConfigMap{}, &corev1.Secret{})
	s.start()
	Poll(t, 20*time.Millisecond, 2*time.Minute, seen.has(parents, "secret")) // The old ones wait four Lease durations.
	awaitState(t, s.namespace, groupstatus.Standby, "it does not work on secrets")
	s.start()
	s.scale(2)

	controllers(&corev1.ServiceAccount{})
	_, result := s.startFallible()
	if err := awaitResult(t, result); !errors.Is(err, coordinator.ErrIncompatible) ||
		!strings.Contains(err.Error(), "they do not work on serviceaccounts") {
		t.Errorf("Start returned %v", err)
	}
}

func TestReconcileThatWillNotStopEndsStart(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	var running tally
	s.wire = func(n *node) error {
		return n.control(func(context.Context, reconcile.Request) error {
			running.add("")
			<-t.Context().Done()
			return nil
		})
	}
	s.create(&corev1.ConfigMap{ObjectMeta: s.meta("p")})
	n, result := s.startFallible()
	running.await(t, 1)
	n.net.setIntercept(refuse(""))
	if err := awaitResult(t, result); !errors.Is(err, coordinator.ErrStuck) {
		t.Errorf("Start returned %v", err)
	}
}

func TestLateCreateMakesNoSecondOwner(t *testing.T) {
	g := newGroup(t)
	late := make(chan *coordinationv1.Lease, 1)
	var delayed atomic.Bool
	old := g.joinThrough(func(r *http.Request) (*http.Response, error) {
		if r.Method != http.MethodPost || delayed.Swap(true) {
			return nil, nil
		}
		late <- leaseIn(t, r)
		return nil, context.DeadlineExceeded
	}, slowTimings)
	g.settle(old)
	old.cutOff(true)
	for _, lease := range g.list() {
		if !strings.HasSuffix(lease.Name, ".plan") {
			Check(t, g.leases.Delete(t.Context(), lease.Name, metav1.DeleteOptions{}))
		}
	}
	Must(g.leases.Create(t.Context(), <-late, metav1.CreateOptions{}))(t)
	expectTakeover(t, old, g.join())
}

func TestOnlyThePlannerAndItsDeputiesWatchTheGroup(t *testing.T) {
	g := newGroup(t)
	members := []*member{g.join()}
	g.settle(members...)
	for range 5 {
		members = append(members, g.join(func(o *coordinator.Options) { o.Timings.RenewPeriod = quick.RenewDeadline / 3 }))
	}
	g.settle(members...)
	Eventually(t, func() error {
		watching := 0
		for _, m := range members {
			watching += m.net.watching("kubeshard.io/group=g")
		}
		return expect("watches of the group", watching, 3)
	})
}
