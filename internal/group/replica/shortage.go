package replica

import (
	"errors"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/group/membership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// maxNamed is how many of the namespaces in a shortage the plan names.
const maxNamed = 5

// nameShortage says in a plan which namespaces nobody has room for. It counts the objects once for each shortage, and
// again if that changes after the count has grown old.
func (r *Replica) nameShortage(c *membership.Snapshot, shortage *leases.Shortage) {
	if shortage.Ranges.IsEmpty() {
		return
	}
	changed := !shortage.Ranges.Equal(c.Shortage().Ranges.Set)
	isOld := r.census.extent != load.Sharded || changed && r.now.Sub(r.census.startedAt) > r.LeaseDuration
	if isOld && !r.census.running {
		r.startCensus(load.Sharded)
	}
	if r.census.running && !changed {
		*shortage = c.Shortage()
	} else if !r.census.running {
		names := r.census.survey.Names(shortage.Ranges.Set)
		shortage.Namespaces, shortage.Largest = len(names), names[:min(len(names), maxNamed)]
	}
}

// noteShortage reports what the plan says has no room, once the next plan would say no more of it.
func (r *Replica) noteShortage(c *membership.Snapshot, next leases.Shortage) {
	p, shortage := &r.session.planner, c.Shortage()
	if !shortage.Ranges.Covers(p.shortage) {
		p.lapsedAt = c.Revision // No replica has heard the events of the ranges that now have room.
	}
	p.shortage = shortage.Ranges.Set
	text := shortage.String()
	switch {
	case text == p.shortageText, !shortage.Equal(next), text != "" && r.census.running:
		return
	case text == "":
		r.logger.Info("There is room for all objects again")
		r.host.Record(Event{Reason: "Room", Message: "finds room for all objects again"})
	default:
		r.logger.Error(errors.New(text), "Some objects have no worker")
		r.host.Record(Event{Reason: "NoRoom", Message: "finds that " + text, Warning: true})
	}
	p.shortageText = text
}

// noteRoom reports when this replica starts to decline ranges.
func (r *Replica) noteRoom() {
	in := &r.room
	if in.Unbounded() && !in.notedUnbounded {
		in.notedUnbounded = true
		r.logger.Error(nil, "The process is near its memory limit with no share at all, so declining objects cannot "+
			"save it; taking whatever it is given", "fix", "raise the limit, or cache fewer types whole")
	}
	switch noRoom := in.NoRoom(); {
	case noRoom.IsEmpty():
		in.noted = shard.None()
	case in.Full() && !in.noted.Equal(shard.All()):
		in.noted = shard.All()
		r.logger.Info("Full; taking no more objects", "memory", in.use.Live, "share", percent(in.Taken()),
			"killedBefore", in.Kills())
		r.host.Record(Event{Reason: "Full", Message: "is near its memory limit, and takes no more objects"})
	case !in.noted.Covers(noRoom):
		in.noted = noRoom
		r.logger.Info("Declining a key value that does not fit", "memory", in.use.Live, "points", noRoom)
	}
}
