package membership

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/leases"
)

// ErrWait is the error of Admission for a newcomer that may join later.
var ErrWait = errors.New("waiting to join")

// Admission returns nil if the observer, as a newcomer, may take part in the group. It may not while an earlier replica
// uses another key, hash or format. That replica may be dead, so the error is ErrWait until the observer sees it renew
// its Lease. A replica of release 0.1.0 is waited for until it stops. A plan in an unknown format is refused at once.
func (c *Snapshot) Admission() (err error) {
	if c.Plan != nil && errors.Is(c.Plan.Err, leases.ErrFormat) {
		return fmt.Errorf("%w; upgrade this program, or stop all replicas and delete the group's Leases", c.Plan.Err)
	}
	own := c.Members[c.Name]
	if own == nil {
		return ErrWait
	}
	established := false
	for name := range c.Planned() {
		established = established || c.Members[name] != nil
	}
	for _, name := range slices.Sorted(maps.Keys(c.Peers)) {
		p := c.Peers[name]
		_, planned := c.Planned()[name]
		cameFirst := planned || !established && p.Compare(own) < 0
		if !c.Present[name] || !cameFirst {
			continue
		}
		switch reason := c.disagreement(p); {
		case reason != nil && p.Renewed:
			return reason
		case reason != nil:
			err = fmt.Errorf("%w, until this is no longer so: %w", ErrWait, reason)
		case p.Err == nil && p.Record.IsObsolete():
			err = fmt.Errorf("%w: replica %q is of release 0.1.0; stop all replicas of that release, or update to 0.2.0 first",
				ErrWait, p.Record.Identity)
		}
	}
	return err
}

func (c *Snapshot) disagreement(p *Peer) error {
	switch {
	case errors.Is(p.Err, leases.ErrFormat):
		return p.Err
	case p.Err == nil && !c.agreesWith(p.Record):
		return fmt.Errorf("replica %q shards by %s with %s, and this one by %s with %s; stop all replicas to change that",
			p.Record.Identity, p.Record.Key, p.Record.Hash, c.Key, c.Hash)
	default:
		return nil
	}
}
