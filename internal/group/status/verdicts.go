package status

import (
	"fmt"
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/membership"
)

// Fault returns the first thing that is wrong with the group, or "". A handoff makes a brief gap, which counts.
func (g Group) Fault() string {
	for _, r := range g.Replicas {
		if r.State == Stale || r.State == Unable {
			return r.Identity + " is " + r.State
		}
	}
	switch {
	case g.NoRoom != "":
		return g.NoRoom
	case len(g.Problems) > 0:
		return g.Problems[0]
	case !g.Gaps.Points.IsEmpty():
		return fmt.Sprintf("%.3g%% has no worker", 100*g.Gaps.Share)
	default:
		return ""
	}
}

// Unsettled says what is still changing, or returns "". Unless replicas is 0, that many must be active.
func (g Group) Unsettled(replicas int) string {
	active := 0
	for _, r := range g.Replicas {
		switch r.State {
		case Active:
			active++
		case Standby, Drained, Left:
		default:
			return r.Identity + " is " + r.State
		}
	}
	switch {
	case g.NoRoom != "":
		return g.NoRoom
	case !g.Gaps.Points.IsEmpty():
		return "some ranges have no worker"
	case replicas != 0 && active != replicas:
		return fmt.Sprintf("%d of %d replicas are active", active, replicas)
	}
	for _, r := range g.Replicas {
		if r.Live() && !r.HasItsShare() {
			return "ranges are moving"
		}
	}
	for _, r := range g.Replicas {
		if r.IsCounting() {
			return "replicas are counting their objects"
		}
	}
	return ""
}

// HasSuccessor reports whether another replica could take over all of a replica's work.
func (g Group) HasSuccessor(replica Replica) bool {
	return slices.ContainsFunc(g.Replicas, func(r Replica) bool {
		inPool := !g.Balanced || r.Pool == replica.Pool || r.Pool == "" && !g.waitsFor(replica.Pool)
		return r.Lease != replica.Lease && inPool && !r.Full &&
			slices.Contains([]string{Active, Joining, Standby}, r.State) && len(membership.Lacks(r.record, replica.record)) == 0
	})
}

// waitsFor reports whether some keys are pinned to a pool, and may go to no other replica.
func (g Group) waitsFor(pool string) bool {
	return slices.ContainsFunc(g.Replicas, func(r Replica) bool {
		return r.Live() && r.record.Balance != nil &&
			slices.ContainsFunc(r.record.Balance.Pins, func(pin leases.Pin) bool { return pin.Pool == pool && pin.Wait })
	})
}
