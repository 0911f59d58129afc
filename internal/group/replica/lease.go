package replica

import (
	"fmt"
	"math"
	"slices"
	"sort"
	"strconv"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/ownership"
)

// ownLease is what a replica knows of its own Lease.
type ownLease struct {
	stored    *coordinationv1.Lease // nil until it is created
	record    leases.Member
	createdAt time.Time
	// attempts are the updates sent since the last one that is known to be stored. Any one of them may yet take effect.
	attempts []attempt
	writes   writeLog

	// writing is set while the answer to the latest write is awaited. sends counts the writes.
	writing, reading bool
	sends            int
	lastSent         time.Time
	// nextRenewal follows a fixed schedule that other writes do not reset. Otherwise a handoff, which makes many
	// members write at once, would synchronise their renewals.
	nextRenewal time.Time
	// retryAt is set while the last write has failed, and failure if that was with an error.
	retryAt time.Time
	failure error
}

type attempt struct {
	lease  *coordinationv1.Lease
	record leases.Member
	sentAt time.Time
}

// name is empty until the Lease is created.
func (l *ownLease) name() string {
	if l.stored == nil {
		return ""
	}
	return l.stored.Name
}

// writeLog holds a replica's recent confirmed writes, oldest first. Comparing their revisions with the revision that a
// watch has reached shows how far the watch is behind.
type writeLog []write

type write struct {
	revision uint64
	sentAt   time.Time
	// uptime is a clock that advances by the time between writes, but by one period at most. So it leaves out API
	// server outages, in which nobody else could write either.
	uptime time.Duration
}

const writeLogSize = 256

func (log *writeLog) add(revision uint64, sentAt time.Time, period time.Duration) {
	w := write{revision: revision, sentAt: sentAt}
	if n := len(*log); n > 0 {
		last := (*log)[n-1]
		w.uptime = last.uptime + min(sentAt.Sub(last.sentAt), period)
	}
	*log = append((*log)[max(0, len(*log)-writeLogSize+1):], w)
}

// upTo returns the writes at or before a revision.
func (log writeLog) upTo(revision uint64) writeLog {
	return log[:sort.Search(len(log), func(i int) bool { return log[i].revision > revision })]
}

// latest is zero for an empty log.
func (log writeLog) latest() write {
	if len(log) == 0 {
		return write{}
	}
	return log[len(log)-1]
}

// since returns the uptime between the first write after a revision and the latest write.
func (log writeLog) since(revision uint64) time.Duration {
	passed := len(log.upTo(revision))
	if passed == len(log) {
		return 0
	}
	return log.latest().uptime - log[passed].uptime
}

// record returns what our Lease should say.
func (r *Replica) record() leases.Member {
	s := r.session
	record := leases.Member{
		Identity: r.Identity, Key: r.Key, Hash: r.Hash, Resources: r.Resources,
		Duration: metav1.Duration{Duration: r.LeaseDuration},
	}
	if s.lease.stored == nil {
		// A Create may take effect long after we gave up on it, so its record asks for no share and replaces no Lease.
		record.State, record.Standing, record.Reason = leases.Leaving, leases.Unable, "it is joining"
		return record
	}
	record.Replaces, record.Duties, record.Standby = s.replaces, r.health.duties, s.standby != ""
	record.Scopes, record.Watches, record.Balance = r.health.scopes, r.health.watches, r.host.Balance()
	if s.plan != 0 {
		record.Claims.Set, record.Target.Set = s.holdings.ToClaim(r.room.Trying()), r.room.Offered()
	}
	r.describeRoom(&record)
	record.Idle.Set = record.Claims.Difference(s.holdings.Active())
	if r.now.Before(r.hadTill) {
		record.Had.Set = r.had
	}
	record.Standing, record.Reason = r.standing()
	record.Slow = record.Standing == leases.Unable && r.isOnlySlow()
	switch {
	case record.Standing == leases.Stopping && record.Claims.IsEmpty():
		record.State = leases.Left
	case record.Standing != leases.Able:
		record.State = leases.Leaving
	}
	return record
}

// isUrgent reports whether the record has changed in a way that other members may be waiting for, and so must be
// written at once. Any other change goes out with the next renewal.
func isUrgent(stored, wanted leases.Member) bool {
	return !stored.Claims.Equal(wanted.Claims.Set) || !stored.Idle.Equal(wanted.Idle.Set) ||
		stored.State != wanted.State || stored.Standing != wanted.Standing || stored.Replaces != wanted.Replaces ||
		!stored.Preparing && wanted.Preparing || !stored.Target.Equal(wanted.Target.Set) ||
		stored.Full != wanted.Full || !wanted.Full && !stored.NoRoom.Equal(wanted.NoRoom.Set)
}

