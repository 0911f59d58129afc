package assignment

import (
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
		if p.balanced && len(s.pins()) > 0 {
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
