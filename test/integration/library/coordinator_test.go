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
	"time"

	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var quick = coordinator.Timings{
	RenewPeriod:   200 * time.Millisecond,
	RenewDeadline: 1500 * time.Millisecond,
	LeaseDuration: 2 * time.Second,
}

// group runs coordinators in this process, and checks all the time that no point has two workers.
type group struct {
	t         *testing.T
	namespace string
	leases    coordinationclient.LeaseInterface

	mu      sync.Mutex
	workers map[uint64]*member
	tokens  map[uint64]uint64
}

type member struct {
	*coordinator.Coordinator
	net      *network
	registry *prometheus.Registry
	logs     tally
	stop     func()
	result   chan error
}

func newGroup(t *testing.T) *group {
	t.Parallel()
	namespace := newNamespace(t, 0)
	return &group{
		t:         t,
		namespace: namespace,
		leases:    admin(t).CoordinationV1().Leases(namespace),
		workers:   map[uint64]*member{},
		tokens:    map[uint64]uint64{},
	}
}

func (g *group) join(changes ...func(*coordinator.Options)) *member {
	return g.joinThrough(nil, changes...)
}

func (g *group) joinThrough(
	intercept func(*http.Request) (*http.Response, error), changes ...func(*coordinator.Options),
) *member {
	m := &member{net: newNetwork(g.t, *usual), registry: prometheus.NewRegistry(), result: make(chan error, 1)}
	m.net.setIntercept(intercept)
	options := coordinator.Options{Namespace: g.namespace, Group: "g", Timings: quick, Metrics: m.registry}
	for _, change := range changes {
		change(&options)
	}
	m.Coordinator = Must(coordinator.New(Must(kubernetes.NewForConfig(m.net.config()))(g.t).CoordinationV1(),
		options))(g.t)
	for i := range uint64(8) {
		background(g.t, func(ctx context.Context) {
			for ; ctx.Err() == nil; time.Sleep(5 * time.Millisecond) {
				g.work(m, i<<61+12345)
			}
		})
	}
	m.stop = background(g.t, func(ctx context.Context) { m.result <- m.Run(klog.NewContext(ctx, m.logs.logger())) })
	return m
}

func (g *group) work(m *member, point uint64) {
	ctx, done, owned := m.Begin(context.Background(), point)
	if !owned {
		return
	}
	defer done()
	token, _ := coordinator.Token(ctx)
	g.mu.Lock()
	if g.workers[point] != nil || token < g.tokens[point] {
		g.t.Errorf("point %x: a second worker, or the token %d after %d", point, token, g.tokens[point])
	}
	g.workers[point], g.tokens[point] = m, token
	g.mu.Unlock()
	select {
	case <-ctx.Done():
	case <-time.After(100 * time.Millisecond):
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.workers, point)
}

// settle waits until the members own even parts of everything, and no other Lease is left.
func (g *group) settle(members ...*member) {
	g.t.Helper()
	Eventually(g.t, func() error {
		all, mean := shard.None(), 1/float64(len(members))
		for _, m := range members {
			owned := m.Owned()
			all = all.Union(owned)
			if owned.Fraction() > 1.1*mean || owned.Fraction() < 0.85*mean || m.Ready(nil) != nil {
				return fmt.Errorf("one of %d members owns %.3f; ready: %w", len(members), owned.Fraction(), m.Ready(nil))
			}
		}
		if leases := g.list(); !all.Equal(shard.All()) || len(leases) != len(members)+1 {
			return fmt.Errorf("%.3f is owned, with %d Leases", all.Fraction(), len(leases))
		}
		return nil
	})
}

func (g *group) list() []coordinationv1.Lease {
	return Must(g.leases.List(g.t.Context(), metav1.ListOptions{LabelSelector: "kubeshard.io/group"}))(g.t).Items
}

func (g *group) patch(name, patch string) {
	Must(g.leases.Patch(g.t.Context(), name, types.MergePatchType, []byte(patch), metav1.PatchOptions{}))(g.t)
}

