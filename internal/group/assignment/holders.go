package assignment

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/membership"
	"github.com/kubeshard/kubeshard/internal/group/slots"
)

// chooseHolders returns the members that are to have shares. For a member that could work and gets none, it records the
// reason in Standby.
func (p *planning) chooseHolders() []*seat {
	var unreachable, sick, fit []*seat
	for _, s := range p.seats {
		switch {
		case s.peer == nil && s.holds():
			unreachable = append(unreachable, s) // Its share stays until it is back under a new name, or has expired.
		case s.is(leases.Able), s.is(leases.Reserve):
			fit = append(fit, s)
		case s.is(leases.Unable) && s.holds():
			sick = append(sick, s)
		}
	}
	// If all members become unable together, the cause is probably external. They keep their shares for a while, so
	// that the first to recover is not given everything.
	if len(fit) == 0 && len(sick) > 1 {
		p.Memory.RecoveryFor = p.LeaseDuration
	}

	trusted, doubtful := p.sortByTrust(p.withKnownKills(fit), unreachable)
	trusted = append(trusted, p.lastResort(doubtful, trusted, sick)...)
	var holders, newcomers []*seat
	for _, s := range withOneScope(p.withAllDuties(trusted)) {
		if s.holds() {
			s.Standby = ""
			holders = append(holders, s)
		} else {
			newcomers = append(newcomers, s)
		}
	}
	holders = append(holders, unreachable...)
	for _, s := range sick {
		// Members notice a common failure at slightly different times. One that has only just become unable keeps its
		// share, so that the last to notice is not given everything.
		sudden := p.Now.Sub(s.peer.StandingSince) < p.LeaseDuration/3 && s.peer.Record.Idle.IsEmpty()
		if !p.hasWorkerFor(s.Pool, trusted) || sudden || p.Memory.RecoveryFor > 0 || p.afterOutage {
			holders = append(holders, s)
		}
	}
	p.noteRollout(len(holders))
	return append(holders, p.admit(newcomers, holders)...)
}

// hasWorkerFor reports whether one of the seats could work on a pool's key values. A member in no pool can, unless the
// key values are pinned with Wait.
func (p *planning) hasWorkerFor(pool string, seats []*seat) bool {
	inPool := func(name string) bool {
		return slices.ContainsFunc(seats, func(s *seat) bool { return s.Pool == name })
	}
	return inPool(pool) || inPool("") && !p.waitsFor(pool)
}

// lastResort returns the doubtful members that get a share all the same, because their pool would otherwise have no
// worker, or the others have no room. A holder that is unable only because it is slow counts as a worker here: it is a
// better bet than a member that has failed, which would also have to sync the share from the start.
func (p *planning) lastResort(doubtful, trusted, sick []*seat) []*seat {
	slow := slices.DeleteFunc(slices.Clone(sick), func(s *seat) bool { return !s.peer.Record.Slow })
	isShort := p.isShort()
	return slices.DeleteFunc(doubtful, func(s *seat) bool {
		hasWorker := p.hasWorkerFor(s.Pool, trusted) || p.hasWorkerFor(s.Pool, slow)
		return hasWorker && (s.peer.Drained || !isShort)
	})
}

// drained is the Standby reason of a member whose Lease has the drain annotation.
const drained = "it has been drained"

// sortByTrust splits the fit members into those that may have a share and doubtful ones that should be held back, and
// records the reason in each doubtful one's Standby. A member that already has a share is trusted, unless it is
// drained.
func (p *planning) sortByTrust(fit, unreachable []*seat) (trusted, doubtful []*seat) {
	holders := slices.DeleteFunc(slices.Concat(fit, unreachable), func(s *seat) bool { return !s.holds() })
	lastHeard := lastHeardByIdentity(holders)
	moving := slices.ContainsFunc(holders, func(s *seat) bool {
		return s.peer != nil && !s.peer.Record.Claims.Difference(s.peer.Record.Idle.Set).Covers(s.Slots.Set)
	})
	for _, s := range fit {
		if s.peer.Drained {
			s.Standby = drained
		} else if !s.holds() {
			s.Standby = p.distrust(s, lastHeard, moving)
		}
		if s.Standby == "" {
			trusted = append(trusted, s)
		} else {
			doubtful = append(doubtful, s)
		}
	}
	return trusted, doubtful
}

// admit returns the newcomers that get a share now.
func (p *planning) admit(newcomers, holders []*seat) (admitted []*seat) {
	staffed := map[string]bool{}
	for _, s := range holders {
		staffed[s.Pool] = true
	}
	slices.SortFunc(newcomers, func(a, b *seat) int { return a.peer.Compare(b.peer) })
	for _, s := range newcomers {
		s.Standby = ""
		if staffed[s.Pool] {
			s.Standby = p.surplus(s, len(holders)+len(admitted))
		}
		if s.Standby == "" {
			admitted, staffed[s.Pool] = append(admitted, s), true
		}
	}
	p.noteGrowth(len(holders), slices.DeleteFunc(slices.Clone(admitted), func(s *seat) bool {
		return p.Planned()[s.name].Standby == NoKeys
	}))
	return admitted
}

