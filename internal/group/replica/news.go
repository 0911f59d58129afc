package replica

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/membership"
)

const (
	// In a group of up to smallGroup members, a newcomer that gets no answer soon starts to watch every Lease.
	// If all the other members are dead, that is the quickest way to find out.
	smallGroup = 8
	// snapshotCost, times the number of members, is the least time between two computations of the Snapshot. That bounds
	// the CPU time spent on them.
	snapshotCost = 20 * time.Microsecond
)

// news holds a session's watches and what they have delivered. Every member watches the bulletin. The planner and its
// deputies also watch all of the group's Leases, as does any member once the bulletin has been silent for too long.
type news struct {
	bulletinWatch, groupWatch watch

	// stored is the bulletin's Lease, or nil. bulletin is the last one that was readable, and revision is that of the
	// last one seen, readable or not.
	stored     *coordinationv1.Lease
	bulletin   leases.Bulletin
	revision   uint64
	unreadable bool
	// order is the latest order for this member from a bulletin. It is nil once it has been applied.
	order *leases.Order
	// wave is a random number that staggers when members start to watch every Lease if the bulletin falls silent.
	wave uint64

	// watchedFrom is the revision of our last write before groupWatch was started.
	watchedFrom uint64
	// These describe the last Snapshot, to tell when another is needed.
	snapshotAt           time.Time
	changes, ownRevision uint64
	nextExpiry           time.Time
}

// watch is a Sink that remembers whether it has had its first list.
type watch struct {
	Sink
	listed bool
	cancel func()
}

func (w *watch) Replace(list []*coordinationv1.Lease, now time.Time) {
	w.listed = true
	w.Sink.Replace(list, now)
}

func (w *watch) running() bool { return w.cancel != nil }

func (w *watch) stop() {
	if w.running() {
		w.cancel()
	}
	*w = watch{}
}

func (r *Replica) watchBulletin() {
	n := &r.session.news
	n.wave = r.host.Random()
	n.bulletinWatch.Sink = bulletinSink{r}
	n.bulletinWatch.cancel = r.host.Watch(leases.BulletinName(r.Group), &n.bulletinWatch)
}

type bulletinSink struct{ *Replica }

func (b bulletinSink) Replace(list []*coordinationv1.Lease, now time.Time) {
	b.session.news.stored = nil
	for _, lease := range list {
		b.Put(lease, now)
	}
}

func (b bulletinSink) Put(lease *coordinationv1.Lease, _ time.Time) {
	s, n := b.session, &b.session.news
	if n.stored != nil && leases.Revision(lease) <= n.revision {
		return // The planner has already seen this version, in the response to its own write.
	}
	n.stored, n.revision = lease, leases.Revision(lease)
	bulletin, order, err := leases.ReadBulletin(lease, s.lease.name())
	n.unreadable = err != nil
	if err != nil {
		return
	}
	if bulletin.Planner != s.lease.name() {
		s.planner.active = false
	}
	n.bulletin, b.recovered = bulletin, bulletin.Recovered
	b.view.LongestLease = max(b.view.LongestLease, bulletin.LongestLease)
	if order != nil {
		n.order = order
	}
	if !n.groupWatch.listed {
		b.unowned, b.noRoom, b.unwatched = bulletin.Unowned, bulletin.NoRoom, bulletin.Unwatched
	}
}

func (b bulletinSink) Remove(lease *coordinationv1.Lease, _ time.Time) {
	if n := &b.session.news; n.stored != nil && n.stored.UID == lease.UID {
		n.stored = nil
	}
}

// bulletinSilence returns how many bulletin periods have passed without a new bulletin. It counts only time in which
// our own writes succeeded.
func (r *Replica) bulletinSilence() int {
	n := &r.session.news
	period := n.bulletin.Period
	if period <= 0 {
		period = r.RenewPeriod
	}
	return int(r.session.lease.writes.since(n.revision) / period)
}

// patience returns after how many periods without a bulletin this member tries to replace the planner. The deputies go
// first, in turn. The others follow in waves, each twice as large as the last, so that only a few try at once.
func (r *Replica) patience() int {
	s, n := r.session, &r.session.news
	if rank := slices.Index(n.bulletin.Deputies, s.lease.name()); rank >= 0 {
		return 2 + rank
	}
	return 3 + deputies + bits.Len64(n.wave%uint64(n.bulletin.Members/2+1))
}

func (r *Replica) mustWatchGroup() bool {
	s, n := r.session, &r.session.news
	watchers := append([]string{n.bulletin.Planner}, n.bulletin.Deputies...)
	switch {
	case s.lease.stored != nil && slices.Contains(watchers, s.lease.name()),
		s.replaces != "" && slices.Contains(watchers, s.replaces):
		return true
	case r.bulletinSilence() >= r.patience():
		return true
	case n.bulletin.Planner == "":
		return n.unreadable
	case n.bulletin.Key != r.Key || n.bulletin.Hash != r.Hash:
		return true
	default:
		isSmall := n.bulletin.Members > 0 && n.bulletin.Members <= smallGroup
		// A bulletin that is newer than our Lease is no answer until it has an order for us. It may be the last one of
		// a planner that has left.
		unanswered := len(s.lease.writes) > 0 && (s.plan == 0 || len(s.lease.writes.upTo(n.revision)) == 0)
		return isSmall && unanswered && r.now.Sub(s.lease.createdAt) >= r.RenewPeriod/4
	}
}

