package robustness

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/leases"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// balancingArgs gives each replica a weight of its own, so that every join splits and merges ranges. One in
// four is in a pool.
func (r *rig) balancingArgs() []string {
	args := []string{
		"--balance", "--weight", fmt.Sprint(0.3 + r.rng.Float64()),
		"--pin", "default/" + bundles.Name(1) + ",default/" + bundles.Name(unchanged),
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

var drainFault = fault{"drain and undrain", func(r *rig) {
	r.settle()
	replica := r.anyReplica()
	Eventually(r.t, func() error { return r.plugin("drain", replica.Identity, "--wait=false") })
	r.sleep(leaseDuration)
	Eventually(r.t, func() error { return r.plugin("undrain", replica.Identity, "--wait=false") })
}}

func TestBalancingReplicasUnderFaults(t *testing.T) {
	r := newRig(t, 2)
	r.moreArgs, r.uneven = r.balancingArgs, true
	r.inject(*faultCount, drainFault)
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

	// While a released replica is alive, the group stays readable for it.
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

	r.released = 1
	late := r.launch()
	r.fleet.Remove(late)
	<-late.Done()
	log := Must(os.ReadFile(filepath.Join(r.fleet.Dir, late.Identity+".log")))(t)
	if late.Err() == nil || !strings.Contains(string(log), "has format 2") ||
		slices.ContainsFunc(r.members(), func(m leases.Member) bool { return m.Identity == late.Identity }) {
		t.Errorf("a released replica that came late ended with %v, and says: %s", late.Err(), log)
	}

	r.released, r.uneven, r.moreArgs = 0, false, func() []string { return nil }
	r.add()
	r.awaitFormat("1")
	r.roll()
	r.released = 1
	r.roll()
	r.check()
}