// surplus says why a newcomer is not needed, given how many members already have shares. It returns "" if it is needed.
func (p *planning) surplus(s *seat, holders int) string {
	switch {
	case holders >= slots.Count:
		return "there are more replicas than slots"
	case p.isShort(), holders < p.previous.Size-1:
		return ""
	case p.Memory.RolloutFor > 0 && holders >= p.Memory.RolloutSize && p.Now.Sub(s.peer.StandingSince) < p.LeaseDuration:
		return "a rolling update seems to be under way; it will take over from the next replica that stops"
	default:
		return ""
	}
}

// withAllDuties returns the members that run every controller that the reference member from mostDutiful runs. For the
// others, it records in Standby what they lack.
func (p *planning) withAllDuties(fit []*seat) []*seat {
	model := mostDutiful(fit)
	// A controller that is added at run time starts at a different moment in each replica, so holders get time to
	// follow. One that an update adds comes with each new replica, so they keep their shares while those arrive.
	changing := !p.DutiesChangedAt.IsZero() && p.Now.Sub(p.DutiesChangedAt) < p.LeaseDuration
	updating := slices.ContainsFunc(fit, func(s *seat) bool {
		return sameDuties(s.peer.Record, model.peer.Record) && p.Now.Sub(s.peer.StandingSince) < rolloutStep*p.LeaseDuration
	})
	return slices.DeleteFunc(slices.Clone(fit), func(s *seat) bool {
		record := s.peer.Record
		if sameDuties(record, model.peer.Record) || (changing || updating) && s.holds() {
			return false
		}
		lacks, extra := membership.Lacks(record, model.peer.Record), membership.Lacks(model.peer.Record, record)
		if len(lacks) == 0 {
			return false
		}
		s.Standby = "it does not work on " + few(lacks) + ", as others do"
		if len(extra) > 0 {
			s.Standby += fmt.Sprintf(", and they do not work on %s; add and remove controllers in separate updates",
				few(extra))
			s.Refused = model.holds() && !changing && !s.holds() && record.Had.IsEmpty()
		}
		return true
	})
}

// withOneScope returns the members that would work on the same objects as the first of them does. A range has one
// owner, so with two scopes in a group each would miss objects. As under leader election, the configuration of those
// that work now holds until they have all stopped.
func withOneScope(fit []*seat) []*seat {
	var model *seat
	for _, s := range fit {
		if len(s.peer.Record.Scopes) > 0 && (model == nil || precedes(s, model)) {
			model = s
		}
	}
	return slices.DeleteFunc(fit, func(s *seat) bool {
		if model == nil {
			return false
		}
		differs := membership.Differs(s.peer.Record, model.peer.Record)
		if len(differs) > 0 {
			s.Standby = "its cache selects other " + few(differs) + " than that of the working replicas; " +
				"it will take over when they have all stopped"
		}
		return len(differs) > 0
	})
}

// few lists the first of some duties, for a reason that the plan may hold once for each member.
func few(duties []string) string {
	const most = 3
	text := fmt.Sprintf("%.120s", strings.Join(duties[:min(most, len(duties))], ", "))
	if len(duties) > most {
		text += fmt.Sprintf(" and %d more", len(duties)-most)
	}
	return text
}

func sameDuties(a, b leases.Member) bool {
	return slices.Equal(a.Duties, b.Duties) && maps.Equal(a.Resources, b.Resources)
}

// mostDutiful returns the member that the others' duties are compared with: one whose duties are not a strict subset of
// another's. Of several it prefers one that has a share, and then the oldest.
func mostDutiful(fit []*seat) (model *seat) {
	var kinds []*seat
	for _, s := range fit {
		i := slices.IndexFunc(kinds, func(kind *seat) bool { return sameDuties(kind.peer.Record, s.peer.Record) })
		if i < 0 {
			kinds = append(kinds, s)
		} else if precedes(s, kinds[i]) {
			kinds[i] = s
		}
	}
	for _, s := range kinds {
		exceeded := slices.ContainsFunc(kinds, func(other *seat) bool {
			return len(membership.Lacks(other.peer.Record, s.peer.Record)) == 0 &&
				len(membership.Lacks(s.peer.Record, other.peer.Record)) > 0
		})
		if !exceeded && (model == nil || precedes(s, model)) {
			model = s
		}
	}
	return model
}

func precedes(a, b *seat) bool {
	if a.holds() != b.holds() {
		return a.holds()
	}
	return a.peer.Compare(b.peer) < 0
}
