package status

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Describe sorts Leases into groups, in order of namespace and name.
func Describe(all []coordinationv1.Lease, now time.Time) []Group {
	byGroup := map[[2]string][]*coordinationv1.Lease{}
	for i := range all {
		id := [2]string{all[i].Namespace, all[i].Labels[leases.GroupLabel]}
		byGroup[id] = append(byGroup[id], &all[i])
	}
	groups := []Group{}
	for _, id := range slices.SortedFunc(maps.Keys(byGroup), func(a, b [2]string) int {
		return slices.Compare(a[:], b[:])
	}) {
		g := Group{Namespace: id[0], Name: id[1], Replicas: []Replica{}}
		plan := g.readPlan(byGroup[id])
		g.readMembers(byGroup[id], plan, now)
		g.divide()
		g.readReports()
		g.weigh()
		groups = append(groups, g)
	}
	return groups
}

func (g *Group) readPlan(own []*coordinationv1.Lease) leases.Plan {
	i := slices.IndexFunc(own, func(l *coordinationv1.Lease) bool { return l.Name == leases.PlanName(g.Name) })
	if i < 0 || leases.IsPlaceholder(own[i]) {
		g.Problems = append(g.Problems,
			"there is no plan yet, which is normal for a new group: its replicas wait one Lease duration")
		return leases.Plan{}
	}
	plan, err := leases.Read[leases.Plan](own[i])
	if err != nil {
		g.Problems = append(g.Problems, err.Error())
	}
	g.Balanced, g.NoRoom = plan.Balanced, plan.Shortage.String()
	for _, pool := range plan.Waiting {
		g.Problems = append(g.Problems, fmt.Sprintf("the keys that are pinned to the pool %q wait for a replica in it", pool))
	}
	return plan
}

func (g *Group) readMembers(own []*coordinationv1.Lease, plan leases.Plan, now time.Time) {
	replaced, found := map[string]bool{}, map[string]bool{}
	for _, lease := range own {
		found[lease.Name] = true
		if lease.Name == leases.PlanName(g.Name) {
			continue
		}
		member, err := leases.Read[leases.Member](lease)
		if err != nil {
			g.Problems = append(g.Problems, err.Error())
			continue
		}
		r := replicaOf(lease, member, plan.Members[lease.Name], now)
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
			g.Problems = append(g.Problems,
				"Lease "+name+" is in the plan but is missing; handoffs wait until it would have expired")
		}
	}
	slices.SortFunc(g.Replicas, func(a, b Replica) int {
		return cmp.Or(cmp.Compare(a.Identity, b.Identity), cmp.Compare(a.Lease, b.Lease))
	})
}

func replicaOf(lease *coordinationv1.Lease, member leases.Member, share leases.Share, now time.Time) Replica {
	r := Replica{Identity: member.Identity, Lease: lease.Name, State: Active, record: member, planned: share.Slots.Set}
	r.report, r.Full = leases.ReadReport(lease), member.Full
	if lease.Spec.RenewTime != nil {
		r.Renewed = lease.Spec.RenewTime.Time
	}
	_, drained := lease.Annotations[leases.DrainAnnotation]
	// Every replica is unable to work for its first moments.
	isStarting := member.Claims.IsEmpty() && now.Sub(lease.CreationTimestamp.Time) < member.Duration.Duration/3
	switch {
	case member.State == leases.Left:
		r.State = Left
	case now.Sub(r.Renewed) > member.Duration.Duration*2/3:
		r.State = Stale
	case member.Standing == leases.Stopping:
		r.State = Leaving
	case drained && member.Claims.IsEmpty() && share.Slots.IsEmpty():
		r.State = Drained
	case drained:
		r.State = Draining
	case member.Standing == leases.Unable && isStarting:
		r.State = Joining
	case member.Standing == leases.Unable:
		r.State, r.Reason = Unable, member.Reason
	case share.Standby != "":
		r.State, r.Reason = Standby, share.Standby
	case member.Claims.IsEmpty():
		r.State = Joining
	}
	return r
}

// divide finds what each replica owns, the handoffs and the gaps.
func (g *Group) divide() {
	var worked []shard.Range
	var receivers []Replica
	for _, r := range g.Replicas {
		if r.State != Left {
			receivers = append(receivers, r)
		}
	}
	for i := range g.Replicas {
		r := &g.Replicas[i]
		if r.State == Left {
			continue
		}
		owns := r.record.Claims.Difference(r.record.Idle.Set)
		if r.Live() && r.State != Unable {
			worked = append(worked, owns.Ranges()...)
		}
		leaving := r.record.Claims.Difference(r.planned)
		for _, other := range receivers {
			if other.Lease == r.Lease {
				continue
			}
			if moving := leaving.Intersect(other.planned); r.Live() && !moving.IsEmpty() {
				g.addHandoff(*r, other, "warming", moving.Difference(other.record.Claims.Set))
				g.addHandoff(*r, other, "draining", moving.Intersect(other.record.Claims.Set))
			}
		}
		r.Owns = partOf(owns)
	}
	g.Gaps = partOf(shard.All().Difference(shard.NewSet(worked...)))
}

func (g *Group) addHandoff(from, to Replica, phase string, points shard.Set) {
	if !points.IsEmpty() {
		g.Handoffs = append(g.Handoffs, Handoff{From: from.Identity, To: to.Identity, Phase: phase, Part: partOf(points)})
	}
}

func (g *Group) readReports() {
	var total float64
	for _, r := range g.Replicas {
		if r.hasCurrentReport() {
			total += r.report.Load
		}
	}
	// A replica's fraction of the group's load is meaningless unless every working replica has reported.
	partial := slices.ContainsFunc(g.Replicas, func(r Replica) bool {
		return r.Live() && r.Owns.Share > 0 && !r.hasCurrentReport()
	})
	for i := range g.Replicas {
		r := &g.Replicas[i]
		if r.report != nil {
			r.Version, r.Memory = r.report.Version, r.report.Memory
		} else if r.record.IsObsolete() {
			r.Version = "0.1.0"
		}
		if r.hasCurrentReport() {
			r.Objects, r.Waiting, r.Filtering = r.report.Objects, &r.report.Waiting, r.report.Filtering
			r.Whole = r.report.Whole
			if !partial {
				r.Load = new(r.report.Load / max(total, 1))
			}
		}
	}
}

// weigh fills in the replicas' weights, pools and hot key values.
func (g *Group) weigh() {
	var balancing []*Replica
	loads, weights := map[string]float64{}, map[string]float64{} // by pool
	unbalanced := ""
	for i := range g.Replicas {
		r := &g.Replicas[i]
		switch {
		case !r.Live():
		case r.record.Balance != nil:
			load, _ := r.record.Balance.Load.Total()
			r.Weight, r.Pool = r.record.Balance.Weight, r.record.Balance.Pool
			loads[r.Pool], balancing = loads[r.Pool]+load, append(balancing, r)
			if !r.planned.IsEmpty() {
				weights[r.Pool] += r.Weight
			}
		case r.State == Active:
			unbalanced = r.Identity
		}
	}
	for _, r := range balancing {
		_, key := r.record.Balance.Load.Total()
		if g.Balanced && !r.planned.IsEmpty() && key > 1.1*loads[r.Pool]*r.Weight/weights[r.Pool] {
			r.HotKey = r.record.Balance.Load.Heaviest
		}
	}
	if len(balancing) > 0 && unbalanced != "" {
		g.Problems = append(g.Problems,
			fmt.Sprintf("balancing, weights and pins are off, because %s does not ask for them", unbalanced))
	}
}
