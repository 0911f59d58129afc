package robustness

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/test/internal/history"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

const (
	parents = 150
	// unchanged is how many parents are never written again, so that only a handoff can enqueue them.
	unchanged = 50
)

// recordingRig has replicas that record their work, and a writer.
type recordingRig struct {
	*rig
	// moreArgs is called for each new replica of this release.
	moreArgs func() []string
	// released is the chance that a new replica is of the last release.
	released float64
	// stopWriter waits for the last write.
	stopWriter func()
}

func newRig(t *testing.T, servers int, extraArgs ...string) *recordingRig {
	r := &recordingRig{rig: startRig(t, servers), moreArgs: func() []string { return nil }}
	args := append([]string{
		"--history", filepath.Join(r.fleet.Dir, "history"), "--lease-duration", leaseDuration.String(), "--work=60ms",
	}, extraArgs...)
	r.command = func() (string, []string) {
		current := slices.Concat(args, []string{"--depend-on", bundles.Name(0)}, r.moreArgs())
		if r.rng.Float64() < r.released {
			return Binary("../tools/replica-released"), args
		}
		return Binary("../tools/replica"), current
	}
	Check(t, bundles.Install(t.Context(), r.servers[0].Config()))
	objects := Must(bundles.Client(r.impatient()))(t)
	Eventually(t, func() error { return bundles.Create(t.Context(), objects, "default", parents, 0) })
	for i := range parents {
		r.log.Record(history.Event{Kind: history.Wrote, Object: bundles.Name(i), Generation: 1})
	}
	ctx, cancel := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		rng := rand.New(rand.NewPCG(*Seed, 1))
		// A write that fails under a fault may or may not be stored. Only confirmed ones are owed a reconcile.
		for n, live := 1, parents; ctx.Err() == nil; n++ {
			if i := unchanged + rng.IntN(live-unchanged); n%400 == 0 && live > parents*2/3 {
				live--
				r.log.Record(history.Event{Kind: history.Deleted, Object: bundles.Name(live)})
				_ = objects.Namespace("default").Delete(ctx, bundles.Name(live), metav1.DeleteOptions{})
			} else if generation, err := bundles.SetMessage(ctx, objects.Namespace("default"), i, n); err == nil {
				r.log.Record(history.Event{Kind: history.Wrote, Object: bundles.Name(i), Generation: generation})
			}
			time.Sleep(30 * time.Millisecond)
		}
	})
	r.stopWriter = func() { cancel(); writer.Wait() }
	t.Cleanup(r.stopWriter)
	return r
}

func TestReplicasUnderFaults(t *testing.T) {
	r := newRig(t, 2)
	r.inject(*faultCount)
	r.check()
}

// The group starts on the last release, is upgraded, and is rolled back. Faults strike while either release
// plans for the other.
func TestReleasesShareAGroupUnderFaults(t *testing.T) {
	r := newRig(t, 2)
	r.released = 1
	for range 3 {
		r.add()
	}
	for _, released := range []float64{0, 1} {
		r.settle()
		r.released = released
		r.add()
		r.settle() // The oldest is of the other release.
		r.roll()
		r.settle()
	}
	r.released = 0.5
	r.inject(*faultCount)
	r.check()
}

func (r *recordingRig) check() {
	t := r.t
	r.settle()
	r.stopWriter()
	Eventually(t, func() error {
		events := Must(r.log.Read())(t)
		return errors.Join(append(history.Unreconciled(events), history.Abandoned(events)...)...)
	})
	for len(r.fleet.Running) > 0 {
		r.stop(r.anyReplica())
	}
	summary, err := history.Check(Must(r.log.Read())(t))
	t.Logf("%+v", summary)
	Check(t, err)
	if summary.Handoffs == 0 || summary.Children < parents {
		t.Error("the history is too thin to show anything")
	}
}

func TestCheckerCatchesABrokenHandoff(t *testing.T) {
	r := newRig(t, 1, "--break-drain")
	for range 2 {
		r.add()
		r.settle()
	}
	Eventually(t, func() error {
		if _, err := history.Check(Must(r.log.Read())(t)); !errors.Is(err, history.ErrTwoOwners) {
			return fmt.Errorf("a handoff that does not wait for work went unnoticed: %w", err)
		}
		return nil
	})
}