func (m *member) cutOff(cut bool) {
	m.net.setIntercept(func(*http.Request) (*http.Response, error) {
		if cut {
			return nil, errors.New("cut off")
		}
		return nil, nil
	})
	m.net.disconnect()
}

func TestLoadEvensOutAndThenOnlyRenewalsAreWritten(t *testing.T) {
	g := newGroup(t)
	members := []*member{g.join()}
	if !members[0].Owned().IsEmpty() || members[0].Ready(nil) == nil {
		t.Error("a replica owns something, or is ready, before it was given anything")
	}
	g.settle(members...)
	members = append(members, g.join(), g.join())
	g.settle(members...)
	var before []int
	for _, m := range members {
		before = append(before, len(m.net.calls()))
	}
	began := time.Now()
	time.Sleep(10 * quick.RenewPeriod)
	for i, m := range members {
		calls := m.net.calls()[before[i]:]
		if i == 0 { // The planner also writes its heartbeat.
			calls = slices.DeleteFunc(calls, func(c call) bool {
				return c.method == http.MethodPut && strings.HasSuffix(c.path, ".bulletin")
			})
		}
		for _, c := range calls {
			if c.method != http.MethodPut || c.path != calls[0].path || strings.HasSuffix(c.path, ".plan") ||
				c.status > http.StatusOK {
				t.Errorf("in a steady state: %v", c)
			}
		}
		if most := int(time.Since(began)/quick.RenewPeriod) + 2; len(calls) == 0 || len(calls) > most {
			t.Errorf("%d renewals, want at most %d", len(calls), most)
		}
		metrics := gather(t, m.registry)
		if metrics.Sum("kubeshard_owned_ratio") != m.Owned().Fraction() || metrics.Sum("kubeshard_unowned_ratio") != 0 ||
			metrics.Sum("kubeshard_handoff_seconds") == 0 {
			t.Errorf("the metrics are %v", metrics)
		}
	}
}

func TestGracefulStopDoesNotWaitForTheLease(t *testing.T) {
	g := newGroup(t)
	staying := g.join()
	g.settle(staying)
	leaving := g.join(func(o *coordinator.Options) { o.Timings.LeaseDuration = time.Hour })
	g.settle(staying, leaving)
	leaving.stop()
	Check(t, <-leaving.result)
	g.settle(staying)
	staying.stop()
	g.settle(g.join())
}

// slowCache is synced and caught up only when the test says so.
type slowCache struct {
	synced, caughtUp chan struct{}
	ranges           atomic.Pointer[shard.Set]
}

func (c *slowCache) SetRanges(ranges shard.Set) { c.ranges.Store(&ranges) }

func (c *slowCache) WaitForSync(ctx context.Context, _ shard.Set) error {
	return waitFor(ctx, c.synced)
}
func (c *slowCache) CatchUp(ctx context.Context, _ shard.Set) error { return waitFor(ctx, c.caughtUp) }

