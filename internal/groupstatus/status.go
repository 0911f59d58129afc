// Package groupstatus describes groups of replicas from their Leases, for people.
// It judges age by the renewal times in them, and so trusts clocks as the replicas themselves never do.
package groupstatus

import (
	"cmp"
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/leases"
	"github.com/kubeshard/kubeshard/internal/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Group is the replicas that share one line.
type Group struct {
	Namespace string               `json:"namespace"`
	Name      string               `json:"name"`
	Key       shard.Key            `json:"key"`
	Hash      shard.Hash           `json:"hash"`
	Resources map[string]shard.Key `json:"resources,omitempty"`
	Replicas  []Replica            `json:"replicas"`
	Handoffs  []Handoff            `json:"handoffs,omitempty"`
	// Gaps is what no live and healthy replica works on, whether or not one claims it.
	Gaps     Part     `json:"gaps"`
	Problems []string `json:"problems,omitempty"`
}

// Part is some of the line.
type Part struct {
	Share float64   `json:"share"`
	Slots slots.Set `json:"slots"`
}

func partOf(set slots.Set) Part { return Part{set.Fraction(), set} }

// States of a replica.
const (
	Active  = "active"
	Joining = "joining"
	Leaving = "leaving"
	Left    = "left"
	Stale   = "stale"
	// Unable is a replica that is starting or sick, and Standby one that could work and has no share.
	Unable  = "unable"
	Standby = "standby"
)

// Replica is one member.
type Replica struct {
	Identity string `json:"identity"`
	Lease    string `json:"lease"`
	State    string `json:"state"`
	// Reason explains the states unable and standby.
	Reason  string    `json:"reason,omitempty"`
	Renewed time.Time `json:"renewed"`
	Owns    Part      `json:"owns"`

	claims, idle, planned slots.Set
}

// Live reports whether the replica can be expected to be working.
func (r Replica) Live() bool { return r.State != Stale && r.State != Left }

// Handoff is slots that the plan gives to another replica than their owner.
type Handoff struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Phase is "warming" while the new owner syncs, and "draining" while the old one finishes.
	Phase string `json:"phase"`
	Part
}

// Describe sorts Leases into groups, in order of namespace and name.
func Describe(all []coordinationv1.Lease, now time.Time) []Group {
	byGroup := map[[2]string][]*coordinationv1.Lease{}
	for i := range all {
		id := [2]string{all[i].Namespace, all[i].Labels[leases.GroupLabel]}
		byGroup[id] = append(byGroup[id], &all[i])
	}
	groups := []Group{}
	for _, id := range slices.SortedFunc(maps.Keys(byGroup), func(a, b [2]string) int { return slices.Compare(a[:], b[:]) }) {
		g := Group{Namespace: id[0], Name: id[1], Replicas: []Replica{}}
		g.read(byGroup[id], now)
		g.divide()
		groups = append(groups, g)
	}
	return groups
}

func (g *Group) read(own []*coordinationv1.Lease, now time.Time) {
	var plan leases.Plan
	var err error
	if i := slices.IndexFunc(own, func(l *coordinationv1.Lease) bool { return l.Name == leases.PlanName(g.Name) }); i < 0 || leases.IsPlaceholder(own[i]) {
		g.Problems = append(g.Problems, "there is no plan yet, which is normal for a new group: its replicas wait one Lease duration")
	} else if plan, err = leases.Read[leases.Plan](own[i]); err != nil {
		g.Problems = append(g.Problems, err.Error())
	}
	replaced, found := map[string]bool{}, map[string]bool{}
	for _, lease := range own {
		if found[lease.Name] = true; lease.Name == leases.PlanName(g.Name) {
			continue
		}
		member, err := leases.Read[leases.Member](lease)
		if err != nil {
			g.Problems = append(g.Problems, err.Error())
			continue
		}
		share := plan.Members[lease.Name]
		r := Replica{
			Identity: member.Identity, Lease: lease.Name, State: Active,
			claims: slots.Touching(member.Claims.Set), idle: slots.Touching(member.Idle.Set), planned: slots.Touching(share.Slots.Set),
		}
		if lease.Spec.RenewTime != nil {
			r.Renewed = lease.Spec.RenewTime.Time
		}
		switch {
		case member.State == leases.Left:
			r.State = Left
		case now.Sub(r.Renewed) > member.Duration.Duration*2/3:
			r.State = Stale
		case member.EffectiveStanding() == leases.Stopping:
			r.State = Leaving
		case member.Standing == leases.Unable:
			r.State, r.Reason = Unable, member.Reason
		case share.Standby != "":
			r.State, r.Reason = Standby, share.Standby
		case member.Claims.IsEmpty():
			r.State = Joining
		}
		if g.Key == "" || r.State == Active {
			g.Key, g.Hash, g.Resources = member.Key, member.Hash, member.Resources
		}
		g.Replicas, replaced[member.Replaces] = append(g.Replicas, r), true
	}
	for i := range g.Replicas {
		if replaced[g.Replicas[i].Lease] {
			g.Replicas[i].State = Left
		}
	}
	for _, name := range slices.Sorted(maps.Keys(plan.Members)) {
		if !found[name] && !replaced[name] {
			g.Problems = append(g.Problems, "Lease "+name+" is in the plan but is missing; handoffs wait until it would have expired")
		}
	}
	slices.SortFunc(g.Replicas, func(a, b Replica) int {
		return cmp.Or(cmp.Compare(a.Identity, b.Identity), cmp.Compare(a.Lease, b.Lease))
	})
}

func (g *Group) divide() {
	gaps := slots.Every()
	for i := range g.Replicas {
		r := &g.Replicas[i]
		owns := r.claims.Minus(r.idle)
		if r.State == Left {
			owns = slots.Set{}
		} else if r.Live() && r.State != Unable {
			gaps = gaps.Minus(owns)
		}
		for _, other := range g.Replicas {
			if other.Lease == r.Lease || other.State == Left || r.State == Left {
				continue
			}
			// Of two claimants, the one that the plan names is still waiting.
			owns = owns.Minus(r.planned.And(other.claims))
			moving := r.claims.And(other.planned)
			for _, h := range []Handoff{{Phase: "warming", Part: partOf(moving.Minus(other.claims))}, {Phase: "draining", Part: partOf(moving.And(other.claims))}} {
				if h.From, h.To = r.Identity, other.Identity; h.Share > 0 && r.Live() {
					g.Handoffs = append(g.Handoffs, h)
				}
			}
		}
		r.Owns = partOf(owns)
	}
	g.Gaps = partOf(gaps)
}