// renew writes our Lease if that is due.
func (r *Replica) renew() {
	l := &r.session.lease
	if l.writing && l.stored != nil {
		// The request stays open, so an answer that is only slow still counts.
		if overdue := l.lastSent.Add(r.resendAfter()); r.now.Before(overdue) {
			r.wakeAt(overdue)
		} else {
			l.writing = false
			r.retry(Update, l.stored, nil)
		}
	}
	if l.writing || l.stored == nil && r.stopping() {
		return
	}
	record, due := r.record(), l.nextRenewal
	switch expiry := r.session.news.nextExpiry; {
	case !l.retryAt.IsZero():
		due = l.retryAt
	case l.stored == nil, len(l.writes) == 1, isUrgent(l.record, record):
		due = r.now
	case expiry.After(l.lastSent) && expiry.Before(due):
		// Renew when a peer's Lease is due to expire. Seeing our write on the watch proves that we missed no
		// renewal of theirs.
		due = later(expiry, l.lastSent.Add(r.RenewPeriod/20))
	}
	if r.now.Before(due) {
		r.wakeAt(due)
		return
	}
	if late := r.now.Sub(l.nextRenewal); late >= 0 {
		l.nextRenewal = r.now.Add(r.RenewPeriod - late%r.RenewPeriod)
	}
	r.write(record)
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func (r *Replica) write(record leases.Member) {
	s, l := r.session, &r.session.lease
	now := metav1.NewMicroTime(r.now.Truncate(time.Microsecond))
	verb, lease := Update, l.stored.DeepCopy() // The UID in it keeps an update from creating the Lease again.
	if l.stored == nil {
		// Each attempt uses a new name, so a Create that takes effect late cannot recreate a deleted Lease that had
		// claims.
		verb, lease = Create, &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: r.newName()}}
		lease.Spec.AcquireTime = &now
		if r.drained {
			metav1.SetMetaDataAnnotation(&lease.ObjectMeta, leases.DrainAnnotation, "true")
		}
	}
	lease.Spec.HolderIdentity, lease.Spec.RenewTime = &r.Identity, &now
	lease.Spec.LeaseDurationSeconds = new(int32(math.Ceil(r.LeaseDuration.Seconds())))
	leases.Write(lease, r.Group, record)
	leases.WriteReport(lease, r.host.Report())

	sent := attempt{lease, record, r.now}
	if verb == Update {
		l.attempts = append(l.attempts, sent)
	}
	s.holdings.Sending(record.Claims.Set)
	l.writing, l.lastSent, l.sends = true, r.now, l.sends+1
	number := l.sends
	r.host.Send(verb, lease, func(stored *coordinationv1.Lease, err error) {
		awaited := l.writing && l.sends == number
		if awaited {
			l.writing = false
		}
		switch {
		case s.lost != nil:
		case err == nil:
			r.confirm(sent, stored)
		case !awaited:
		case verb == Update && apierrors.IsNotFound(err):
			s.lost = fmt.Errorf("%w: Lease %s was deleted", ownership.ErrLeaseLost, lease.Name)
		default:
			r.retry(verb, lease, err)
		}
	})
}

func (r *Replica) newName() string {
	const tenDigits = 36 * 36 * 36 * 36 * 36 * 36 * 36 * 36 * 36 * 36
	return r.Group + "." + strconv.FormatUint(tenDigits+r.host.Random()%tenDigits, 36)[1:]
}

// confirm records that a write has been stored, and extends the deadline for work from the time when it was sent.
func (r *Replica) confirm(sent attempt, stored *coordinationv1.Lease) {
	s, l := r.session, &r.session.lease
	revision := leases.Revision(stored)
	if l.stored == nil {
		l.createdAt = sent.sentAt
		r.noteJoined(stored.Name)
	} else if revision <= leases.Revision(l.stored) {
		return // A read has confirmed it already.
	}
	// Any other attempt was based on the version that this one has replaced, and so will fail.
	l.stored, l.record, l.attempts, l.retryAt, l.writing = stored, sent.record, nil, time.Time{}, false
	l.failure = nil
	_, r.drained = stored.Annotations[leases.DrainAnnotation]
	l.writes.add(revision, sent.sentAt, r.RenewPeriod)
	s.admitter.Extend(sent.sentAt.Add(r.RenewDeadline))
	s.holdings.Stored(ownership.Claim{Ranges: sent.record.Claims.Set, Revision: revision, SentAt: sent.sentAt})
}

// retry schedules another write soon. After a failed update it also reads the Lease, since the update may have been
// stored and only its response lost.
func (r *Replica) retry(verb Verb, sent *coordinationv1.Lease, err error) {
	s, l := r.session, &r.session.lease
	r.logFailure(err, "Writing the replica's Lease failed; trying again")
	l.retryAt, l.failure = l.lastSent.Add(r.RenewPeriod/4), err
	if verb == Create || l.reading {
		return
	}
	l.reading = true
	r.host.Send(Get, sent, func(found *coordinationv1.Lease, err error) {
		l.reading = false
		switch {
		case s.lost != nil:
		case apierrors.IsNotFound(err):
			s.lost = fmt.Errorf("%w: Lease %s was deleted", ownership.ErrLeaseLost, sent.Name)
		case err == nil && leases.Revision(found) > leases.Revision(l.stored):
			r.adopt(found)
		}
	})
}

// adopt handles a read that found our Lease newer than we knew. That is fine if one of our seemingly failed writes was
// stored, or if the record is unchanged. Otherwise someone else has written it, and the Lease counts as lost.
func (r *Replica) adopt(found *coordinationv1.Lease) {
	l := &r.session.lease
	ours := slices.IndexFunc(l.attempts, func(a attempt) bool {
		return leases.SameRecord(a.lease, found) && a.lease.Spec.RenewTime.Equal(found.Spec.RenewTime)
	})
	switch sameLease := found.UID == l.stored.UID; {
	case sameLease && ours >= 0:
		r.confirm(l.attempts[ours], found)
	case sameLease && leases.SameRecord(l.stored, found):
		l.stored = found
	default:
		r.session.lost = fmt.Errorf("%w: someone else changed Lease %s", ownership.ErrLeaseLost, found.Name)
	}
}

// logFailure leaves out the races that conditional writes are expected to lose.
func (r *Replica) logFailure(err error, message string) {
	if err != nil && !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err) {
		r.logger.Error(err, message)
	}
}

func (r *Replica) deleteOnExit(lease *coordinationv1.Lease) {
	if lease != nil {
		r.exit.requests++
		// If it fails, the Lease expires.
		r.host.Send(Delete, lease, func(*coordinationv1.Lease, error) { r.exit.requests-- })
	}
}
