package robustness

import (
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var pinned = []string{bundles.Name(1), bundles.Name(unchanged)}

// balancingArgs gives each replica a weight of its own, so that every join splits and merges ranges. One in
// four is in a pool.
func (r *rig) balancingArgs() []string {
	args := []string{
		"--balance", "--weight", fmt.Sprint(0.3 + r.rng.Float64()),
		"--pin", "default/" + strings.Join(pinned, ",default/"),
	}
	if r.rng.IntN(4) == 0 {
		args = append(args, "--in-pool")
	}
	return args
}

// plugin runs `kubectl shard` on the group.
func (r *rig) plugin(args ...string) error {
	kubeconfig := Must(r.servers[0].WriteKubeconfig())(r.t)
	output, err := exec.CommandContext(r.t.Context(), Binary("kubectl-shard"),
		append(args, "--kubeconfig", kubeconfig, "-n", r.fleet.Account().LeaseNamespace)...).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%v: %w: %s", args, err, output)
	}
	return nil
}

// awaitStatus waits until the group's status passes a check.
func (r *rig) awaitStatus(check func(groupstatus.Group) error) {
	r.t.Helper()
	Eventually(r.t, func() error {
		list, err := r.leases().List(r.t.Context(), metav1.ListOptions{LabelSelector: leases.GroupLabel})
		if err != nil || len(list.Items) == 0 {
			return errors.Join(err, errors.New("no Lease was read"))
		}
		return check(groupstatus.Describe(list.Items, time.Now())[0])
	})
}

var drainFault = fault{"drain and undrain", func(r *rig) {
	r.settle()
	var identity string
	// The only replica outside the pool cannot be drained, so each try takes another.
	Eventually(r.t, func() error {
		identity = r.anyReplica().Identity
		return r.plugin("drain", identity, "--wait=false")
	})
	r.awaitStatus(func(g groupstatus.Group) error {
		for _, replica := range g.Replicas {
			if replica.Identity == identity && replica.State == groupstatus.Drained && replica.Owns.Points.IsEmpty() {
				return nil
			}
		}
		return fmt.Errorf("%s is not drained: %+v", identity, g.Replicas)
	})
	r.sleep(leaseDuration)
	Eventually(r.t, func() error { return r.plugin("undrain", identity, "--wait=false") })
}}

// checkPins fails unless the pool has the pinned objects, and no others.
func checkPins(g groupstatus.Group) error {
	locator, err := shard.NewLocator(g.Key, g.Hash)
	if err != nil {
		return err
	}
	for i := range parents {
		point, _ := locator.PointOfName("default", bundles.Name(i))
		inPool := slices.ContainsFunc(g.Replicas, func(r groupstatus.Replica) bool {
			return r.Pool != "" && r.Owns.Points.Contains(point)
		})
		if want := slices.Contains(pinned, bundles.Name(i)); inPool != want {
			return fmt.Errorf("%s: in the pool is %v, want %v", bundles.Name(i), inPool, want)
		}
	}
	return nil
}

func TestBalancingReplicasUnderFaults(t *testing.T) {
	r := newRig(t, 2)
	r.moreArgs, r.uneven = r.balancingArgs, true
	r.inject(*faultCount, drainFault)
	r.moreArgs = func() []string { return append(r.balancingArgs(), "--in-pool") }
	r.add()
	r.moreArgs = r.balancingArgs
	r.awaitFormat("2")
	r.awaitStatus(checkPins)
	r.check()
}

// awaitFormat waits until the newest format among the group's Leases is the given one.
func (r *rig) awaitFormat(want string) {
	r.t.Helper()
	Eventually(r.t, func() error {
		list, err := r.leases().List(r.t.Context(), metav1.ListOptions{LabelSelector: leases.GroupLabel})
		newest := ""
		for _, lease := range list.Items {
			newest = max(newest, lease.Annotations["kubeshard.io/format"])
		}
		if newest != want {
			err = errors.Join(err, fmt.Errorf("the format is %s, want %s", newest, want))
		}
		return err
	})
}

func TestBalancingComesAndGoesBesideTheLastRelease(t *testing.T) {
	r := newRig(t, 1)
	r.released = 1
	old := []*bundles.Replica{r.add(), r.add()}
	r.settle()

	// The released replicas here do not ask for balancing, so it starts when the last of them has gone.
	r.uneven = true
	r.released, r.moreArgs = 0, func() []string { return []string{"--balance", "--pin", "default/" + bundles.Name(1)} }
	r.add()
	r.add()
	r.stop(old[0])
	r.settle()
	r.awaitFormat("1")
	r.stop(old[1])
	r.moreArgs = func() []string { return []string{"--balance", "--pin", "default/" + bundles.Name(1), "--in-pool"} }
	r.add()
	r.awaitFormat("2")
	r.settle()

	r.released, r.uneven = 1, false
	r.add()
	r.awaitFormat("1")
	r.roll()
	r.check()
}
