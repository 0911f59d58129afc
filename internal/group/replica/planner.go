package replica

import (
	"fmt"
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/assignment"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/membership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// planCost, times the number of members, is the pause after a write of the plan. In a large group it batches many
	// changes into one write.
	planCost = 500 * time.Microsecond
	// maxDeletions is how many Leases are deleted at once.
	maxDeletions = 4
)

// planner is the extra state of the member that wrote the latest bulletin. It is safe for two members to believe that
// they are the planner, because each write is conditional on the version that it was based on.
type planner struct {
	// active is set once memory has been taken over from the last planner.
	active       bool
	memory       leases.Memory
	rememberedAt time.Time
	hasSuccessor bool
	hadMail      bool
	// lapsedAt is zero unless this planner has seen a lapse whose end no bulletin has told yet.
	lapsedAt uint64
	// dueAt is when the Snapshot must be computed again even if no Lease has changed, or zero.
	dueAt time.Time

	// draft is the likely first plan of a new group that is still waiting.
	draft leases.Plan
	// shortage is that of the last plan seen, and shortageText what was last reported.
	shortage     shard.Set
	shortageText string

	plan, bulletin pace
	// tried holds when we last sent a request for each version of a Lease, so that we do not repeat the request while
	// its result is still on its way through the watch.
	tried     map[string]time.Time
	deletions int
	published publication
}

// pace limits the rate of writes to one Lease, and allows one at a time.
type pace struct {
	busy   bool
	nextAt time.Time
}

func (r *Replica) isPlanner() bool {
	s := r.session
	return s.lease.stored != nil && s.news.bulletin.Planner == s.lease.name()
}

// lookAgainAt asks for the Snapshot to be computed again no later than t.
func (r *Replica) lookAgainAt(t time.Time) {
	if p := &r.session.planner; p.dueAt.IsZero() || t.Before(p.dueAt) {
		p.dueAt = t
	}
	r.wakeAt(t)
}

// mayWrite reports whether a write is allowed now. If not, the Snapshot is computed again once it is.
func (r *Replica) mayWrite(p *pace) bool {
	if r.now.Before(p.nextAt) {
		r.lookAgainAt(p.nextAt)
		return false
	}
	return !p.busy
}

// sendPaced sends a request, and holds back the next one of the same pace for the pause, or for longer if it fails.
func (r *Replica) sendPaced(
	p *pace, pause time.Duration, verb Verb, lease *coordinationv1.Lease, done func(*coordinationv1.Lease, error),
) {
	s := r.session
	p.busy, p.nextAt = true, r.now.Add(min(pause, r.RenewPeriod))
	r.host.Send(verb, lease, func(stored *coordinationv1.Lease, err error) {
		p.busy, s.planner.dueAt = false, r.host.Now()
		if err != nil {
			p.nextAt = later(p.nextAt, r.host.Now().Add(r.RenewPeriod/4))
		}
		if s.lost == nil && !r.exit.begun {
			r.logFailure(err, "A request for the group's Leases failed; trying again")
			done(stored, err)
		}
	})
}

func (r *Replica) leadOrFollow(c *membership.Snapshot) {
	p := &r.session.planner
	// A planner whose watch is behind stops writing the bulletin, so that a deputy takes over. If none has after a few
	// periods, their watches must be behind too, and it goes on.
	if r.viewLag() > r.RenewPeriod && r.bulletinSilence() < 3+deputies || r.session.lost != nil {
		return
	}
	if !r.isPlanner() && !r.shouldSucceed(c) {
		return
	}
	if !p.active {
		p.memory, p.rememberedAt = r.session.news.bulletin.Memory, r.now
	}
	if r.isPlanner() {
		p.active = true
		r.plan(c)
	}
	r.publish(c)
}

func (r *Replica) plan(c *membership.Snapshot) {
	p := &r.session.planner
	if c.HasPlan() {
		p.draft = leases.Plan{}
	} else if !r.mayStartPlan(c) {
		return
	}
	var next leases.Plan
	next, p.memory = assignment.Next(r.input(c))
	p.rememberedAt = r.now
	if p.memory.GatherFor > 0 {
		r.lookAgainAt(r.now.Add(p.memory.GatherFor))
	}
	r.nameShortage(c, &next.Shortage)
	r.noteShortage(c, next.Shortage)
	if !c.HasPlan() || !next.Equal(c.Plan.Record) {
		r.writePlan(c, next)
	}
	r.deleteUnlisted(c)
}

