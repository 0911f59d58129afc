package membership

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Observer is the replica from whose point of view a Snapshot is computed.
type Observer struct {
	Name          string
	Key           shard.Key
	Hash          shard.Hash
	LeaseDuration time.Duration
	// AsOf is when the observer sent the latest of its own writes that its watch has delivered. The view is complete up
	// to that time. Expiry is judged at AsOf and not at the present, so a lagging watch makes nobody look dead.
	AsOf time.Time
}

// Snapshot is the group's membership as one replica computes it from a View: who may be working, and whose claims
// overlap. It is valid only until the View changes.
type Snapshot struct {
	*View
	Observer

	// Present holds the Lease names of all replicas that may still be working, even if the Lease itself is gone.
	Present map[string]bool
	// Members are the present replicas whose Lease is readable and has the observer's key and hash.
	Members map[string]*Peer
	// Ended holds the Leases under which all work has stopped: their state is Left, or a later Lease replaces them.
	Ended map[string]bool
	// Unknown is set if some replica may be working and we cannot tell on which ranges. No range is cleared then.
	Unknown bool
	// NextExpiry is when the next present replica expires unless it renews, or zero if there is none.
	NextExpiry time.Time

	// contested is the ranges that two or more members claim. awaited is the ranges that any other holder should give
	// up: those that their planned owner claims and knows to be its own, and those that the plan withholds from everyone.
	contested, awaited shard.Set
	// kept holds the Order.Keep of some givers.
	kept map[string]shard.Set
	// givers are the members that claim more than the plan gives them.
	givers []*Peer
	// staying counts the members that are not stopping.
	staying int
}

// Take computes a Snapshot.
func Take(view *View, observer Observer) *Snapshot {
	c := &Snapshot{
		View: view, Observer: observer, Ended: map[string]bool{},
		Present: make(map[string]bool, len(view.Peers)), Members: make(map[string]*Peer, len(view.Peers)),
	}
	for name, p := range view.Peers {
		if p.Record.Replaces != "" {
			c.Ended[p.Record.Replaces] = true
		}
		if p.Record.State == leases.Left {
			c.Ended[name] = true
		}
	}
	for name, p := range view.Peers {
		c.notePresence(name, p.SeenAt.Add(c.durationOf(p)))
		if c.Present[name] {
			c.classify(name, p)
		}
	}
	for name, share := range view.Planned() {
		if view.Peers[name] == nil {
			c.notePresence(name, view.missingSince[name].Add(share.Duration.Duration))
			c.Unknown = c.Unknown || c.Present[name]
		}
	}
	c.compareClaims()
	c.chooseKeepers()
	return c
}

func (c *Snapshot) durationOf(p *Peer) time.Duration {
	if p.Err != nil {
		return max(c.LeaseDuration, leases.SpecDuration(p.Lease), c.Planned()[p.Lease.Name].Duration.Duration)
	}
	return p.Record.Duration.Duration
}

// notePresence marks a replica as present, unless it has ended or expired.
func (c *Snapshot) notePresence(name string, expiry time.Time) {
	if c.Ended[name] || !c.AsOf.Before(expiry) {
		return
	}
	c.Present[name] = true
	if c.NextExpiry.IsZero() || expiry.Before(c.NextExpiry) {
		c.NextExpiry = expiry
	}
}

func (c *Snapshot) classify(name string, p *Peer) {
	switch {
	case p.Err != nil:
		c.Unknown = true
	case p.Record.IsObsolete():
		// Its Lease may be one that a late Create has put back, without the claims that it is still working on.
		_, planned := c.Planned()[name]
		c.Unknown = c.Unknown || planned || !p.Record.Claims.IsEmpty()
	case !c.agreesWith(p.Record):
		c.Unknown = c.Unknown || !p.Record.Claims.IsEmpty()
	default:
		c.Members[name] = p
	}
}

func (c *Snapshot) agreesWith(m leases.Member) bool { return m.Key == c.Key && m.Hash == c.Hash }

func (c *Snapshot) compareClaims() {
	var claims, awaited, contested []shard.Range
	for name, p := range c.Members {
		claims = append(claims, p.Record.Claims.Ranges()...)
		share := c.Planned()[name].Slots
		awaited = append(awaited, p.Record.Claims.Intersect(share.Set).Intersect(p.Record.Target.Set).Ranges()...)
		if !share.Covers(p.Record.Claims.Set) {
			c.givers = append(c.givers, p)
		}
		if p.Record.Standing != leases.Stopping && !p.Provisional {
			c.staying++
		}
	}
	if c.HasPlan() {
		awaited = append(awaited, c.Plan.Record.Withheld.Ranges()...)
	}
	slices.SortFunc(claims, func(a, b shard.Range) int { return cmp.Compare(a.First, b.First) })
	var reach uint64 // the last point of the claims so far
	for i, r := range claims {
		if i > 0 && r.First <= reach {
			contested = append(contested, shard.Range{First: r.First, Last: min(r.Last, reach)})
		}
		reach = max(reach, r.Last)
	}
	c.awaited, c.contested = shard.NewSet(awaited...), shard.NewSet(contested...)
}

