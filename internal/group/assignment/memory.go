package assignment

import (
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/membership"
)

// These are in Lease durations.
const (
	// rolloutStep is the longest time between two steps of one rolling update.
	rolloutStep = 4
	// crashMemory is how long an identity's crashes are remembered. It is longer than longestHoldBack, the longest that
	// a crashing member is denied a share, and a kubelet's longest restart back-off together.
	crashMemory, longestHoldBack = 80, 20
)

// maxCrashes bounds the identities that are remembered.
const maxCrashes = 32

// aged returns the memory after some time has passed, without the entries that have run out.
func aged(m leases.Memory, by time.Duration) leases.Memory {
	for _, countdown := range []*time.Duration{&m.NewestFor, &m.RolloutFor, &m.RecoveryFor, &m.GatherFor} {
		*countdown = max(0, *countdown-by)
	}
	if m.NewestFor == 0 {
		m.Newest, m.SizeBefore = "", 0
	}
	if m.RolloutFor == 0 {
		m.RolloutSize = 0
	}
	var crashes []leases.Crashes
	for _, c := range m.Crashes {
		c.For -= by
		if c.For > 0 {
			crashes = append(crashes, c)
		}
	}
	m.Crashes = crashes
	return m
}

func (p *planning) noteGrowth(holders int, admitted []*seat) {
	if holders > 0 && len(admitted) > 0 {
		p.Memory.Newest, p.Memory.NewestFor, p.Memory.SizeBefore = admitted[len(admitted)-1].name,
			rolloutStep*p.LeaseDuration, holders
	}
}

// noteRollout recognises a rolling update by its first step: a member joins, and an older one stops. Giving a surge pod
// a share at once would move objects twice, so later surge pods wait and take the share of a member that stops.
func (p *planning) noteRollout(holders int) {
	newest := p.Members[p.Memory.Newest]
	for _, s := range p.seats {
		switch {
		case !s.is(leases.Stopping) || !s.holds():
		case p.Memory.RolloutFor > 0:
			p.Memory.RolloutFor = rolloutStep * p.LeaseDuration
		case newest != nil && s.peer != newest && !newest.Lease.CreationTimestamp.Before(&s.peer.Lease.CreationTimestamp):
			p.Memory.RolloutFor, p.Memory.RolloutSize = rolloutStep*p.LeaseDuration, max(holders, p.Memory.SizeBefore)
		}
	}
}

// noteCrashes counts the members that have expired since the last plan.
func (p *planning) noteCrashes() {
	for i, c := range p.Memory.Crashes {
		if slices.ContainsFunc(p.seats, func(s *seat) bool { return s.peer != nil && s.peer.Record.Replaces == c.Last }) {
			p.Memory.Crashes[i].Kills = 0 // That process had only lost its Lease. It knows of any earlier kills itself.
		}
	}
	for _, peer := range p.expired() {
		name, identity := peer.Lease.Name, peer.Record.Identity
		// Identities need not be unique. If a live holder has this one too, it does not identify the replica that
		// crashed. A share in a draft shows nothing, since the successor is given one too.
		if p.HasPlan() && slices.ContainsFunc(p.seats, func(s *seat) bool {
			return s.holds() && s.peer != nil && s.peer.Record.Identity == identity
		}) {
			continue
		}
		crashes := p.crashesOf(identity)
		if last := p.Peers[crashes.Last]; last != nil && peer.Compare(last) <= 0 {
			continue // It has been counted.
		}
		if p.mayHaveRunOut(peer) {
			crashes.Kills++
		}
		others := slices.DeleteFunc(p.Memory.Crashes, func(c leases.Crashes) bool { return c.Identity == identity })
		p.Memory.Crashes = append(others[max(0, len(others)-maxCrashes+1):], leases.Crashes{
			Identity: identity, Count: crashes.Count + 1, Kills: crashes.Kills, Last: name,
			For: crashMemory * p.LeaseDuration,
		})
	}
}

