// Package capacity decides how much of its share a replica can hold. It does no I/O and reads no clock.
//
// Nothing says beforehand how much memory a range needs: one namespace's Secrets can outweigh all other objects. So the
// replica tries. It starts to cache a gain, and breaks that off if its memory passes a ceiling. It then tries half, and
// so on, until it is full or has found the key value that is too large. A gain that fits costs nothing extra.
package capacity

import (
	"math"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// These are fractions of the memory limit.
const (
	// Above nearlyFull, what room is left is not worth searching for.
	nearlyFull = 0.9 * memory.Ceiling
	// relief is how much memory must have been freed for a replica to try again what it has declined.
	relief = 0.1
)

const (
	// shedPart is how much a replica gives up at a time when it is in danger.
	shedPart = 0.25
	// A replica counts as full once it has declined maxTooLarge key values.
	maxTooLarge = 16
	// After goodSteps in a row have fitted, the steps grow.
	goodSteps = 3
	// Each time that a replica has been killed for its memory, its limit is taken to be smaller by the factor afterKill.
	afterKill, maxKills = 0.75, 4
	// What was too large may have shrunk. It is tried again after firstRetry Lease durations, and then less often.
	firstRetry, lastRetry = 4, 32
)

// Need is what an Intake is waiting for.
type Need int

const (
	// Nothing is the Need of an Intake that goes on by itself.
	Nothing Need = iota
	// Collection asks for a garbage collection, once the cache has let go of all that is not Taken.
	Collection
	// SurveyOfShare asks for a Survey of the Taken ranges, and SurveyOfAll for one of all ranges.
	SurveyOfShare
	SurveyOfAll
)

// Intake divides the share that the plan offers into what the replica takes and what it declines. Set LeaseDuration
// before use.
type Intake struct {
	LeaseDuration time.Duration

	// step is the part of taken that has yet to show that it fits.
	offered, taken, step shard.Set
	// suspect is some ranges that did not fit together. part is how much of them the next step takes, and fitted counts
	// the steps since that was chosen.
	suspect shard.Set
	part    float64
	fitted  int
	// failed is the last step, while it has been broken off and nothing has been concluded from that.
	failed shard.Set
	// before is the memory in use when the last step began.
	before float64

	need Need
	// collected is set while the reading is that of a Collection.
	collected  bool
	survey     load.Survey
	surveyedAt time.Time

	tooLarge shard.Set
	full     bool
	// declinedAt is the memory in use when something was last declined.
	declinedAt float64
	retryAt    time.Time
	retries    int

	// toldKills is the most that an order has said, and kills how many of them the limit allows for.
	toldKills, kills int
	// unbounded is set if the process is full with no share at all, so that declining would not save it.
	unbounded bool
}

// Offer applies the plan. The ranges in held cost nothing more, since the replica works on them.
func (in *Intake) Offer(share, held shard.Set, kills int) {
	in.offered, in.taken = share, in.taken.Union(held.Difference(in.offered)).Intersect(share)
	in.step = in.step.Intersect(share)
	if kills > in.toldKills {
		in.toldKills, in.kills = kills, min(kills, maxKills)
	}
}

// NoteShortage is called while some objects have no worker for want of room. One death may have had any cause, so it is
// no reason to leave them so. If it was a kill, there will be a second.
func (in *Intake) NoteShortage() {
	if in.toldKills == 1 && in.kills == 1 && !in.NoRoom().IsEmpty() {
		in.kills, in.tooLarge, in.full, in.retryAt = 0, shard.None(), false, time.Time{}
	}
}

// Offered returns the share that the plan last gave.
func (in *Intake) Offered() shard.Set { return in.offered }

// Taken returns the ranges to cache, and Trying the part of them that must not be claimed yet.
func (in *Intake) Taken() shard.Set  { return in.taken }
func (in *Intake) Trying() shard.Set { return in.step }

// Full reports whether the replica declines all that it does not have.
func (in *Intake) Full() bool { return in.full }

// Kills returns how many earlier processes the limit has been lowered for.
func (in *Intake) Kills() int { return in.kills }

// Reserved returns the part of the limit that those kills have shown not to be there. With no share it is zero: the
// replica could free nothing, and would only collect garbage without a pause.
func (in *Intake) Reserved() float64 {
	if in.taken.IsEmpty() {
		return 0
	}
	return 1 - 1/in.scaled(1)
}

// Unbounded reports whether the replica has given up keeping within its limit.
func (in *Intake) Unbounded() bool { return in.unbounded }

// NoRoom returns the ranges that the replica must not be given.
func (in *Intake) NoRoom() shard.Set {
	if in.full {
		return shard.All().Difference(in.taken)
	}
	return in.tooLarge
}

// Need returns what must be done before the Intake can go on.
func (in *Intake) Need() Need { return in.need }

// Met is called when the Need has been met, with the Survey if it asked for one.
func (in *Intake) Met(now time.Time, survey load.Survey) {
	switch in.need {
	case SurveyOfShare:
		in.shed(survey)
		return
	case SurveyOfAll:
		in.survey, in.surveyedAt = survey, now
	}
	in.need, in.collected = Nothing, true
}

// Shrunk is called when the cache is told to let go of some ranges, which makes the reading too high.
func (in *Intake) Shrunk(use memory.Use) {
	if in.need == Nothing && in.step.IsEmpty() && (in.scaled(use.Live) > nearlyFull || !in.NoRoom().IsEmpty()) {
		in.need = Collection
	}
}

func (in *Intake) scaled(use float64) float64 { return use / math.Pow(afterKill, float64(in.kills)) }

// Advance makes every decision that is possible now. synced is the ranges that the cache is known to hold in full. It
// starts empty under each new Lease, although the cache still holds what was taken.
func (in *Intake) Advance(now time.Time, use memory.Use, synced shard.Set) {
	in.unbounded = in.unbounded && use.Live > nearlyFull-relief
	if use.Live == 0 || in.unbounded {
		*in = Intake{LeaseDuration: in.LeaseDuration, offered: in.offered, taken: in.offered, unbounded: in.unbounded}
		return
	}
	live, collected := in.scaled(use.Live), in.collected
	in.collected = false
	switch {
	case in.need != Nothing:
		return
	case !in.failed.IsEmpty():
		in.conclude(now, live, synced.Union(in.taken).IsEmpty())
	case in.step.IsEmpty():
		in.watch(now, live, collected)
	case live > memory.Ceiling:
		in.taken, in.failed, in.step, in.need = in.taken.Difference(in.step), in.step, shard.None(), Collection
	case !synced.Covers(in.step):
	case in.scaled(use.AtMost) > memory.Ceiling && !collected:
		in.need = Collection
	default:
		in.accept(now, live)
	}
	if in.need == Nothing {
		if in.step.IsEmpty() {
			in.before = live
		}
		in.takeStep()
	}
}

// watch looks at the memory of a replica that is not trying anything.
func (in *Intake) watch(now time.Time, live float64, collected bool) {
	isDue := !in.retryAt.IsZero() && !now.Before(in.retryAt)
	switch inDanger := live > memory.Danger && !in.taken.IsEmpty(); {
	case (inDanger || isDue) && !collected:
		in.need = Collection
	case inDanger:
		in.need = SurveyOfShare
	case in.retryAt.IsZero():
	case live < in.declinedAt-relief, isDue && (live < nearlyFull || in.taken.IsEmpty()):
		in.tooLarge, in.full, in.retryAt = shard.None(), false, time.Time{}
		if isDue {
			in.retries++
		}
	case isDue:
		in.retryAt = now.Add(firstRetry * in.LeaseDuration)
	}
}

// shed gives up a part of the share, as if it had been a step that did not fit.
func (in *Intake) shed(survey load.Survey) {
	in.failed = in.taken.Difference(firstPart(in.taken, 1-shedPart, survey))
	if in.failed.IsEmpty() {
		in.failed = in.taken
	}
	in.taken, in.need = in.taken.Difference(in.failed), Collection
}

// conclude decides what to try after a failed step, given the memory without it.
func (in *Intake) conclude(now time.Time, live float64, isEmpty bool) {
	// With an empty cache, memory that came with the step is only slow to be freed.
	switch isHopeless := isEmpty && live > nearlyFull && in.before > nearlyFull-relief; {
	case isHopeless && in.kills > 0:
		in.kills--
	case isHopeless:
		in.unbounded = true
	case live > nearlyFull && !isEmpty:
		in.decline(now, live, shard.All())
	case in.surveyedAt.IsZero() || now.Sub(in.surveyedAt) > in.surveyLifetime():
		in.need = SurveyOfAll
		return
	default:
		if point, isOne := onlyKey(in.failed, in.survey); isOne {
			in.decline(now, live, shard.NewSet(shard.Range{First: point, Last: point}))
		} else {
			in.suspect, in.part, in.fitted = in.failed, 0.5, 0
		}
	}
	in.failed = shard.None()
}

// surveyLifetime is long for a step that is one known point, since another Survey would find no more in it.
func (in *Intake) surveyLifetime() time.Duration {
	if ranges := in.failed.Ranges(); len(ranges) == 1 && ranges[0].First == ranges[0].Last {
		return math.MaxInt64
	}
	return firstRetry * in.LeaseDuration
}

func (in *Intake) accept(now time.Time, live float64) {
	in.suspect, in.step = in.suspect.Difference(in.step), shard.None()
	if in.fitted++; in.fitted >= goodSteps {
		in.part, in.fitted = min(2*in.part, 1), 0
	}
	if live > nearlyFull && !in.suspect.Intersect(in.offered).IsEmpty() {
		in.decline(now, live, shard.All())
	}
}

// decline is given one point, or all of them if the replica is full.
func (in *Intake) decline(now time.Time, live float64, points shard.Set) {
	if points.Equal(shard.All()) || len(in.tooLarge.Ranges()) >= maxTooLarge {
		in.full = true
	} else {
		in.tooLarge = in.tooLarge.Union(points)
	}
	wait := min(firstRetry<<min(in.retries, 8), lastRetry)
	in.suspect, in.declinedAt, in.retryAt = shard.None(), live, now.Add(time.Duration(wait)*in.LeaseDuration)
}

func (in *Intake) takeStep() {
	pending := in.offered.Difference(in.taken).Difference(in.NoRoom())
	in.suspect = in.suspect.Intersect(pending.Union(in.step))
	if in.kills > 0 && in.suspect.IsEmpty() && in.step.IsEmpty() && !pending.IsEmpty() {
		// The last process may have died before it could notice, so this one starts small.
		in.suspect, in.part, in.fitted = pending, 1/float64(int(2)<<in.kills), 0
	}
	switch {
	case in.suspect.IsEmpty():
		in.step = in.step.Union(pending)
	case !in.step.IsEmpty():
	case in.surveyedAt.IsZero():
		in.need = SurveyOfAll
	default:
		in.step = firstPart(in.suspect, in.part, in.survey)
	}
	in.taken = in.taken.Union(in.step)
}
