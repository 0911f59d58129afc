// Package assignment computes the plan: which member should own which ranges. It does no I/O and reads no clock.
//
// Wrong shares can delay work, but cannot give an object two owners. Safety depends only on which members the plan
// lists.
package assignment

import (
	"maps"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/membership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// The annotations of a Lease may take 256 KiB. These bound the parts of a plan that grow with the group.
const (
	// maxReasonBytes is how much of the Standby texts is stored in full.
	maxReasonBytes = 32 << 10
	// maxSeatBytes limits the members that are listed, at the length of each name and seatBytes more.
	maxSeatBytes, seatBytes = 200 << 10, 80
)

// Input is all that a plan depends on. Every delay is a multiple of the observer's LeaseDuration.
type Input struct {
	*membership.Snapshot
	Now time.Time
	// Memory is the result of the last call, which was Elapsed ago.
	Memory  leases.Memory
	Elapsed time.Duration
	// ReturnedAt is when the planner joined again after losing its Lease, or zero.
	ReturnedAt time.Time
	// Census is the load of all ranges as it was counted, or zero. It is used where nothing has been measured.
	Census leases.Load
	// Draft is the result of the last call, if there is no plan yet.
	Draft leases.Plan
	// Hasty is set if the plan should not wait for members that may be on their way.
	Hasty bool
}

// A seat is one member's entry in the plan that is being computed. A holder is a seat with a non-empty share.
type seat struct {
	name string
	// peer is nil if the member's Lease is missing, damaged or expired.
	peer *membership.Peer
	leases.Share
}

func (s *seat) holds() bool { return !s.Slots.IsEmpty() }

func (s *seat) is(standing leases.Standing) bool {
	return s.peer != nil && s.peer.Record.Standing == standing
}

type planning struct {
	Input
	previous leases.Plan
	seats    []*seat
	// expected is the plan's Size. gathering is set while more than one of those members is missing.
	expected  int
	gathering bool
	loadMap   loadMap // nil until it is needed
	// afterOutage is set while the members of a group that lost its Leases together are coming back.
	afterOutage bool
	balanced    bool
}

// Next returns the plan for the present membership, and the memory for the next call. It is stable: given its own plan,
// it returns the same one until the group changes or time passes.
func Next(in Input) (leases.Plan, leases.Memory) {
	p := &planning{Input: in, previous: in.Draft}
	if in.HasPlan() {
		p.previous = in.Plan.Record
	}
	p.Memory = aged(in.Memory, in.Elapsed)
	p.balanced = p.isBalanced()
	p.afterOutage = p.isAfterOutage()
	p.fillSeats()
	p.noteCrashes()
	holders := p.chooseHolders()
	p.unseatAllBut(holders)
	p.expected = p.size(len(holders))

	plan := leases.Plan{Members: make(map[string]leases.Share, len(p.seats)), Balanced: p.balanced, Size: p.expected}
	p.divide(holders, &plan)
	reasons := 0
	for _, s := range p.seats {
		if reasons += len(s.Standby); reasons > maxReasonBytes && len(s.Standby) > len(NoKeys) {
			s.Standby = "as for other standby replicas"
		}
		if s.peer != nil {
			s.Kills = p.crashesOf(s.peer.Record.Identity).Kills
		}
		plan.Members[s.name] = s.Share
	}
	return plan, p.Memory
}

// isAfterOutage reports whether the group is recovering from an outage in which the planner lost its Lease. That lasts
// until no member has rejoined for one Lease duration, and for three at most.
func (p *planning) isAfterOutage() bool {
	if p.ReturnedAt.IsZero() || p.Now.Sub(p.ReturnedAt) > 3*p.LeaseDuration {
		return false
	}
	latest := p.ReturnedAt
	for _, peer := range p.Members {
		if peer.Record.Replaces != "" && peer.FirstSeenAt.After(latest) {
			latest = peer.FirstSeenAt
		}
	}
	return p.Now.Sub(latest) < p.LeaseDuration
}

// fillSeats decides which members the plan lists, and starts each with its present share.
func (p *planning) fillSeats() {
	listed := map[string]bool{}
	for name, share := range p.Planned() {
		awaited := p.afterOutage && !p.Ended[name] && !share.Slots.IsEmpty()
		if p.Present[name] || awaited {
			listed[name] = true
		}
	}
	// A member has no claims until its Lease has been updated and the plan lists it, so it is safe to leave one out.
	for _, name := range slices.Sorted(maps.Keys(p.Members)) {
		peer := p.Members[name]
		hasRoom := len(listed) < maxSeatBytes/(len(name)+seatBytes)
		if !peer.Provisional && (hasRoom || !peer.Record.Claims.IsEmpty()) {
			listed[name] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(listed)) {
		share, planned := p.previous.Members[name]
		s := &seat{name: name, peer: p.Members[name], Share: leases.Share{Slots: share.Slots, Duration: share.Duration}}
		if s.peer != nil && !planned {
			// A member that the plan does not list starts with what it claims, in case the plan was lost, and with the
			// share of its previous Lease.
			record := s.peer.Record
			s.Slots.Set, s.Duration = record.Claims.Union(p.Planned()[record.Replaces].Slots.Set), record.Duration
		}
		if p.balanced {
			s.notePool(share)
		}
		p.seats = append(p.seats, s)
	}
}

func (s *seat) notePool(before leases.Share) {
	s.Pool, s.Weight = before.Pool, before.Weight
	if s.peer != nil && s.peer.Record.Balance != nil {
		s.Pool, s.Weight = s.peer.Record.Balance.Pool, s.peer.Record.Balance.Weight
	}
	if s.Weight == 1 {
		s.Weight = 0
	}
}

func (p *planning) unseatAllBut(holders []*seat) {
	chosen := make(map[*seat]bool, len(holders))
	for _, s := range holders {
		chosen[s] = true
	}
	for _, s := range p.seats {
		if !chosen[s] {
			s.Slots.Set = shard.None()
		}
	}
}
