package membership

import (
	"errors"
	"fmt"

	"github.com/kubeshard/kubeshard/internal/group/leases"
)

// Admission reports whether the observer, as a newcomer, may take part in the group. It may not while an earlier
// replica uses another key, hash or format. That replica may be dead, so the observer waits for it to expire, and gets
// an error only if it sees the replica renew its Lease. A plan in an unknown format is an error at once.
func (c *Snapshot) Admission() (admitted bool, err error) {
	if c.Plan != nil && errors.Is(c.Plan.Err, leases.ErrFormat) {
		return false, fmt.Errorf("%w; upgrade this program, or stop all replicas and delete the group's Leases", c.Plan.Err)
	}
	own := c.Members[c.Name]
	if own == nil {
		return false, nil
	}
	established := false
	for name := range c.Planned() {
		established = established || c.Members[name] != nil
	}
	admitted = true
	for name, p := range c.Peers {
		_, planned := c.Planned()[name]
		cameFirst := planned || !established && p.Compare(own) < 0
		if !c.Present[name] || !cameFirst {
			continue
		}
		if reason := c.disagreement(p); reason != nil && p.Renewed {
			return false, reason
		} else if reason != nil {
			admitted = false
		}
	}
	return admitted, nil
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
