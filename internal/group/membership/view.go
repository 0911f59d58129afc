// Package membership works out from a group's Leases which replicas may be working, and on which ranges. It does no I/O
// and reads no clock.
package membership

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
)

// Observed is one version of a Lease. It never changes.
type Observed[Record leases.Listed] struct {
	Lease  *coordinationv1.Lease
	Record Record
	// Err says why there is no record.
	Err error
	// SeenAt is when this version was first seen here, which is after it was written.
	SeenAt time.Time
}

// Peer is the latest version of a member's Lease, with what was learnt from earlier versions.
type Peer struct {
	Observed[leases.Member]
	// Renewed is set if an earlier version was seen too.
	Renewed bool
	// Provisional is set while the Lease has not been updated since its creation. It may then come from a Create that
	// its sender gave up on, in which case it never will be.
	Provisional bool
	// Drained is set if the Lease has the drain annotation, which asks that the member be given no share.
	Drained       bool
	FirstRevision uint64
	FirstSeenAt   time.Time
	// StandingSince is when the present standing was first seen.
	StandingSince time.Time
}

// Compare puts older members first.
func (p *Peer) Compare(other *Peer) int {
	return cmp.Or(p.Lease.CreationTimestamp.Compare(other.Lease.CreationTimestamp.Time),
		cmp.Compare(p.Lease.Name, other.Lease.Name))
}

// View is a group's Leases as they all stood at one revision.
type View struct {
	Group string
	Peers map[string]*Peer
	Plan  *Observed[leases.Plan] // nil if there is none
	// Revision is that of the latest write seen. The view shows every earlier one too.
	Revision uint64
	// Changes counts the changes seen, other than plain renewals.
	Changes uint64
	// DamagedAt is the last time that information may have been lost: at a list, or when a Lease was deleted or found
	// unreadable.
	DamagedAt time.Time
	// DutiesChangedAt is when a member that was able last changed its duties.
	DutiesChangedAt time.Time
	// LongestLease is the longest duration that any Lease has shown, even one that is gone.
	LongestLease time.Duration

	// missingSince holds, for each member that the plan lists and that has no Lease, when that was first seen.
	missingSince map[string]time.Time
}

// NewView returns a view that has seen nothing.
func NewView(group string) *View {
	return &View{Group: group, Peers: map[string]*Peer{}, missingSince: map[string]time.Time{}}
}

// HasPlan reports whether there is a plan that can be read.
func (v *View) HasPlan() bool { return v.Plan != nil && v.Plan.Err == nil }

// Planned returns the plan's entries, if there is one.
func (v *View) Planned() map[string]leases.Share {
	if v.Plan == nil {
		return nil
	}
	return v.Plan.Record.Members
}

func observe[Record leases.Listed](
	before *Observed[Record], lease *coordinationv1.Lease, now time.Time,
) (after Observed[Record], changed bool) {
	after = Observed[Record]{Lease: lease, SeenAt: now}
	same := before != nil && before.Lease.UID == lease.UID && leases.SameRecord(before.Lease, lease)
	switch {
	case same && before.Err == nil:
		after.Record = before.Record
		return after, false
	case before != nil && !same && lease.Spec.RenewTime.Before(before.Lease.Spec.RenewTime):
		after.Err = fmt.Errorf("the record in Lease %s was replaced by an older one", lease.Name)
	default:
		after.Record, after.Err = leases.Read[Record](lease)
	}
	return after, true
}

// Put applies a Lease that was added or changed.
func (v *View) Put(lease *coordinationv1.Lease, now time.Time) {
	v.Revision = max(v.Revision, leases.Revision(lease))
	if lease.Name == leases.PlanName(v.Group) {
		v.putPlan(lease, now)
	} else {
		v.putPeer(lease, now)
	}
}

func (v *View) putPlan(lease *coordinationv1.Lease, now time.Time) {
	if v.Plan != nil && v.Plan.Lease.ResourceVersion == lease.ResourceVersion {
		return
	}
	plan, _ := observe(v.Plan, lease, now)
	v.Plan = &plan
	v.Changes++
	if plan.Err != nil {
		v.DamagedAt = now
	}
	for _, share := range v.Planned() {
		v.LongestLease = max(v.LongestLease, share.Duration.Duration)
	}
	v.noteMissing(now)
}

func (v *View) noteMissing(now time.Time) {
	missing := map[string]time.Time{}
	for name := range v.Planned() {
		if v.Peers[name] == nil {
			missing[name] = cmp.Or(v.missingSince[name], now)
		}
	}
	v.missingSince = missing
}

func (v *View) putPeer(lease *coordinationv1.Lease, now time.Time) {
	before := v.Peers[lease.Name]
	if before != nil && before.Lease.ResourceVersion == lease.ResourceVersion {
		return
	}
	after := Peer{FirstRevision: leases.Revision(lease), FirstSeenAt: now, StandingSince: now}
	var earlier *Observed[leases.Member]
	if before != nil {
		after, earlier = *before, &before.Observed
		after.Renewed = true
	}
	var changed bool
	after.Observed, changed = observe(earlier, lease, now)
	if changed {
		after.Provisional = leases.IsAsCreated(lease)
	}
	_, after.Drained = lease.Annotations[leases.DrainAnnotation]
	if changed || !before.Renewed || before.Drained != after.Drained {
		v.Changes++
	}
	switch {
	case after.Err != nil:
		v.DamagedAt = now
	case before == nil:
	case before.Record.Standing != after.Record.Standing:
		after.StandingSince = now
	case after.Record.Standing == leases.Able && !slices.Equal(before.Record.Duties, after.Record.Duties):
		v.DutiesChangedAt = now
	}
	v.Peers[lease.Name] = &after
	v.LongestLease = max(v.LongestLease, after.Record.Duration.Duration)
	delete(v.missingSince, lease.Name)
}

// Remove applies a deletion.
func (v *View) Remove(lease *coordinationv1.Lease, now time.Time) {
	v.Revision = max(v.Revision, leases.Revision(lease))
	if lease.Name == leases.PlanName(v.Group) {
		v.Plan = nil
	}
	delete(v.Peers, lease.Name)
	if _, planned := v.Planned()[lease.Name]; planned {
		v.missingSince[lease.Name] = now
	}
	v.DamagedAt = now
	v.Changes++
}

// Replace applies a list. It sets DamagedAt, since Leases may have been created and deleted while we were not watching.
func (v *View) Replace(list []*coordinationv1.Lease, now time.Time) {
	listed := map[string]bool{}
	v.Revision = 0
	for _, lease := range list {
		listed[lease.Name] = true
		v.Put(lease, now)
	}
	maps.DeleteFunc(v.Peers, func(name string, _ *Peer) bool { return !listed[name] })
	if !listed[leases.PlanName(v.Group)] {
		v.Plan = nil
	}
	clear(v.missingSince)
	v.noteMissing(now)
	v.DamagedAt = now
	v.Changes++
}
