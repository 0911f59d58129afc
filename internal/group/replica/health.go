package replica

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// firstCheckPause is the first pause after a failed check. It is short so that a replica joins as soon as its
	// program has started, and grows to RenewPeriod.
	firstCheckPause = 10 * time.Millisecond
	// A replica that lost its share by being unhealthy has the standing Reserve for one Lease duration after it
	// recovers. Each relapse quadruples that time, and doubles the time that its cache is allowed, in case the cache is
	// only slow. Relapses are forgotten after relapseMemory Lease durations.
	maxRelapses, relapseMemory = 4, 80
	// maxReason bounds the length of the Reason in a member's Lease.
	maxReason = 400
	// maxLogged is how many reasons are remembered. Failures of several types take turns at being the first.
	maxLogged = 16
)

var errWatchStalled = errors.New("its watches of the group's Leases deliver nothing")

// health tracks whether a replica can work.
type health struct {
	check      cacheCall
	checkErr   error
	checkPause time.Duration
	duties     []string
	scopes     map[string]string
	watches    []string
	// watchStalled is set once the replica gives up a Lease for its stalled watches, until they deliver again.
	watchStalled bool
	// watchStalls counts the Leases in a row that were given up for that reason.
	watchStalls int

	// sick is set if the last Step found the replica unable to work. heldShare is whether it had a share when that
	// began.
	sick, heldShare bool
	relapses        int
	reserveUntil    time.Time
	// logged holds the reasons for taking no share that were logged since the replica was last able to work.
	logged []string
}

// checkProgram runs the program's health check periodically.
func (r *Replica) checkProgram() {
	h := &r.health
	if h.check.cancel != nil {
		return
	}
	if r.now.Before(h.check.retryAt) {
		r.wakeAt(h.check.retryAt)
		return
	}
	h.check.cancel = r.host.Call(Check, shard.None(), func(err error) {
		h.checkErr, h.checkPause = err, min(max(firstCheckPause, h.checkPause*5/4), r.RenewPeriod)
		if err == nil {
			h.duties, h.scopes, h.checkPause = r.host.Duties(), r.host.Scopes(), r.RenewPeriod
			h.watches = r.host.Watches()
		}
		h.check = cacheCall{retryAt: r.host.Now().Add(h.checkPause)}
	})
}

// trouble says why the replica cannot work, or is nil.
func (r *Replica) trouble() error {
	if r.health.watchStalled {
		return errWatchStalled
	}
	// Catching up has the shorter limit, because nobody works on the objects meanwhile. During a sync the old owner
	// does.
	return cmp.Or(r.session.barred, r.health.checkErr, r.stall(&r.session.warming, "synced", r.SyncTimeout),
		r.stall(&r.session.catching, "caught up", r.LeaseDuration))
}

// stall returns an error if a cache call has been outstanding for longer than the limit.
func (r *Replica) stall(c *cacheCall, what string, limit time.Duration) error {
	if c.err == nil {
		limit <<= min(r.health.relapses, maxRelapses-1)
	}
	switch {
	case c.since.IsZero() || r.now.Sub(c.since) < limit:
		return nil
	case c.err != nil:
		return fmt.Errorf("its cache has not %s for %v: %w", what, limit, c.err)
	default:
		return fmt.Errorf("its cache has not %s for %v", what, limit)
	}
}

func (r *Replica) isOnlySlow() bool {
	s := r.session
	return !r.health.watchStalled && cmp.Or(s.barred, r.health.checkErr, s.warming.err, s.catching.err) == nil
}

// judgeHealth notes when the replica becomes unable to work, and when it recovers.
func (r *Replica) judgeHealth() {
	h := &r.health
	if r.hasNews() {
		h.watchStalled = false
		if r.newsLag() == 0 && r.now.Sub(r.session.lease.createdAt) > r.LeaseDuration<<h.watchStalls {
			h.watchStalls = 0
		}
	}
	if r.now.Sub(h.reserveUntil) > relapseMemory*r.LeaseDuration && !h.sick && r.trouble() == nil {
		h.relapses = 0
	}
	trouble, hasShare := r.trouble(), !r.session.kept.Covers(r.session.holdings.Target())
	switch {
	case trouble != nil && !h.sick:
		h.sick, h.heldShare = true, hasShare
		if hasShare {
			r.noteUnable(trouble, "giving the share up if another replica can take it")
		}
	case trouble == nil && h.sick:
		h.sick, h.logged = false, nil
		r.logger.Info("Able to work")
		// If the share was taken away, the replica may look healthy only because it no longer tries what failed.
		if h.heldShare && !hasShare {
			h.reserveUntil = r.now.Add(r.LeaseDuration << (2 * h.relapses))
			h.relapses = min(h.relapses+1, maxRelapses)
		}
	}
	// Report a replica that is unable and had no share, but only once the check has backed off fully: until then it is
	// probably just starting.
	if trouble != nil && h.checkPause == r.RenewPeriod && !h.heldShare && !slices.Contains(h.logged, trouble.Error()) {
		h.logged = append(h.logged[max(0, len(h.logged)+1-maxLogged):], trouble.Error())
		r.noteUnable(trouble, "taking no share")
	}
}

func (r *Replica) standing() (standing leases.Standing, reason string) {
	switch trouble := r.trouble(); {
	case r.stopping():
		return leases.Stopping, ""
	case trouble != nil:
		return leases.Unable, fmt.Sprintf("%.*s", maxReason, trouble)
	case r.now.Before(r.health.reserveUntil):
		return leases.Reserve, "it was unable to work a short while ago"
	case r.health.watchStalls > 0 && r.newsLag() > r.LeaseDuration/2:
		return leases.Reserve, "its watches of the group's Leases lag"
	default:
		return leases.Able, ""
	}
}
