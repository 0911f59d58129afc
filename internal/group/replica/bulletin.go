package replica

import (
	"cmp"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/membership"
)

const (
	// deputies is how many members watch every Lease besides the planner. Each costs the server one more watch event
	// for every renewal.
	deputies = 2
	// Every member receives every bulletin. To bound the load on the server, the planner pauses after writing one, for
	// members × (bulletinCost + bytes of orders × byteCost).
	bulletinCost, byteCost = 300 * time.Microsecond, 20 * time.Nanosecond
)

// publication is the last bulletin that this planner wrote.
type publication struct {
	at       time.Time
	bulletin leases.Bulletin
	orders   map[string]leases.Order
}

// contendForBulletin tries to create the group's first bulletin. When many replicas start together, the one whose
// Create succeeds becomes the planner, and the others need not watch every Lease.
func (r *Replica) contendForBulletin() {
	s, n := r.session, &r.session.news
	if s.lease.stored == nil || r.stopping() || !n.bulletinWatch.listed || n.stored != nil || n.bulletin.Planner != "" {
		return
	}
	if r.mayWrite(&s.planner.bulletin) {
		r.writeBulletin(r.newBulletin(), nil)
	}
}

// noticeMail makes the planner publish a bulletin at once when the forwarding of requests starts or stops.
func (r *Replica) noticeMail() {
	if p := &r.session.planner; r.isPlanner() && r.host.HasMail() != p.hadMail {
		p.hadMail, p.dueAt = !p.hadMail, r.now
	}
}

// shouldSucceed reports whether this member should make itself the planner.
func (r *Replica) shouldSucceed(c *membership.Snapshot) bool {
	n := &r.session.news
	if !n.bulletinWatch.listed {
		return false
	}
	if r.bulletinSilence() >= r.patience() {
		return true
	}
	for _, name := range append([]string{n.bulletin.Planner}, n.bulletin.Deputies...) {
		if c.Members[name] != nil {
			return name == c.Name
		}
	}
	return true
}

func (r *Replica) newBulletin() leases.Bulletin {
	return leases.Bulletin{
		Planner: r.session.lease.name(), Key: r.Key, Hash: r.Hash, Period: r.RenewPeriod,
		LongestLease: max(r.view.LongestLease, r.LeaseDuration), Unowned: r.unowned, Mail: r.host.HasMail(),
		Memory: r.session.planner.memory, Unwatched: r.unwatched, NoRoom: r.noRoom,
	}
}

// publish writes the bulletin if it has something new to say, and otherwise once in each RenewPeriod.
func (r *Replica) publish(c *membership.Snapshot) {
	p, n := &r.session.planner, &r.session.news
	bulletin, orders := r.newBulletin(), c.Orders()
	bulletin.Members, bulletin.Deputies = len(c.Members), chooseDeputies(c, n.bulletin.Deputies)
	r.noteLapse(c, &bulletin)
	p.hasSuccessor = len(bulletin.Deputies) > 0
	r.addPreparations(orders)
	delete(orders, c.Name)

	last := p.published
	heartbeat := last.at.Add(r.RenewPeriod)
	intact := r.isPlanner() && n.stored != nil && !n.unreadable
	unchanged := slices.Equal(bulletin.Deputies, last.bulletin.Deputies) && bulletin.Mail == last.bulletin.Mail &&
		(bulletin.Members > smallGroup) == (last.bulletin.Members > smallGroup) &&
		(bulletin.Unowned == 0) == (last.bulletin.Unowned == 0) && !hasNewOrder(orders, last.orders) &&
		bulletin.Unwatched.Equal(last.bulletin.Unwatched) && bulletin.Recovered == last.bulletin.Recovered
	if intact && unchanged && r.now.Before(heartbeat) {
		r.lookAgainAt(heartbeat)
	} else if r.mayWrite(&p.bulletin) {
		r.writeBulletin(bulletin, orders)
	}
}

// noteLapse says in a bulletin whether there is a lapse, and gives Recovered a new value once one has ended. That is
// the last revision at which this planner knew of the lapse.
func (r *Replica) noteLapse(c *membership.Snapshot, bulletin *leases.Bulletin) {
	p, last := &r.session.planner, r.session.news.bulletin
	bulletin.Lapsed, bulletin.Recovered = c.HasLapse(), last.Recovered
	if bulletin.Lapsed || last.Lapsed && p.lapsedAt == 0 {
		p.lapsedAt = c.Revision
	}
	if p.lapsedAt == last.Recovered {
		p.lapsedAt = 0
	}
	if !bulletin.Lapsed && p.lapsedAt != 0 {
		bulletin.Recovered = p.lapsedAt
	}
}

func hasNewOrder(orders, published map[string]leases.Order) bool {
	for name, order := range orders {
		last, found := published[name]
		if !found || !order.Share.Equal(last.Share.Set) || order.Standby != last.Standby || order.Refused != last.Refused ||
			!order.Keep.Equal(last.Keep.Set) || !last.Give.Covers(order.Give.Set) || !last.Clear.Covers(order.Clear.Set) ||
			!order.Prepare.Equal(last.Prepare.Set) || (order.Plan == 0) != (last.Plan == 0) {
			return true
		}
	}
	return false
}

func (r *Replica) writeBulletin(bulletin leases.Bulletin, orders map[string]leases.Order) {
	p, n, sentAt := &r.session.planner, &r.session.news, r.now
	verb, lease := Update, n.stored.DeepCopy()
	if n.stored == nil {
		verb, lease = Create, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: leases.BulletinName(r.Group)}}
	}
	// The server does not store an update that changes nothing, so RenewTime must change for this to be a heartbeat.
	lease.Spec.HolderIdentity, lease.Spec.RenewTime = &r.Identity,
		new(metav1.NewMicroTime(r.now.Truncate(time.Microsecond)))
	size := leases.WriteBulletin(lease, r.Group, bulletin, orders)
	pause := time.Duration(bulletin.Members) * (bulletinCost + time.Duration(size)*byteCost)
	r.sendPaced(&p.bulletin, pause, verb, lease, func(stored *coordinationv1.Lease, err error) {
		switch {
		case err == nil:
			p.published = publication{sentAt, bulletin, orders}
			bulletinSink{r}.Put(stored, sentAt)
		case apierrors.IsNotFound(err):
			bulletinSink{r}.Remove(lease, sentAt)
		}
	})
}

// chooseDeputies prefers members that can work, then those that are deputies already, and then the oldest.
func chooseDeputies(c *membership.Snapshot, current []string) []string {
	rank := func(p *membership.Peer) int {
		rank := len(current)
		if i := slices.Index(current, p.Lease.Name); i >= 0 {
			rank = i
		}
		penalty := slices.Index([]leases.Standing{leases.Unable, leases.Stopping}, p.Record.Standing) + 1
		return rank + penalty*(len(current)+1)
	}
	compare := func(a, b *membership.Peer) int { return cmp.Or(cmp.Compare(rank(a), rank(b)), a.Compare(b)) }
	var best []*membership.Peer
	for _, p := range c.Members {
		if p.Lease.Name == c.Name || p.Provisional {
			continue
		}
		at, _ := slices.BinarySearchFunc(best, p, compare)
		best = slices.Insert(best, at, p)
		best = best[:min(len(best), deputies)]
	}
	names := make([]string, len(best))
	for i, p := range best {
		names[i] = p.Lease.Name
	}
	return names
}
