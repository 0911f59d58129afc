package coordinator

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/kubeshard/kubeshard/internal/leases"
	"github.com/kubeshard/kubeshard/internal/slots"
)

// census is what one replica concludes from a snapshot: who may still be working, and on what.
type census struct {
	snapshot
	// echo is our latest write in the snapshot. Silence is judged up to when that was sent, and
	// not up to now, so a watch that has fallen behind makes nobody look dead.
	echo write

	// present holds the names of all who may still be working, whether or not they have a Lease.
	present map[string]bool
	// members are those of them with a readable Lease and our key and hash.
	members map[string]*peer
	// claimed holds what the other members claim, and wanted the part that the plan gives to the claimant.
	claimed, wanted slots.Set
	// unknown is set if someone may be working on ranges that cannot be told.
	unknown bool
	// nextExpiry is when someone's silence will next be long enough, or zero.
	nextExpiry time.Time
}

func (c *census) expired(since time.Time, duration time.Duration) bool {
	end := since.Add(duration)
	if !c.echo.sentAt.Before(end) {
		return true
	}
	if c.nextExpiry.IsZero() || end.Before(c.nextExpiry) {
		c.nextExpiry = end
	}
	return false
}

func (s *session) takeCensus(group snapshot, echo write) *census {
	c := &census{snapshot: group, echo: echo, present: map[string]bool{}, members: map[string]*peer{}}
	replaced := map[string]bool{}
	for _, p := range group.peers {
		replaced[p.record.Replaces] = true
	}
	for name, p := range group.peers {
		duration := p.record.Duration.Duration
		if p.err != nil {
			duration = max(s.options.Timings.LeaseDuration, leases.SpecDuration(p.lease), group.planned()[name].Duration.Duration)
		}
		if replaced[name] || p.record.State == leases.Left || c.expired(p.seenAt, duration) {
			continue
		}
		c.present[name] = true
		switch {
		case p.err != nil:
			c.unknown = true
		case !s.agreesWith(p.record):
			c.unknown = c.unknown || !p.record.Claims.Empty()
		default:
			if c.members[name] = p; name != s.lease.name {
				c.claimed = c.claimed.Or(p.record.Claims)
				c.wanted = c.wanted.Or(p.record.Claims.And(group.planned()[name].Slots))
			}
		}
	}
	missing := map[string]time.Time{}
	for name, share := range group.planned() {
		if group.peers[name] == nil && !replaced[name] {
			missing[name] = cmp.Or(s.missingSince[name], time.Now())
			if !c.expired(missing[name], share.Duration.Duration) {
				c.present[name], c.unknown = true, true
			}
		}
	}
	s.missingSince = missing
	return c
}

func (s *session) agreesWith(m leases.Member) bool {
	return m.Key == s.options.Key && m.Hash == s.options.Hash
}

func older(a, b *peer) bool {
	return cmp.Or(a.lease.CreationTimestamp.Compare(b.lease.CreationTimestamp.Time), cmp.Compare(a.lease.Name, b.lease.Name)) < 0
}

// admission says whether a newcomer may take part. It waits while a replica that disagrees
// and came first may be dead, and fails once that one is seen to be alive.
func (s *session) admission(c *census) (bool, error) {
	if c.plan != nil && errors.Is(c.plan.err, leases.ErrFormat) {
		return false, fmt.Errorf("%w %s: %w; upgrade this program, or stop all replicas and delete the group's Leases", ErrIncompatible, s.options.Group, c.plan.err)
	}
	established := false
	for name := range c.planned() {
		established = established || c.members[name] != nil
	}
	admitted := true
	for name, p := range c.peers {
		reason := p.err
		if reason == nil && !s.agreesWith(p.record) {
			reason = fmt.Errorf("replica %q shards by %s with %s, and this one by %s with %s; stop all replicas to change that",
				p.record.Identity, p.record.Key, p.record.Hash, s.options.Key, s.options.Hash)
		} else if !errors.Is(reason, leases.ErrFormat) {
			continue
		}
		_, planned := c.planned()[name]
		if c.present[name] && (planned || !established && older(p, c.peers[s.lease.name])) {
			if admitted = false; p.renewed {
				return false, fmt.Errorf("%w %s: %w", ErrIncompatible, s.options.Group, reason)
			}
		}
	}
	return admitted, nil
}

// unowned returns the share of the line that no member with a renewal since then claims.
func (c *census) unowned(since time.Time) float64 {
	var claimed slots.Set
	for _, p := range c.members {
		if p.seenAt.After(since) {
			claimed = claimed.Or(p.record.Claims)
		}
	}
	return 1 - claimed.Fraction()
}
