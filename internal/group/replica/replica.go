package replica

import (
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/membership"
	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Replica is one process's part in a group.
type Replica struct {
	Config
	host   Host
	logger klog.Logger

	health health
	room   room
	census census
	// view is replaced when its watch stops, but its LongestLease is carried over.
	view    *membership.View
	session *session

	cached          shard.Set // what the cache was last given
	had             shard.Set // a share that was lost, and is asked for until hadTill
	hadTill         time.Time
	unowned, noRoom float64
	// unownedSince is zero while every range has a worker.
	unownedSince time.Time
	// These are as in the bulletin.
	unwatched leases.Unwatched
	recovered uint64
	// drained is set while our Lease has the drain annotation, so that it can be copied to our next Lease.
	drained bool
	leaveBy time.Time // zero until the replica is told to stop

	// now is the time of the present Step, and next is when the following Step is due.
	now, next time.Time
	exit      exit
}

// session is the state that belongs to one Lease. A replica that loses its Lease starts a new session under a new Lease
// name, so that no old claim can become valid again.
type session struct {
	lease    ownLease
	admitter *ownership.Admitter
	holdings ownership.Holdings
	news     news
	planner  planner
	warming  cacheCall
	catching cacheCall

	replaces string
	// plan is the revision of the latest plan that we have had an order from, and standby is that order's Standby.
	plan    uint64
	standby string
	// kept is the part of the target that is from that order's Keep, and so is no share.
	kept shard.Set
	// preparing is set once an order has said what to cache before the first plan.
	preparing bool
	waiting   waitNote
	// admitted is set once the replica may take part: no earlier replica is known to use another key, hash or format.
	admitted bool
	// barred says what the replica is waiting for before it is admitted, if that is another replica.
	barred error
	synced bool
	// lost says why the Lease is no longer renewed. The session ends once all its work has returned.
	lost error
	// lostAt is when work was first found in flight under the lost Lease. stuckAt is when the replica will end with
	// ErrStuck unless that work has returned, or zero.
	lostAt, stuckAt time.Time
}

// exit is the state of a replica that is ending. It has ended once its last API requests have returned.
type exit struct {
	begun    bool
	err      error
	requests int
}

// New returns a replica that does nothing before its first Step.
func New(config Config, host Host, logger klog.Logger) *Replica {
	r := &Replica{Config: config, host: host, logger: logger, view: membership.NewView(config.Group), unowned: 1}
	r.room.LeaseDuration = config.LeaseDuration
	r.health.checkErr = errors.New("it is starting")
	return r
}

// Stop makes the replica hand its ranges over and leave.
func (r *Replica) Stop() {
	if !r.stopping() {
		r.leaveBy = r.host.Now().Add(r.ShutdownTimeout)
		r.noteLeaving()
	}
}

func (r *Replica) stopping() bool { return !r.leaveBy.IsZero() }

// Step does all that can be done now, and returns when to call it again at the latest.
func (r *Replica) Step() (next time.Time) {
	r.now = r.host.Now()
	r.next = r.now.Add(r.RenewPeriod)
	if r.session == nil {
		r.startSession("")
	}
	if !r.exit.begun {
		r.checkProgram()
		r.noticeLoss()
		if r.session.lost == nil {
			r.takePart()
		}
	}
	if !r.exit.begun && r.session.lost != nil {
		r.windDown()
	}
	if r.unowned == 0 {
		r.unownedSince = time.Time{}
	} else if r.unownedSince.IsZero() {
		r.unownedSince = r.now
	}
	return r.next
}

// Done reports whether the replica has ended, and why. No work is in flight then, unless the error is ErrStuck.
func (r *Replica) Done() (bool, error) { return r.exit.begun && r.exit.requests == 0, r.exit.err }

// wakeAt asks for a step at a time, if that is still to come.
func (r *Replica) wakeAt(t time.Time) {
	if t.After(r.now) && t.Before(r.next) {
		r.next = t
	}
}

func (r *Replica) startSession(replaces string) {
	s := &session{admitter: ownership.NewAdmitter(r.host, r.host.Wake), replaces: replaces}
	s.lease.nextRenewal = r.now.Add(time.Duration(r.host.Random() % uint64(r.RenewPeriod)))
	r.session = s
	r.host.UseAdmitter(s.admitter)
	r.watchBulletin()
}

func (r *Replica) takePart() {
	s := r.session
	r.chooseWatches()
	r.noticeMail()
	if snapshot := r.takeSnapshot(); snapshot != nil {
		r.useSnapshot(snapshot)
	}
	r.obeyBulletin()
	if s.lost != nil {
		return
	}
	r.release()
	r.acquire()
	r.judgeHealth()
	r.renew()
	r.contendForBulletin()
	if s.lease.record.State == leases.Left || r.stopping() && s.lease.stored == nil && !s.lease.writing {
		r.end(nil)
	}
}

func (r *Replica) noticeLoss() {
	switch s := r.session; {
	case s.lost != nil:
	case s.admitter.Expired():
		s.lost = fmt.Errorf("%w: there was no renewal for %v", ownership.ErrLeaseLost, r.RenewDeadline)
		if s.lease.failure != nil {
			s.lost = fmt.Errorf("%w: %w", s.lost, s.lease.failure)
		}
	case r.watchesHaveStalled():
		// Without a working watch the replica would never learn that it should hand a range over, so it gives up its
		// Lease.
		r.health.watchStalled, r.health.watchStalls = true, min(r.health.watchStalls+1, maxRelapses)
		s.lost = fmt.Errorf("%w: %w", ownership.ErrLeaseLost, errWatchStalled)
	}
}

// windDown ends all work under a lost Lease, and then the session.
func (r *Replica) windDown() {
	s := r.session
	r.closeSession()
	r.stopWork(s.holdings.Active(), r.now)
	r.releaseIdle()
	switch {
	case r.isStuck():
		r.end(fmt.Errorf("%w when the Lease was lost, more than %v ago; make it return when its context ends, "+
			"and end this process", ErrStuck, r.LeaseDuration))
	case !s.holdings.Leaving().IsEmpty():
	case errors.Is(s.lost, ErrIncompatible):
		r.end(s.lost)
		r.deleteOnExit(s.lease.stored)
	case r.stopping():
		r.end(nil)
	default:
		r.noteLeaseLost(s.lost)
		r.rememberShare(s.holdings.Target())
		r.unowned = 1 // The last value is stale, and must not hide a gap that other replicas report.
		// The cache keeps its ranges, which are likely to come back.
		if len(s.lease.writes) > 1 {
			r.startSession(s.lease.stored.Name)
		} else {
			r.startSession(s.replaces) // This Lease was only created, and never had claims.
		}
		r.host.Wake()
	}
}

// closeSession may be called more than once.
func (r *Replica) closeSession() {
	s := r.session
	if !s.admitter.Expired() {
		s.admitter.Expire()
	}
	s.warming.stop()
	s.catching.stop()
	s.news.bulletinWatch.stop()
	s.news.groupWatch.stop()
}

// isStuck reports whether work is still running one LeaseDuration after the Lease was lost. Only ending the process can
// stop such work. Once RenewDeadline of that has passed, the rest is counted from now and not from the loss, because
// the process may have been paused in between and the work may have had no chance to run.
func (r *Replica) isStuck() bool {
	s := r.session
	switch {
	case s.holdings.Draining().IsEmpty():
		return false
	case s.lostAt.IsZero():
		s.lostAt = r.now
	case s.stuckAt.IsZero() && r.now.Sub(s.lostAt) >= r.RenewDeadline:
		s.stuckAt = r.now.Add(r.LeaseDuration - r.RenewDeadline)
	}
	r.wakeAt(s.stuckAt)
	return !s.stuckAt.IsZero() && !r.now.Before(s.stuckAt)
}

func (r *Replica) end(err error) {
	r.exit.begun, r.exit.err = true, err
	if r.isPlanner() && !r.session.planner.hasSuccessor {
		r.deleteOnExit(r.session.news.stored) // The next replica to start can then become the planner at once.
	}
	r.closeSession()
	r.health.check.stop()
}

// Status is what the program may know of its replica.
type Status struct {
	// NotReady is nil if the replica is able to work, and has either synced its first share or been told to stand by.
	NotReady error
	Owned    shard.Set
	Unowned  float64
	// UnownedFor is how long Unowned has been above zero.
	UnownedFor time.Duration
	// NoRoom is the part of Unowned that no replica has room for.
	NoRoom float64
	// WantsMail is set if the replica should watch for work-queue requests that other replicas forward.
	WantsMail bool
	// These are as in the bulletin.
	Unwatched leases.Unwatched
	Recovered uint64
}

// ErrNotJoined is the Status.NotReady of a replica that is able to work.
var ErrNotJoined = errors.New("the replica has not joined its group and synced its share")

// Status may be called after the first Step.
func (r *Replica) Status() Status {
	s := r.session
	status := Status{
		Owned:     s.holdings.Active(),
		Unowned:   r.unowned,
		NoRoom:    r.noRoom,
		WantsMail: s.news.groupWatch.running() || s.news.bulletin.Mail,
		Unwatched: r.unwatched,
		Recovered: r.recovered,
	}
	if !r.unownedSince.IsZero() {
		status.UnownedFor = r.now.Sub(r.unownedSince)
	}
	if trouble := r.trouble(); trouble != nil {
		status.NotReady = fmt.Errorf("the replica is unable to work: %w", trouble)
	} else if !s.synced || s.lost != nil || r.exit.begun {
		status.NotReady = ErrNotJoined
	}
	return status
}