// expired returns, oldest first, the members that have expired and that the plan lists, or that were preparing for it.
func (p *planning) expired() (peers []*membership.Peer) {
	for name, peer := range p.Peers {
		_, planned := p.Planned()[name]
		planned = planned || !p.HasPlan() && peer.Record.Preparing
		if planned && peer.Err == nil && !p.Present[name] && !p.Ended[name] && !p.afterOutage {
			peers = append(peers, peer)
		}
	}
	slices.SortFunc(peers, (*membership.Peer).Compare)
	return peers
}

// mayHaveRunOut reports whether a member that crashed may have been killed for its memory: it was near its limit, or
// had one and was caching a gain. Only its pod's status would tell, and replicas have no right to read that.
func (p *planning) mayHaveRunOut(peer *membership.Peer) bool {
	gaining := peer.Record.Preparing || !peer.Record.Claims.Covers(p.Planned()[peer.Lease.Name].Slots.Set)
	return peer.Record.Memory == leases.Tight || peer.Record.Memory == leases.Limited && gaining
}

// withKnownKills leaves out the members whose previous process may have just been killed. A kill is counted when that
// process expires, and until then its successor would take a share without allowing for it.
func (p *planning) withKnownKills(fit []*seat) []*seat {
	lastHeard := lastHeardByIdentity(slices.DeleteFunc(slices.Clone(p.seats), func(s *seat) bool {
		return s.peer == nil || !p.mayHaveRunOut(s.peer)
	}))
	return slices.DeleteFunc(fit, func(s *seat) bool {
		if s.holds() || !s.mayBeRestart(lastHeard) {
			return false
		}
		s.Standby = unexpired
		return true
	})
}

// unexpired is the Standby reason of a member for which mayBeRestart holds.
const unexpired = "it may be the restart of a replica that has not expired yet"

// mayBeRestart reports whether a member of the seat's identity has been silent since the seat's own first appeared.
func (s *seat) mayBeRestart(lastHeard map[string]uint64) bool {
	revision, found := lastHeard[s.peer.Record.Identity]
	return found && revision < s.peer.FirstRevision
}

func (p *planning) crashesOf(identity string) leases.Crashes {
	for _, c := range p.Memory.Crashes {
		if c.Identity == identity {
			return c
		}
	}
	return leases.Crashes{}
}

// lastHeardByIdentity returns, for each identity, the revision of its holder's latest renewal. If several holders have
// the same identity, it takes the earliest.
func lastHeardByIdentity(holders []*seat) map[string]uint64 {
	lastHeard := make(map[string]uint64, len(holders))
	for _, s := range holders {
		if s.peer == nil {
			continue
		}
		identity, revision := s.peer.Record.Identity, leases.Revision(s.peer.Lease)
		if earliest, found := lastHeard[identity]; !found || revision < earliest {
			lastHeard[identity] = revision
		}
	}
	return lastHeard
}

// distrust says why a member with no share should not yet take ranges from healthy members, or returns "". moving is
// set while some holder is not yet working on all of its share.
func (p *planning) distrust(s *seat, lastHeard map[string]uint64, moving bool) string {
	record := s.peer.Record
	if s.is(leases.Reserve) {
		return record.Reason
	}
	if moving && record.Replaces == "" && !record.Had.IsEmpty() {
		return "it was unable to work a short while ago, and others are syncing"
	}
	if record.Replaces != "" {
		return "" // It only lost its Lease. Its process did not restart.
	}
	if s.mayBeRestart(lastHeard) {
		return unexpired
	}
	count := p.crashesOf(record.Identity).Count
	if count > 1 && p.Now.Sub(s.peer.FirstSeenAt) < min(p.LeaseDuration<<min(count-1, 8),
		longestHoldBack*p.LeaseDuration) {
		return "it has crashed repeatedly, and is held back until it has run for longer"
	}
	return ""
}
