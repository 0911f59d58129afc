package guard

import (
	"context"
	"slices"
	"strings"

	"github.com/kubeshard/kubeshard/internal/queue/mailbox"
)

func (s *Set) post(letters ...mailbox.Letter) { s.mail.Post(letters...) }

// siblingsOf returns the Letter.Siblings of a guard.
func (s *Set) siblingsOf(own description) (names string) {
	for _, g := range s.members() {
		if d := g.describe(); d.duty == own.duty && d.name != own.name {
			names += " " + d.name
		}
	}
	return strings.TrimPrefix(names, " ")
}

// addressees returns the guards of a letter's queue. If there is none, an update may have renamed its controller. It is
// then any with the same duty whose name the sender does not have. A request too many does no harm.
func (s *Set) addressees(l mailbox.Letter) []member {
	guards := s.members()
	if i := slices.IndexFunc(guards, func(g member) bool { return g.describe().name == l.Queue }); i >= 0 {
		return slices.DeleteFunc(slices.Clone(guards[i:]), func(g member) bool { return g.describe().name != l.Queue })
	}
	return slices.DeleteFunc(slices.Clone(guards), func(g member) bool {
		return g.describe().duty != l.Duty() || slices.Contains(strings.Fields(l.Siblings), g.describe().name)
	})
}

// Judge is for a mailbox's Host.
func (s *Set) Judge(l mailbox.Letter) mailbox.Verdict {
	switch guards := s.addressees(l); {
	case len(guards) > 0:
		return guards[0].judge(l)
	case s.Owns(l.Point):
		return mailbox.Homeless
	default:
		return mailbox.Leave
	}
}

// Deliver is for a mailbox's Host, but waits.
func (s *Set) Deliver(ctx context.Context, letters []mailbox.Letter, causes mailbox.Causes) error {
	if s.host != nil {
		if err := s.host.Reach(ctx, causes); err != nil {
			return err
		}
	}
	for _, l := range letters {
		guards := s.addressees(l)
		for _, g := range guards {
			g.receive(l)
		}
		if len(guards) == 0 {
			s.post(l) // Its queue has been shut down since.
		}
	}
	return nil
}

// Causes is for a mailbox's Host.
func (s *Set) Causes() mailbox.Causes {
	if s.host == nil {
		return nil
	}
	return s.host.Causes()
}

// Announce tells the group a fact that may invalidate the earlier work of all replicas. Each then enqueues its objects
// again. It does not block and reads no store, so an index function may call it.
func (s *Set) Announce(notice string) {
	if wasKnown, _ := s.note(notice, false); !wasKnown {
		s.mail.Announce(notice)
	}
}

// Knows reports whether any replica is known to have announced a notice.
func (s *Set) Knows(notice string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, known := s.notices[notice]
	return known
}

// Hear is for a mailbox's Host, but may run the program's code.
func (s *Set) Hear(notice string) {
	if _, wasHeard := s.note(notice, true); !wasHeard {
		s.Gained(s.admitter().Opened())()
	}
}

func (s *Set) note(notice string, heard bool) (wasKnown, wasHeard bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	wasHeard, wasKnown = s.notices[notice]
	s.notices[notice] = wasHeard || heard
	return wasKnown, wasHeard
}