// chooseKeepers lets only the newest of its claimants keep a range, since two would wait for each other. A member that
// the plan does not list keeps nothing: it could be cleared beside one whose Lease was lost with the plan.
func (c *Snapshot) chooseKeepers() {
	c.kept = map[string]shard.Set{}
	taken := c.awaited
	for _, p := range slices.Backward(slices.SortedFunc(slices.Values(c.givers), (*Peer).Compare)) {
		share, planned := c.Planned()[p.Lease.Name]
		kept := p.Record.Idle.Intersect(p.Record.Target.Set).Difference(share.Slots.Set)
		if planned && !kept.IsEmpty() {
			c.kept[p.Lease.Name], taken = kept.Difference(taken), taken.Union(kept)
		}
	}
}

// OrderFor returns the order for a member.
func (c *Snapshot) OrderFor(name string) (order leases.Order) {
	p := c.Members[name]
	claims := p.Record.Claims.Set
	share, planned := c.Planned()[name]
	if planned {
		order = leases.Order{
			Plan: leases.Revision(c.Plan.Lease), Share: share.Slots, Standby: share.Standby, Refused: share.Refused,
			Kills: share.Kills,
		}
	}
	working := claims.Difference(p.Record.Idle.Set)
	if c.staying == 0 {
		order.Give.Set = working // There is nobody to wait for.
	} else {
		order.Keep.Set = c.kept[name]
		// Give leaves out the Target, so that a claim within it is never one that an earlier order is about to end.
		order.Give.Set = working.Difference(share.Slots.Set).Difference(p.Record.Target.Set).Intersect(c.awaited)
	}
	switch waiting := p.Record.Idle.Intersect(share.Slots.Set).Union(order.Keep.Set); {
	case waiting.IsEmpty():
	case c.Unknown:
		order.WaitsFor = "a replica whose Lease is missing or damaged, until it expires"
	default:
		order.Clear.Set, order.AsOf = waiting.Difference(c.contested), leases.Revision(p.Lease)
		order.WaitsFor = c.nameHolders(waiting.Difference(order.Keep.Set), p)
	}
	return order
}

// nameHolders lists the others who claim some of the ranges that a member waits for.
func (c *Snapshot) nameHolders(ranges shard.Set, waiter *Peer) string {
	const most = 3
	var names []string
	for _, p := range c.givers {
		if p != waiter && !p.Record.Claims.Intersect(ranges).IsEmpty() {
			names = append(names, p.Record.Identity)
		}
	}
	slices.Sort(names)
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}

// Orders returns the orders that belong in the bulletin: those that a member has not yet acknowledged or carried out.
func (c *Snapshot) Orders() map[string]leases.Order {
	orders := map[string]leases.Order{}
	for name, p := range c.Members {
		order := c.OrderFor(name)
		acknowledged := order.Share.Union(order.Keep.Set).Equal(p.Record.Target.Set) &&
			(order.Standby != "") == p.Record.Standby
		if order.Plan != 0 && !acknowledged || order.Refused || !order.Give.IsEmpty() || !order.Clear.IsEmpty() ||
			order.WaitsFor != "" {
			orders[name] = order
		}
	}
	return orders
}

// Shortage returns that of the plan, which is zero if there is no plan.
func (c *Snapshot) Shortage() leases.Shortage {
	if !c.HasPlan() {
		return leases.Shortage{}
	}
	return c.Plan.Record.Shortage
}

// Unowned returns the fraction of the hash space that has no worker. Only members that are healthy and have renewed
// after since count as workers.
func (c *Snapshot) Unowned(since time.Time) float64 {
	var worked []shard.Range
	for _, p := range c.Members {
		if p.SeenAt.After(since) && p.Record.Standing != leases.Unable {
			worked = append(worked, p.Record.Claims.Difference(p.Record.Idle.Set).Ranges()...)
		}
	}
	return shard.All().Difference(shard.NewSet(worked...)).Fraction() // 1 minus the rest would round a pinned key away.
}
