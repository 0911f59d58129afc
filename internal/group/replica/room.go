package replica

import (
	"time"

	"github.com/kubeshard/kubeshard/internal/group/capacity"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// Above tight, a process that had not limited its garbage would be killed.
	tight = 0.55
	// A replica with a limit reads its memory this often while it caches a gain, and while its memory is tight.
	gainPoll, tightPoll = 10 * time.Millisecond, 200 * time.Millisecond
)

// room is what a replica knows of its memory. It outlasts a Lease, as the cache does.
type room struct {
	capacity.Intake
	use memory.Use
	// reserved is what the host was last told to Reserve.
	reserved float64
	// busy is set while the host is meeting the Intake's Need.
	busy bool
	// droppedAt is when the replica last stopped work for want of memory.
	droppedAt time.Time
	// noted is the NoRoom and the Unbounded that were last logged.
	noted          shard.Set
	notedUnbounded bool
}

// takeIn lets the Intake decide what to cache, and does what that asks for.
func (r *Replica) takeIn() {
	h, in := &r.session.holdings, &r.room
	in.use = r.host.Memory()
	if r.noRoom > 0 {
		in.NoteShortage()
	}
	in.Advance(r.now, in.use, h.Warm())
	if part := in.Reserved(); part != in.reserved {
		in.reserved = part
		r.host.Reserve(part)
	}
	h.SetTarget(in.Taken())
	// What the plan still offers and the Intake has dropped is a danger. It cannot wait for a successor, or for its work.
	if dropped := in.Offered().Difference(in.Taken()).Intersect(h.Active()); !dropped.IsEmpty() {
		in.droppedAt = r.now
		r.stopWork(dropped, r.now)
		r.host.Wake()
	}
	r.noteRoom()

	switch {
	case !in.Trying().IsEmpty():
		r.wakeAt(r.now.Add(gainPoll))
	case in.use.Live > tight:
		r.wakeAt(r.now.Add(tightPoll))
	}
}

// meetNeed is called once the cache has been given its ranges.
func (r *Replica) meetNeed() {
	in := &r.room
	met := func(survey load.Survey) {
		in.busy = false
		in.Met(r.host.Now(), survey)
	}
	switch need := in.Need(); {
	case in.busy, need == capacity.Nothing:
		return
	case need == capacity.SurveyOfShare:
		r.host.Survey(load.Owned, met)
	case need == capacity.SurveyOfAll:
		r.host.Survey(load.Sharded, met)
	case !r.session.holdings.Leaving().Intersect(in.Offered()).IsEmpty() && r.now.Sub(in.droppedAt) < r.RenewPeriod:
		return // The cache still holds what has been dropped. Work that is stuck holds only its own slot.
	default:
		r.host.Call(Collect, shard.None(), func(error) { met(nil) })
	}
	in.busy = true
}

// describeRoom fills in what the planner needs to know.
func (r *Replica) describeRoom(record *leases.Member) {
	in := &r.room
	record.MaxShare, record.Full = r.MaxShare, in.Full()
	record.NoRoom.Set = in.NoRoom().Difference(r.session.holdings.Active())
	// This is read afresh, so that the Lease shows a limit before the first share can lead to a kill.
	switch live := r.host.Memory().Live; {
	case live > tight:
		record.Memory = leases.Tight
	case live > 0:
		record.Memory = leases.Limited
	}
	record.Preparing = record.Memory != "" && r.session.preparing && r.session.plan == 0
}
