package library

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// balancedScene has nine namespaces whose names FNV1a puts in one slot, with four ConfigMaps each.
// Its Reconcile keeps its context, as a controller with a loop for each object does.
type balancedScene struct {
	*scene
	namespaces []string
	// loops counts the contexts that have not ended, by namespace, name and replica. starts counts them all.
	loops, starts tally
	work          func(reconcile.Request) reconcile.Result
}

func newBalancedScene(t *testing.T) *balancedScene {
	t.Parallel()
	s := &balancedScene{
		scene: newScene(t, false), work: func(reconcile.Request) reconcile.Result { return reconcile.Result{} },
	}
	s.options.Key, s.options.Hash, s.options.Owns, s.options.Balancing = shard.Namespace, shard.FNV1a, nil,
		&coordinator.Balancing{}
	for i := range 9 {
		namespace := fmt.Sprint(s.namespace, "-", i)
		s.create(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}})
		for j := range 4 {
			s.create(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprint("c", j)}})
		}
		s.namespaces, s.managerOptions.Cache.DefaultNamespaces[namespace] = append(s.namespaces, namespace), cache.Config{}
	}
	s.wire = func(n *node) error {
		return builderOf(n).Complete(reconcile.Func(func(ctx context.Context, r reconcile.Request) (reconcile.Result, error) {
			loop := []string{r.Namespace + "/" + r.Name, fmt.Sprint("by=", n.id, ";")}
			s.starts.add(loop...)
			s.loops.add(loop...)
			context.AfterFunc(ctx, func() { s.loops.change(-1, loop...) })
			return s.work(r), nil
		}))
	}
	return s
}

// awaitLoops waits until each replica, in order of their start, has loops for that many objects.
func (s *balancedScene) awaitLoops(want ...int) {
	s.Helper()
	Eventually(s, func() error {
		got := make([]int, len(want))
		for i := range got {
			got[i], _ = s.loops.with(fmt.Sprint("by=", i+1, ";"))
		}
		if !slices.Equal(got, want) {
			return fmt.Errorf("the replicas have %v objects, want %v", got, want)
		}
		return nil
	})
}

func TestBalancingSplitsASlot(t *testing.T) {
	s := newBalancedScene(t)
	s.start()
	s.awaitLoops(36)
	Eventually(t, func() error { return expect("a measured load", status(t, s.namespace).Replicas[0].Load != nil, true) })
	time.Sleep(quick.LeaseDuration) // The first measurement may have seen only some of the objects.
	s.start()
	s.start()
	s.awaitLoops(12, 12, 12)
	// A namespace that has stayed with the first replica throughout kept its contexts, and so was not enqueued again.
	for _, namespace := range s.namespaces {
		kept, _ := s.loops.with(namespace+"/", "by=1;")
		if _, all := s.starts.with(namespace + "/"); kept > 0 && all == 4 {
			return
		}
	}
	t.Error("every namespace was reconciled again")
}

func TestBusyKeyGetsAReplicaToItselfAndIsNamed(t *testing.T) {
	s := newBalancedScene(t)
	s.work = func(r reconcile.Request) reconcile.Result {
		if r.Namespace != s.namespaces[4] {
			return reconcile.Result{}
		}
		time.Sleep(20 * time.Millisecond)
		return reconcile.Result{RequeueAfter: 100 * time.Millisecond}
	}
	s.start()
	s.start()
	Eventually(t, func() error {
		first, _ := s.loops.with("by=1;")
		all, _ := s.loops.with()
		named := slices.ContainsFunc(status(t, s.namespace).Replicas, func(r groupstatus.Replica) bool {
			return r.HotKey == s.namespaces[4]
		})
		return errors.Join(expect("objects", all, 36), expect("the smaller share", min(first, all-first), 4),
			expect("named", named, true))
	})
}

func TestUsersMeasureAndWeight(t *testing.T) {
	s := newBalancedScene(t)
	measure := func(add func(string, float64)) {
		for i, namespace := range s.namespaces {
			add(namespace, map[bool]float64{true: 800, false: 100}[i == 0])
		}
	}
	s.options.Balancing = &coordinator.Balancing{Measure: measure, Weight: 7}
	s.start()
	s.options.Balancing = &coordinator.Balancing{Measure: measure}
	s.start()
	s.awaitLoops(28, 8)
}

func TestPinnedNamespacesWaitForTheirPool(t *testing.T) {
	s := newBalancedScene(t)
	pins := []coordinator.Pin{
		{Pool: "gold", Keys: s.namespaces[:2], WaitIfEmpty: true}, {Pool: "silver", Keys: s.namespaces[2:3]},
	}
	s.options.Balancing = &coordinator.Balancing{Pins: pins}
	s.start()
	s.awaitLoops(28)
	if problems := status(t, s.namespace).Problems; len(problems) != 1 ||
		!strings.Contains(problems[0], `the pool "gold"`) {
		t.Errorf("status says %q", problems)
	}
	for _, pool := range []string{"gold", "silver"} {
		s.options.Balancing = &coordinator.Balancing{Pins: pins, Pool: pool}
		s.start()
	}
	s.awaitLoops(24, 8, 4)
	s.nodes[1].stop()
	s.nodes[2].stop()
	s.awaitLoops(28, 0, 0)
}

// Each gained object takes long, so a new replica is busy for several samples while the other is idle.
func TestAHandoffsBacklogCausesNoOther(t *testing.T) {
	s := newBalancedScene(t)
	s.managerOptions.Controller.MaxConcurrentReconciles = 1
	s.work = func(reconcile.Request) reconcile.Result {
		time.Sleep(300 * time.Millisecond)
		return reconcile.Result{}
	}
	s.start()
	s.awaitLoops(36)
	time.Sleep(quick.LeaseDuration)
	s.options.Balancing = &coordinator.Balancing{Weight: 2}
	s.start()
	s.awaitLoops(12, 24)
	time.Sleep(2 * quick.LeaseDuration)
	if _, all := s.starts.with(); all != 36+24 {
		t.Errorf("%d reconciles, want one for each object and one for each that moved", all)
	}
}

func TestBalancingIsValidated(t *testing.T) {
	_, err := coordinator.New(admin(t).CoordinationV1(),
		coordinator.Options{Namespace: "n", Group: "g", Balancing: &coordinator.Balancing{
			Weight: -1, Pool: "Gold", Pins: []coordinator.Pin{{Pool: "a", Keys: []string{"k"}}, {Keys: []string{"k"}}},
		}})
	for _, want := range []string{"Weight is -1", `the pool "Gold"`, `the pool ""`, `pinned to both "a" and ""`} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q is not in: %v", want, err)
		}
	}
}

func TestNamespacesByFNV1aWithoutBalancingAreWarnedOf(t *testing.T) {
	s := newBalancedScene(t)
	s.options.Balancing = nil
	s.start().logs.await(t, 1, "FNV1a gives namespaces with similar names to one replica")
}
