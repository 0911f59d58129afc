package replica

import (
	"errors"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/assignment"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/group/membership"
)

// census is the planner's count of the objects of all shards.
type census struct {
	// startedAt is zero until the first count starts.
	startedAt time.Time
	running   bool
	extent    load.Extent
	survey    load.Survey
	load      leases.Load
}

func (r *Replica) startCensus(extent load.Extent) {
	c := &r.census
	c.startedAt, c.running, c.extent = r.now, true, extent
	r.host.Survey(extent, func(survey load.Survey) {
		c.running, c.survey, c.load = false, survey, survey.Census()
		r.session.planner.dueAt = r.host.Now()
	})
}

// awaitsCensus counts the objects for a first plan, and reports whether that is worth waiting for. Namespaces differ in
// size, and FNV-1a puts those with similar names side by side, so a plan by hash would give one replica nearly all.
func (r *Replica) awaitsCensus(c *membership.Snapshot) bool {
	switch {
	case !r.census.startedAt.IsZero() || !r.CountsObjects || r.trouble() != nil:
	case r.MaxShare > 0:
		r.startCensus(load.Sharded) // What nobody holds will be compared with what is measured.
	case len(c.Members) > 1:
		r.startCensus(load.Reconciled) // The other types would add much to the bytes of a start.
	}
	return r.census.running && r.now.Sub(r.census.startedAt) < 4*r.LeaseDuration
}

// mayStartPlan reports whether a plan may be written when there is no readable one. A replica whose Lease was lost
// along with the plan may still be working, so the planner waits until any such replica has expired. It cannot tell a
// group's first start from that case, so it waits then too.
func (r *Replica) mayStartPlan(c *membership.Snapshot) bool {
	n, isNew := &r.session.news, !hasHistory(c)
	counting := isNew && r.awaitsCensus(c)
	switch {
	case c.Plan == nil:
		r.createPlaceholder()
		return false
	case errors.Is(c.Plan.Err, leases.ErrFormat):
		return false
	case r.SkipFirstWait && leases.IsPlaceholder(c.Plan.Lease) && r.session.plan == 0 && isNew:
		return true
	case counting:
		return false
	}
	end := c.DamagedAt.Add(max(c.LongestLease, r.LeaseDuration))
	if c.AsOf.Before(end) {
		if n.nextExpiry.IsZero() || end.Before(n.nextExpiry) {
			n.nextExpiry = end
		}
		if isNew {
			r.draftPlan(c, end)
		}
		return false
	}
	return true
}

// draftPlan lets the members of a new group sync their shares during the last third of its wait, if no more are
// arriving. Sooner, the first to arrive would load everything.
func (r *Replica) draftPlan(c *membership.Snapshot, end time.Time) {
	from := end.Add(-r.LeaseDuration / 3)
	for _, peer := range c.Members {
		from = later(from, peer.FirstSeenAt.Add(r.RenewPeriod))
	}
	if r.now.Before(from) {
		r.lookAgainAt(from)
		return
	}
	p := &r.session.planner
	p.draft, _ = assignment.Next(r.input(c))
	r.obey(preparation(p.draft.Members[c.Name]))
}

func preparation(share leases.Share) leases.Order {
	return leases.Order{Prepare: share.Slots, Kills: share.Kills}
}

// addPreparations tells the members of the draft to sync their shares.
func (r *Replica) addPreparations(orders map[string]leases.Order) {
	for name, share := range r.session.planner.draft.Members {
		if !share.Slots.IsEmpty() {
			orders[name] = preparation(share)
		}
	}
}

// hasHistory reports whether any Lease shows that the group has worked before.
func hasHistory(c *membership.Snapshot) bool {
	for _, peer := range c.Peers {
		if peer.Err != nil || peer.Record.Replaces != "" || !peer.Record.Claims.IsEmpty() {
			return true
		}
	}
	return false
}
