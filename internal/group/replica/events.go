package replica

import (
	"fmt"
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Event is a step in a replica's life that someone on call would want to know of.
type Event struct {
	// Reason is one word, as in a Kubernetes Event. Message completes a sentence that begins with the replica's name.
	Reason, Message string
	Warning         bool
}

func (r *Replica) noteJoined(lease string) {
	r.logger.Info("Joined the group", "lease", lease)
	r.host.Record(Event{Reason: "Joined", Message: "joined with the Lease " + lease})
}

func (r *Replica) noteLeaving() {
	r.logger.Info("Leaving the group")
	r.host.Record(Event{Reason: "Leaving", Message: "is leaving"})
}

func (r *Replica) noteStandby(reason string) {
	r.logger.Info("Standing by", "reason", reason)
	r.host.Record(Event{Reason: "StandingBy", Message: "stands by: " + reason})
}

// waitNote records the last log line about the present wait for ranges: whom it named, and when.
type waitNote struct {
	whom string
	at   time.Time
}

// noteWaiting logs at most once in a RenewPeriod, so that a handoff from many replicas does not log a line for each.
func (r *Replica) noteWaiting(whom string) {
	s := r.session
	waiting := s.holdings.Claimed().Intersect(s.holdings.Target()).Difference(s.holdings.Active())
	if whom == "" || waiting.IsEmpty() || whom == s.waiting.whom || r.now.Sub(s.waiting.at) < r.RenewPeriod {
		return
	}
	s.waiting = waitNote{whom, r.now}
	r.logger.Info("Waiting for ranges", "share", percent(waiting), "from", whom)
	r.host.Record(Event{Reason: "Waiting", Message: fmt.Sprintf("waits for %s from %s", percent(waiting), whom)})
}

func (r *Replica) noteGained(ranges shard.Set) {
	s := r.session
	owned := s.holdings.Active()
	if owned.Covers(s.holdings.Target()) {
		s.waiting = waitNote{}
	}
	r.logger.Info("Gained ranges", "share", percent(ranges), "owned", percent(owned))
	r.host.Record(Event{Reason: "Gained", Message: fmt.Sprintf("gained %s, and owns %s", percent(ranges), percent(owned))})
}

func (r *Replica) noteReleased(ranges shard.Set) {
	owned := r.session.holdings.Active()
	r.logger.Info("Released ranges", "share", percent(ranges), "owned", percent(owned))
	r.host.Record(Event{
		Reason: "Released", Message: fmt.Sprintf("released %s, and owns %s", percent(ranges), percent(owned)),
	})
}

func (r *Replica) noteUnable(trouble error, consequence string) {
	r.logger.Error(trouble, "Unable to work; "+consequence)
	r.host.Record(Event{Reason: "Unable", Message: "is unable to work: " + trouble.Error(), Warning: true})
}

func (r *Replica) noteLeaseLost(cause error) {
	r.logger.Error(cause, "Stopped all work; joining again")
	r.host.Record(Event{Reason: "LeaseLost", Message: "stopped all work: " + cause.Error(), Warning: true})
}

func (r *Replica) noteRefusal(reason error) {
	r.logger.Error(reason, "Refusing to join the group")
	r.host.Record(Event{Reason: "Refused", Message: "cannot join: " + reason.Error(), Warning: true})
}

func percent(ranges shard.Set) string { return fmt.Sprintf("%.3g%%", 100*ranges.Fraction()) }
