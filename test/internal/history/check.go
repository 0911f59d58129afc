package history

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

// Each guarantee has its error.
var (
	ErrTwoOwners    = errors.New("two replicas worked on one object")
	ErrToken        = errors.New("a later owner's token was not larger")
	ErrUnreconciled = errors.New("the last generation was not reconciled")
	ErrCreatedTwice = errors.New("a child was created twice")
	ErrFalseDelete  = errors.New("an object that exists was taken for deleted")
	ErrAbandoned    = errors.New("an object that changed hands was not reconciled")
	ErrDisturbed    = errors.New("an object that stayed and did not change was reconciled again")
)

// span is one reconcile.
type span struct {
	Event
	end       time.Time
	cancelled bool
	// late is set if its process was paused during it, and it was cancelled when it woke.
	late bool
}

type reconcileID struct {
	replica string
	number  int64
}

// wakeUp is how long after a pause a reconcile that was admitted before it may take to record its start.
const wakeUp = time.Second

func spansOf(events []Event) (map[reconcileID]*span, map[string][]*span) {
	byID, byObject := map[reconcileID]*span{}, map[string][]*span{}
	killed, pauses := map[string]time.Time{}, map[string][][2]time.Time{}
	never := time.Unix(1<<40, 0)
	for _, e := range events {
		switch id := (reconcileID{e.Replica, e.Reconcile}); e.Kind {
		case Started:
			byID[id] = &span{Event: e, end: never}
			byObject[e.Object] = append(byObject[e.Object], byID[id])
		case Ended:
			byID[id].end, byID[id].cancelled = e.Time, e.Cancelled
		case Killed:
			killed[e.Replica] = e.Time
		case Paused:
			pauses[e.Replica] = append(pauses[e.Replica], [2]time.Time{e.Time, never})
		case Resumed:
			pauses[e.Replica][len(pauses[e.Replica])-1][1] = e.Time.Add(wakeUp)
		}
	}
	for _, s := range byID {
		if at, ok := killed[s.Replica]; ok && s.end.Equal(never) {
			s.end, s.cancelled = at, true
		}
		s.late = s.cancelled && slices.ContainsFunc(pauses[s.Replica], func(p [2]time.Time) bool {
			return s.Time.Before(p[1]) && s.end.After(p[0])
		})
	}
	return byID, byObject
}

// Summary counts what a history holds.
type Summary struct{ Reconciles, Handoffs, Late, Children int }

// Check returns the first few violations of each guarantee. events are in order of time.
func Check(events []Event) (Summary, error) {
	byID, byObject := spansOf(events)
	summary := Summary{Reconciles: len(byID)}
	var all []error
	for _, problems := range [][]error{
		checkOwners(byObject, &summary), checkChildren(events, byID, &summary), checkDeletions(events), Unreconciled(events),
		checkUndisturbed(events),
	} {
		all = append(all, problems[:min(3, len(problems))]...)
	}
	return summary, errors.Join(all...)
}

// checkOwners allows an overlap only with a late reconcile that has the smaller token.
func checkOwners(byObject map[string][]*span, summary *Summary) (problems []error) {
	for _, spans := range byObject {
		var running []*span
		var previous *span // the last that was not late
		for _, s := range spans {
			running = slices.DeleteFunc(running, func(other *span) bool { return !other.end.After(s.Time) })
			for _, other := range running {
				switch {
				case other.Replica == s.Replica:
				case other.late && other.Token < s.Token, s.late && s.Token < other.Token:
					summary.Late++
				default:
					problems = append(problems, fmt.Errorf("%w: %+v and %+v", ErrTwoOwners, *other, *s))
				}
			}
			running = append(running, s)
			if s.late {
				continue
			}
			if previous != nil && previous.Replica != s.Replica {
				summary.Handoffs++
				if s.Token <= previous.Token {
					problems = append(problems, fmt.Errorf("%w: %+v, then %+v", ErrToken, *previous, *s))
				}
			}
			previous = s
		}
	}
	return problems
}

// checkChildren fails if a new owner's cache lacked a child that an earlier owner had created in time.
// A replica's own cache may lag behind its own write, as in any controller.
func checkChildren(events []Event, byID map[reconcileID]*span, summary *Summary) (problems []error) {
	created := map[string]Event{}
	for _, e := range events {
		if s := byID[reconcileID{e.Replica, e.Reconcile}]; s == nil || s.late {
			continue
		}
		if first, ok := created[e.Child]; e.Kind == Creating && ok && first.Replica != e.Replica {
			problems = append(problems, fmt.Errorf("%w: %+v, then %+v", ErrCreatedTwice, first, e))
		}
		if e.Kind == Created {
			created[e.Child] = e
		}
	}
	summary.Children = len(created)
	return problems
}

func checkDeletions(events []Event) (problems []error) {
	deleted := map[string]bool{}
	for _, e := range events {
		deleted[e.Object] = deleted[e.Object] || e.Kind == Deleted
		if e.Kind == Missing && !deleted[e.Object] {
			problems = append(problems, fmt.Errorf("%w: %+v", ErrFalseDelete, e))
		}
	}
	return problems
}

// Unreconciled names the objects whose last written generation no reconcile has seen through.
func Unreconciled(events []Event) (problems []error) {
	written, reconciled := map[string]int64{}, map[string]int64{}
	deleted := map[string]bool{}
	for _, e := range events {
		switch {
		case e.Kind == Wrote:
			written[e.Object] = max(written[e.Object], e.Generation)
		case e.Kind == Deleted:
			deleted[e.Object] = true
		case e.Kind == Ended && !e.Cancelled:
			reconciled[e.Object] = max(reconciled[e.Object], e.Generation)
		}
	}
	for object, generation := range written {
		if !deleted[object] && reconciled[object] < generation {
			problems = append(problems,
				fmt.Errorf("%w: %s is at %d of %d", ErrUnreconciled, object, reconciled[object], generation))
		}
	}
	return problems
}
