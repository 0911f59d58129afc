package library

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// expectTakeover waits until heir owns everything, and fails if old ever shares a range with it.
func expectTakeover(t *testing.T, old, heir *member) {
	t.Helper()
	Eventually(t, func() error {
		taken := heir.Owned()
		if both := taken.Intersect(old.Owned()); !both.IsEmpty() {
			t.Fatalf("both own %v", both)
		}
		if !taken.Equal(shard.All()) {
			return fmt.Errorf("the heir owns %v", taken.Fraction())
		}
		return nil
	})
}

func slowTimings(o *coordinator.Options) {
	o.Timings.RenewDeadline, o.Timings.LeaseDuration = 3*quick.LeaseDuration, 4*quick.LeaseDuration
}

func TestDamagedLeasesNeverMakeTwoOwners(t *testing.T) {
	remove := func(g *group, name string) { Check(g.t, g.leases.Delete(g.t.Context(), name, metav1.DeleteOptions{})) }
	for name, damage := range map[string]func(*group, string){
		"deleted": remove,
		"emptied": func(g *group, name string) {
			g.patch(name, `{"metadata":{"annotations":{"kubeshard.io/record":"{}"}}}`)
		},
		"unlabelled": func(g *group, name string) { g.patch(name, `{"metadata":{"labels":null}}`) },
	} {
		for _, which := range []string{"member", "plan", "all"} {
			t.Run(name+"/"+which, func(t *testing.T) {
				g := newGroup(t)
				// It cannot see the damage, and so works on until its deadline.
				blind := g.join()
				g.settle(blind)
				blind.cutOff(true)
				for _, lease := range g.list() {
					if which == "all" || (which == "plan") == strings.HasSuffix(lease.Name, ".plan") {
						damage(g, lease.Name)
					}
				}
				fresh := g.join()
				Eventually(t, func() error {
					if fresh.Owned().IsEmpty() {
						return errors.New("no takeover")
					}
					return nil
				})
				if owned := blind.Owned(); !owned.IsEmpty() {
					t.Errorf("both own ranges: %v", owned)
				}
				if name != "unlabelled" { // Nobody can find an unlabelled Lease to clean it up.
					blind.cutOff(false)
					g.settle(blind, fresh)
				}
			})
		}
	}
}

func TestLiveReplicasRecoverFromDamage(t *testing.T) {
	g := newGroup(t)
	members := []*member{g.join(), g.join()}
	g.settle(members...)
	for _, lease := range g.list() {
		g.patch(lease.Name, `{"metadata":{"annotations":{"note":"harmless"}}}`)
	}
	time.Sleep(3 * quick.RenewPeriod)
	if kept := slices.DeleteFunc(g.list(), func(l coordinationv1.Lease) bool {
		return l.Annotations["note"] == ""
	}); len(kept) != 3 {
		t.Errorf("a foreign annotation cost %d Leases", 3-len(kept))
	}
	Check(t, g.leases.DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	g.settle(members...)
}

func TestReplicasThatDisagreeRefuseToJoin(t *testing.T) {
	g := newGroup(t)
	first := g.join()
	g.settle(first)
	byUID := func(o *coordinator.Options) { o.Key = shard.UID }
	for want, change := range map[string]func(*coordinator.Options){
		"and this one by object.metadata.uid":           byUID,
		"this one by namespacedName(object) with fnv1a": func(o *coordinator.Options) { o.Hash = shard.FNV1a },
	} {
		if err := <-g.join(change).result; !errors.Is(err, coordinator.ErrIncompatible) ||
			!strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	g.settle(first)
	// Once the others are dead, the key can change.
	first.cutOff(true)
	first.stop()
	second := g.join(byUID)
	g.settle(second)
	g.patch("g.plan", `{"metadata":{"annotations":{"kubeshard.io/format":"3"}}}`)
	if err := <-g.join(byUID).result; !errors.Is(err, coordinator.ErrIncompatible) ||
		!strings.Contains(err.Error(), "has format 3") {
		t.Errorf("with a newer plan: %v", err)
	}
}

func TestLongerLeaseIsRememberedAfterAllAreDeleted(t *testing.T) {
	g := newGroup(t)
	slow, fast := g.join(slowTimings), g.join()
	g.settle(slow, fast)
	slow.cutOff(true)
	Check(t, g.leases.DeleteCollection(t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{}))
	expectTakeover(t, slow, fast)
}

func TestRestoredLeaseIsNoStatement(t *testing.T) {
	for _, how := range []string{"updated", "recreated"} {
		t.Run(how, func(t *testing.T) {
			g := newGroup(t)
			old := g.join(slowTimings)
			var backup coordinationv1.Lease // from before it claimed anything
			Eventually(t, func() error {
				list := slices.DeleteFunc(g.list(), func(l coordinationv1.Lease) bool { return l.Name == "g.plan" })
				if len(list) != 1 || list[0].Spec.RenewTime.Equal(list[0].Spec.AcquireTime) {
					return errors.New("not renewed yet")
				}
				backup = list[0]
				return nil
			})
			g.settle(old)
			cache := &slowCache{synced: make(chan struct{}), caughtUp: make(chan struct{})}
			heir := g.join(func(o *coordinator.Options) { o.Cache = cache })
			Eventually(t, func() error {
				if cache.ranges.Load() == nil {
					return errors.New("the heir is not planned yet")
				}
				return nil
			})
			old.cutOff(true)
			if how == "updated" {
				backup.ResourceVersion = Must(g.leases.Get(t.Context(), backup.Name, metav1.GetOptions{}))(t).ResourceVersion
				Must(g.leases.Update(t.Context(), &backup, metav1.UpdateOptions{}))(t)
			} else {
				Check(t, g.leases.Delete(t.Context(), backup.Name, metav1.DeleteOptions{}))
				backup.ResourceVersion = ""
				Must(g.leases.Create(t.Context(), &backup, metav1.CreateOptions{}))(t)
			}
			close(cache.synced)
			close(cache.caughtUp)
			expectTakeover(t, old, heir)
		})
	}
}

func TestReplicaThatCannotWatchStepsAside(t *testing.T) {
	g := newGroup(t)
	planner := g.join()
	g.settle(planner)
	planner.net.setIntercept(func(req *http.Request) (*http.Response, error) {
		if req.Method == http.MethodGet {
			return nil, errors.New("no reads")
		}
		return nil, nil
	})
	planner.net.disconnect()
	heir := g.join()
	expectTakeover(t, planner, heir)
	planner.cutOff(false)
	g.settle(planner, heir)
}

// Creation times have whole seconds, so in about half of the groups the second to start counts as the older.
func TestOneOfTwoThatDisagreeAtTheStartRefuses(t *testing.T) {
	for i := range 6 {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			g := newGroup(t)
			pair := []*member{g.join()}
			time.Sleep(100 * time.Millisecond)
			pair = append(pair, g.join(func(o *coordinator.Options) { o.Key = shard.UID }))
			var err error
			select {
			case err = <-pair[0].result:
				pair = pair[1:]
			case err = <-pair[1].result:
				pair = pair[:1]
			case <-time.After(time.Minute):
			}
			if !errors.Is(err, coordinator.ErrIncompatible) {
				t.Fatalf("got %v", err)
			}
			g.settle(pair...)
		})
	}
}