func (r *Replica) input(c *membership.Snapshot) assignment.Input {
	s, p := r.session, &r.session.planner
	input := assignment.Input{
		Snapshot: c, Now: r.now, Memory: p.memory, Elapsed: r.now.Sub(p.rememberedAt), Draft: p.draft,
		Hasty: r.SkipFirstWait,
	}
	if r.CountsObjects {
		input.Census = r.census.load
	}
	if s.replaces != "" {
		input.ReturnedAt = s.lease.createdAt
	}
	return input
}

// firstTry reports whether no request has been sent for this version of a Lease in the last RenewPeriod. If so, it
// records that one is being sent now.
func (r *Replica) firstTry(lease *coordinationv1.Lease) bool {
	p := &r.session.planner
	if p.tried == nil {
		p.tried = map[string]time.Time{}
	}
	maps.DeleteFunc(p.tried, func(_ string, at time.Time) bool { return r.now.Sub(at) >= r.RenewPeriod })
	key := lease.Name + "@" + lease.ResourceVersion
	if _, tried := p.tried[key]; tried {
		return false
	}
	p.tried[key] = r.now
	return true
}

func (r *Replica) writePlan(c *membership.Snapshot, plan leases.Plan) {
	p := &r.session.planner
	if !r.mayWrite(&p.plan) || !r.firstTry(c.Plan.Lease) {
		return
	}
	r.logger.V(1).Info("Writing the plan", "members", len(plan.Members), "byLoad", plan.Balanced)
	lease := c.Plan.Lease.DeepCopy()
	leases.Write(lease, r.Group, plan)
	r.sendPaced(&p.plan, planCost*time.Duration(len(plan.Members)), Update, lease, func(*coordinationv1.Lease, error) {})
}

func (r *Replica) createPlaceholder() {
	p, placeholder := &r.session.planner, leases.Placeholder(r.Group)
	if !r.mayWrite(&p.plan) || !r.firstTry(placeholder) {
		return
	}
	r.logger.Info("The group has no plan; waiting for any earlier replica to expire",
		"for", max(r.view.LongestLease, r.LeaseDuration), "skipped", r.SkipFirstWait)
	r.sendPaced(&p.plan, 0, Create, placeholder, func(_ *coordinationv1.Lease, err error) {
		if apierrors.IsAlreadyExists(err) {
			r.sendPaced(&p.plan, 0, Get, placeholder, r.relabelPlan)
		}
	})
}

// relabelPlan restores the group's label on a plan that has lost it. The watch then delivers the plan, and it is
// validated as usual.
func (r *Replica) relabelPlan(found *coordinationv1.Lease, err error) {
	switch {
	case err != nil || found.Labels[leases.GroupLabel] == r.Group:
	case leases.Fingerprint(found) == "":
		r.logger.Error(fmt.Errorf("the Lease %s is not this group's; delete it, or choose another group name", found.Name),
			"Cannot write the plan")
	default:
		found = found.DeepCopy()
		metav1.SetMetaDataLabel(&found.ObjectMeta, leases.GroupLabel, r.Group)
		r.sendPaced(&r.session.planner.plan, 0, Update, found, func(*coordinationv1.Lease, error) {})
	}
}

// deleteUnlisted deletes the Leases of members that have left or expired, but only once the plan no longer lists them.
// If a listed member's Lease were missing, all handoffs would wait for it to expire.
func (r *Replica) deleteUnlisted(c *membership.Snapshot) {
	p := &r.session.planner
	var gone []string
	for name := range c.Peers {
		if _, planned := c.Planned()[name]; !planned && !c.Present[name] && c.HasPlan() {
			gone = append(gone, name)
		}
	}
	slices.Sort(gone)
	for _, name := range gone {
		if lease := c.Peers[name].Lease; p.deletions < maxDeletions && r.firstTry(lease) {
			p.deletions++
			r.host.Send(Delete, lease, func(_ *coordinationv1.Lease, err error) {
				p.deletions--
				if !apierrors.IsNotFound(err) {
					r.logFailure(err, "Deleting a Lease that has ended failed; trying again")
				}
			})
		}
	}
}