func (r *Replica) chooseWatches() {
	s, n := r.session, &r.session.news
	r.wakeAt(s.lease.createdAt.Add(r.RenewPeriod / 4))
	switch wanted := r.mustWatchGroup(); {
	case wanted && !n.groupWatch.running():
		n.watchedFrom, n.ownRevision = s.lease.writes.latest().revision, 0
		n.groupWatch.Sink = r.view
		n.groupWatch.cancel = r.host.Watch("", &n.groupWatch)
	case !wanted && n.groupWatch.running():
		n.groupWatch.stop()
		n.nextExpiry = time.Time{}
		longest := r.view.LongestLease
		r.view = membership.NewView(r.Group)
		r.view.LongestLease = longest
	}
}

// viewLag returns how far the watch of all Leases is behind, measured by our own writes that it has not delivered.
func (r *Replica) viewLag() time.Duration {
	n := &r.session.news
	reached := n.watchedFrom
	if n.groupWatch.listed {
		reached = max(reached, r.view.Revision)
	}
	return r.session.lease.writes.since(reached)
}

// newsLag returns how far the better of the two watches is behind.
func (r *Replica) newsLag() time.Duration {
	s := r.session
	if !s.news.groupWatch.running() {
		return 0 // If the bulletin lagged for long, groupWatch would have been started.
	}
	return min(r.viewLag(), s.lease.writes.since(s.news.revision))
}

// watchesHaveStalled reports whether both watches have stalled: our writes have long been succeeding, and neither
// watch has kept up with them. The limit doubles each time that happens, since the server's watches may be lagging
// for everyone.
func (r *Replica) watchesHaveStalled() bool {
	return r.newsLag() > r.LeaseDuration<<r.health.watchStalls
}

// hasNews reports whether either watch has shown anything since this session's Lease was created.
func (r *Replica) hasNews() bool {
	s := r.session
	return len(s.lease.writes.upTo(s.news.revision)) > 0 ||
		s.news.groupWatch.listed && len(s.lease.writes.upTo(r.view.Revision)) > 0
}

// takeSnapshot computes the membership from the view. It returns nil if the view is not ready, if nothing has
// changed, or if the last Snapshot is too recent.
func (r *Replica) takeSnapshot() *membership.Snapshot {
	s, n := r.session, &r.session.news
	if !n.groupWatch.listed {
		return nil
	}
	// own is our latest write that the view has reached, so the view shows every write that finished before own was
	// sent.
	own := s.lease.writes.upTo(r.view.Revision).latest()
	if own.revision == 0 {
		return nil
	}
	r.wakeAt(s.planner.dueAt)
	plannerDue := !s.planner.dueAt.IsZero() && !r.now.Before(s.planner.dueAt)
	if own.revision == n.ownRevision && r.view.Changes == n.changes && !plannerDue {
		return nil
	}
	if earliest := n.snapshotAt.Add(snapshotCost * time.Duration(len(r.view.Peers))); r.now.Before(earliest) {
		r.wakeAt(earliest)
		return nil
	}
	snapshot := membership.Take(r.view, membership.Observer{
		Name: s.lease.name(), Key: r.Key, Hash: r.Hash, LeaseDuration: r.LeaseDuration, AsOf: own.sentAt,
	})
	n.snapshotAt, n.changes, n.ownRevision, n.nextExpiry = r.now, r.view.Changes, own.revision, snapshot.NextExpiry
	s.planner.dueAt = time.Time{}
	return snapshot
}

func (r *Replica) useSnapshot(c *membership.Snapshot) {
	s := r.session
	r.unowned, r.unwatched = c.Unowned(r.now.Add(-r.RenewDeadline)), c.Unwatched()
	r.noRoom = c.Shortage().Ranges.Fraction()
	// Check again until a plan lists us, because a replica with another key or hash may yet turn out to have come
	// first.
	if !s.admitted || s.plan == 0 {
		err := c.Admission()
		s.admitted, s.barred = err == nil, nil
		if errors.Is(err, membership.ErrWait) && c.Members[c.Name] != nil {
			s.barred = err
		} else if err != nil && !errors.Is(err, membership.ErrWait) {
			r.refuse(err)
		}
	}
	if s.admitted && c.Members[c.Name] != nil {
		r.obey(c.OrderFor(c.Name))
		r.leadOrFollow(c)
	}
}

func (r *Replica) obeyBulletin() {
	s := r.session
	if order := s.news.order; order != nil {
		s.news.order = nil
		if order.Plan != 0 {
			s.admitted, s.barred = true, nil
		}
		r.obey(*order)
	}
}

func (r *Replica) refuse(reason error) {
	r.session.lost = fmt.Errorf("%w %s: %w", ErrIncompatible, r.Group, reason)
	r.noteRefusal(reason)
}
