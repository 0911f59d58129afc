package assignment

import (
	"cmp"
	"maps"
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/membership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// isBalanced reports whether the plan is to divide by load. Every member must have asked for that.
func (p *planning) isBalanced() bool {
	wasBalanced, wanted := p.HasPlan() && p.Plan.Record.Balanced, false
	for _, peer := range p.Members {
		switch record := peer.Record; {
		case peer.Provisional:
		case record.Balance != nil:
			wanted = true
		case record.Standing != leases.Stopping:
			return false
		}
	}
	if !wasBalanced {
		return wanted && !p.Unknown // Someone whose Lease cannot be read may not have asked.
	}
	return wanted || len(p.Members) == 0
}

// spaces returns the part of the hash space that each pool is to work on, and the empty pools that pinned key values
// are waiting for. The members that are in no pool form the pool "".
func (p *planning) spaces(pools map[string][]*seat) (spaces map[string]shard.Set, waiting []string) {
	var pinners []*membership.Peer
	for _, s := range p.seats {
		if len(s.pins()) > 0 {
			pinners = append(pinners, s.peer)
		}
	}
	// If two members pin the same key value, the younger one wins, so that a rolling update can change a pin.
	slices.SortFunc(pinners, func(a, b *membership.Peer) int { return b.Compare(a) })
	spaces = map[string]shard.Set{}
	unpinned, decided := shard.All(), shard.None()
	for _, peer := range pinners {
		for _, pin := range peer.Record.Balance.Pins {
			points := pin.Points.Difference(decided)
			if points.IsEmpty() {
				continue
			}
			decided = decided.Union(points)
			if len(pools[pin.Pool]) > 0 || pin.Wait {
				spaces[pin.Pool], unpinned = spaces[pin.Pool].Union(points), unpinned.Difference(points)
			}
		}
	}
	spaces[""] = unpinned
	for _, pool := range slices.Sorted(maps.Keys(spaces)) {
		if len(pools[pool]) == 0 && pool != "" {
			waiting = append(waiting, pool)
		}
	}
	return spaces, waiting
}

// waitsFor reports whether any key value is pinned to a pool with Wait set.
func (p *planning) waitsFor(pool string) bool {
	return slices.ContainsFunc(p.seats, func(s *seat) bool {
		return slices.ContainsFunc(s.pins(), func(pin leases.Pin) bool { return pin.Pool == pool && pin.Wait })
	})
}

// pins returns a member's pins. Those of a member that is stopping no longer apply.
func (s *seat) pins() []leases.Pin {
	if s.peer == nil || s.peer.Record.Balance == nil || s.is(leases.Stopping) {
		return nil
	}
	return s.peer.Record.Balance.Pins
}

// divideByLoad sets the holders' shares, pool by pool. It returns the empty pools that pinned key values are waiting
// for, and the points of those key values.
func (p *planning) divideByLoad(holders []*seat) (waiting []string, withheld shard.Set) {
	pools := map[string][]*seat{}
	for _, s := range holders {
		pools[s.Pool] = append(pools[s.Pool], s)
	}
	spaces, waiting := p.spaces(pools)
	var loads loadMap
	for _, pool := range slices.Sorted(maps.Keys(pools)) {
		bins, needed := p.binsOf(pools[pool], spaces[pool])
		if needed {
			if loads == nil {
				loads = newLoadMap(p.summaries())
			}
			byLoad(bins, spaces[pool], loads)
		}
		for i, s := range pools[pool] {
			s.Slots.Set = bins[i].share
			if !s.holds() {
				s.Standby = NoKeys
			}
		}
	}
	for _, pool := range waiting {
		withheld = withheld.Union(spaces[pool])
	}
	return waiting, withheld
}

// NoKeys is the Standby reason of a member whose pool has fewer keys than members.
const NoKeys = "its pool has too few keys to give it one"

// summaries returns the members' load summaries. Those of members that have stopped or expired come last. They are
// included because they show how much load their ranges will bring to the next owners.
func (p *planning) summaries() (summaries []leases.Load) {
	for _, present := range []bool{true, false} {
		for _, name := range slices.Sorted(maps.Keys(p.Peers)) {
			if balance := p.Peers[name].Record.Balance; balance != nil && p.Present[name] == present {
				summaries = append(summaries, balance.Load)
			}
		}
	}
	if !slices.ContainsFunc(summaries, func(summary leases.Load) bool { return !summary.IsZero() }) {
		return []leases.Load{p.Census}
	}
	return summaries
}

// binsOf returns a bin for each member of a pool, and whether anything needs to move. It runs each time the plan is
// computed, so it looks only at total loads.
func (p *planning) binsOf(seats []*seat, space shard.Set) (bins []*bin, needed bool) {
	var held []shard.Range
	for _, s := range seats {
		b := &bin{weight: cmp.Or(s.Weight, 1), share: s.Slots.Intersect(space), settled: true}
		bins, held = append(bins, b), append(held, b.share.Ranges()...)
		needed = needed || b.share.IsEmpty() && p.Planned()[s.name].Standby != NoKeys
		if s.peer != nil && s.peer.Record.Balance != nil {
			b.summary = s.peer.Record.Balance.Load
		}
	}
	if !isDisjoint(held) {
		var taken shard.Set // The plan was lost during a handoff, and two members claim a range.
		for _, b := range bins {
			b.share = b.share.Difference(taken)
			taken = taken.Union(b.share)
		}
	}
	if needed || !shard.NewSet(held...).Equal(space) {
		return bins, !space.IsEmpty()
	}
	// Relieve overload only once the plan has stood for a Lease duration, so that moveBudget limits the rate of moves.
	if !p.HasPlan() || p.Now.Sub(p.Plan.SeenAt) < p.LeaseDuration {
		return bins, false
	}
	return bins, markOverloaded(bins)
}

func isDisjoint(ranges []shard.Range) bool {
	slices.SortFunc(ranges, func(a, b shard.Range) int { return cmp.Compare(a.First, b.First) })
	for i := 1; i < len(ranges); i++ {
		if ranges[i].First <= ranges[i-1].Last {
			return false
		}
	}
	return true
}
