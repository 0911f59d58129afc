// Package status describes groups of replicas from their Leases, for people. It compares the Leases' renewal times
// with the local clock, so clock skew can mislead it. The replicas themselves never compare clocks.
package status

import (
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Group is the replicas that share one hash space.
type Group struct {
	Namespace string               `json:"namespace"`
	Name      string               `json:"name"`
	Key       shard.Key            `json:"key"`
	Hash      shard.Hash           `json:"hash"`
	Resources map[string]shard.Key `json:"resources,omitempty"`
	// Balanced is set if the shares are by load.
	Balanced bool      `json:"balanced,omitempty"`
	Replicas []Replica `json:"replicas"`
	Handoffs []Handoff `json:"handoffs,omitempty"`
	// Gaps is what no live and healthy replica works on, whether or not one claims it.
	Gaps Part `json:"gaps"`
	// NoRoom says which of the gaps no replica has room for, and what to do.
	NoRoom   string   `json:"noRoom,omitempty"`
	Problems []string `json:"problems,omitempty"`
}

// KeyOf returns the key of a resource such as deployments.apps, or "" if the group does not shard it.
// A group that does not say what it shards is taken to shard anything by its own key.
func (g Group) KeyOf(resource string, namespaced bool) shard.Key {
	switch _, all := g.Resources[leases.AllResources]; {
	case all && !namespaced:
		return shard.Name
	case all, len(g.Resources) == 0:
		return g.Key
	default:
		return g.Resources[resource]
	}
}

// Part is some of the hash space.
type Part struct {
	Share float64 `json:"share"`
	// Slots are the slots that the part overlaps. In a group that balances by load, it may cover them only partly.
	Slots  slots.Set `json:"slots"`
	Points shard.Set `json:"-"`
}

func partOf(points shard.Set) Part { return Part{points.Fraction(), slots.Touching(points), points} }

// States of a replica.
const (
	Active  = "active"
	Joining = "joining"
	Leaving = "leaving"
	Left    = "left"
	Stale   = "stale"
	// Unable is a replica that is unhealthy or slow to start, and Standby one that could work and has no share.
	Unable   = "unable"
	Standby  = "standby"
	Draining = "draining"
	Drained  = "drained"
)

// Replica is one member.
type Replica struct {
	Identity string `json:"identity"`
	Lease    string `json:"lease"`
	State    string `json:"state"`
	// Reason explains the states unable and standby, and stale if an Event does.
	Reason  string    `json:"reason,omitempty"`
	Renewed time.Time `json:"renewed"`
	Owns    Part      `json:"owns"`

	Version string `json:"version,omitempty"`
	// Memory is the fraction of its limit that the process needs, if it has one. Full is set if it takes no more.
	Memory float64 `json:"memory,omitempty"`
	Full   bool    `json:"full,omitempty"`
	// These are left out until the replica has measured its present share. Load is its fraction of the total.
	Objects   *int             `json:"objects,omitempty"`
	Waiting   *int             `json:"waiting,omitempty"`
	Load      *float64         `json:"load,omitempty"`
	Filtering leases.Filtering `json:"filtering,omitempty"`
	// Whole holds the largest of the types that it caches for all shards.
	Whole []leases.WholeCache `json:"whole,omitempty"`

	// The rest is set only for a replica that asks for balancing by load.
	Weight float64 `json:"weight,omitempty"`
	Pool   string  `json:"pool,omitempty"`
	// HotKey is a key value whose load alone is more than the replica's fair share.
	HotKey string `json:"hotKey,omitempty"`

	record  leases.Member
	report  *leases.Report
	planned shard.Set
}

// Live reports whether the replica can be expected to be working.
func (r Replica) Live() bool { return r.State != Stale && r.State != Left }

func (r Replica) hasCurrentReport() bool {
	return r.Live() && r.report != nil && r.report.Share == r.Owns.Share
}

// IsCounting reports whether a live replica has yet to say what its present share holds.
func (r Replica) IsCounting() bool { return r.Live() && r.report != nil && !r.hasCurrentReport() }

// HasItsShare reports whether the replica works on exactly what the plan gives it.
func (r Replica) HasItsShare() bool { return r.Owns.Points.Equal(r.planned) }

// Handoff is ranges that the plan gives to another replica than their owner.
type Handoff struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Phase is "warming" while the new owner syncs, and "draining" while the old one finishes.
	Phase string `json:"phase"`
	Part
}