func waitFor(ctx context.Context, event chan struct{}) error {
	select {
	case <-event:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestEachStepOfAHandoffWaitsForTheOneBefore(t *testing.T) {
	g := newGroup(t)
	var lost atomic.Pointer[shard.Set]
	lost.Store(new(shard.None()))
	old := g.join(func(o *coordinator.Options) {
		o.Identity = "old-owner"
		o.OnLoss = func(s shard.Set) { lost.Store(new(lost.Load().Union(s))) }
	})
	g.settle(old)
	cache := &slowCache{synced: make(chan struct{}), caughtUp: make(chan struct{})}
	fresh := g.join(func(o *coordinator.Options) { o.Cache = cache })
	expect := func(step string, oldShare, freshShare float64) {
		t.Helper()
		check := func() error {
			if old.Owned().Fraction() != oldShare || fresh.Owned().Fraction() != freshShare || cache.ranges.Load() == nil {
				return fmt.Errorf("%s: the old owner has %v and the new one %v",
					step, old.Owned().Fraction(), fresh.Owned().Fraction())
			}
			return nil
		}
		Eventually(t, check)
		time.Sleep(3 * quick.RenewPeriod)
		Check(t, check())
	}
	expect("while the new cache warms", 1, 0)
	moving := *cache.ranges.Load()
	point := moving.Ranges()[0].First
	_, done, _ := old.Begin(t.Context(), point)
	close(cache.synced)
	expect("while the new cache catches up", 0.5, 0)
	close(cache.caughtUp)
	expect("while the old owner finishes its work", 0.5, 0.5)
	if lost.Load().Contains(point) || fresh.Owned().Contains(point) {
		t.Error("the point was handed over with work in flight")
	}
	if _, lines := fresh.logs.with("Waiting for ranges", `"from"="old-owner"`); lines != 1 {
		t.Errorf("the wait for the old owner was logged %d times", lines)
	}
	done()
	Eventually(t, func() error {
		if !fresh.Owned().Equal(moving) {
			return fmt.Errorf("at the end the new owner has %v", fresh.Owned())
		}
		return nil
	})
	if !lost.Load().Equal(moving) {
		t.Errorf("OnLoss was told %v of %v", lost.Load(), moving)
	}
}

func TestWorkThatHoldsUpAHandoffIsCancelled(t *testing.T) {
	g := newGroup(t)
	old := g.join(func(o *coordinator.Options) { o.Timings.DrainTimeout = 300 * time.Millisecond })
	g.settle(old)
	ctx, done, _ := old.Begin(t.Context(), 1<<64-1)
	fresh := g.join()
	<-ctx.Done()
	if !errors.Is(context.Cause(ctx), coordinator.ErrDrainTimeout) || fresh.Owned().Contains(1<<64-1) {
		t.Errorf("the cause is %v", context.Cause(ctx))
	}
	done()
	g.settle(old, fresh)
}

func TestCutOffReplicaStopsBeforeAnotherStarts(t *testing.T) {
	g := newGroup(t)
	planner := g.join()
	g.settle(planner)
	cache := &slowCache{synced: make(chan struct{}), caughtUp: make(chan struct{})}
	close(cache.synced)
	close(cache.caughtUp)
	other := g.join(func(o *coordinator.Options) { o.Cache, o.Timings.RenewDeadline = cache, time.Second })
	g.settle(planner, other)
	point := planner.Owned().Ranges()[0].First
	ctx, done, _ := planner.Begin(t.Context(), point)
	planner.cutOff(true)
	gapSeen := false
	Eventually(t, func() error {
		gapSeen = gapSeen || gather(t, other.registry).Sum("kubeshard_unowned_ratio") == 0.5
		if !other.Owned().Contains(point) {
			return errors.New("no takeover")
		}
		return nil
	})
	later, laterDone, _ := other.Begin(t.Context(), point)
	oldToken, _ := coordinator.Token(ctx)
	newToken, _ := coordinator.Token(later)
	if !errors.Is(context.Cause(ctx), coordinator.ErrLeaseLost) || newToken <= oldToken || !gapSeen ||
		planner.Ready(nil) == nil {
		t.Errorf("cause %v; tokens %d then %d; gap seen: %v", context.Cause(ctx), oldToken, newToken, gapSeen)
	}
	done()
	laterDone()
	planner.cutOff(false)
	g.settle(planner, other)
}

func TestOptionsAreValidatedTogether(t *testing.T) {
	_, err := coordinator.New(admin(t).CoordinationV1(), coordinator.Options{
		Group: "Not.A.Label", Key: "junk", Timings: coordinator.Timings{
			RenewPeriod: 5 * time.Second, LeaseDuration: 11 * time.Second, DrainTimeout: -1,
		},
	})
	for _, want := range []string{
		"Namespace is", "Group is", "unknown key", "three times RenewPeriod", "1.2 times RenewDeadline", "negative",
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q is not in: %v", want, err)
		}
	}
}
