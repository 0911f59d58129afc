package history

import (
	"errors"
	"slices"
	"testing"
	"time"
)

func TestCheckerCatchesEachViolation(t *testing.T) {
	start := func(replica string, token uint64) Event { return Event{Kind: Started, Replica: replica, Token: token} }
	end := func(replica string, cancelled bool) Event {
		return Event{Kind: Ended, Replica: replica, Cancelled: cancelled, Generation: 1}
	}
	by := func(kind Kind, replica string) Event { return Event{Kind: kind, Replica: replica, Child: "c"} }
	for name, tc := range map[string]struct {
		events []Event
		want   error
	}{
		"handoff": {
			[]Event{{Kind: Wrote, Generation: 1}, start("a", 1), end("a", false), start("b", 2), end("b", false)}, nil,
		},
		"overlap":     {[]Event{start("a", 1), start("b", 2), end("a", true), end("b", false)}, ErrTwoOwners},
		"never ended": {[]Event{start("a", 1), start("b", 2), end("b", false)}, ErrTwoOwners},
		"killed":      {[]Event{start("a", 1), by(Killed, "a"), start("b", 2), end("b", false)}, nil},
		"late": {
			[]Event{start("a", 1), by(Paused, "a"), start("b", 2), by(Resumed, "a"), end("a", true), end("b", false)}, nil,
		},
		"late, not cancelled": {
			[]Event{start("a", 1), by(Paused, "a"), start("b", 2), by(Resumed, "a"), end("a", false), end("b", false)},
			ErrTwoOwners,
		},
		"late, fresh token": {
			[]Event{start("a", 3), by(Paused, "a"), start("b", 2), by(Resumed, "a"), end("a", true), end("b", false)},
			ErrTwoOwners,
		},
		"token":          {[]Event{start("a", 2), end("a", false), start("b", 2), end("b", false)}, ErrToken},
		"unreconciled":   {[]Event{start("a", 1), end("a", false), {Kind: Wrote, Generation: 2}}, ErrUnreconciled},
		"only cancelled": {[]Event{{Kind: Wrote, Generation: 1}, start("a", 1), end("a", true)}, ErrUnreconciled},
		"stale cache": {
			[]Event{start("a", 1), by(Created, "a"), end("a", false), start("b", 2), by(Creating, "b"), end("b", false)},
			ErrCreatedTwice,
		},
		"disturbed":   {slices.Repeat([]Event{start("a", 1), end("a", false)}, 4), ErrDisturbed},
		"released":    {[]Event{start("a", 1), end("a", false), by(Released, "a")}, ErrAbandoned},
		"left behind": {[]Event{start("a", 1), end("a", false), by(Killed, "a")}, ErrAbandoned},
		"released late": {
			[]Event{start("a", 1), end("a", false), start("b", 2), end("b", false), by(Released, "a")}, nil,
		},
		"deleted": {[]Event{{Kind: Deleted}, by(Missing, "a")}, nil},
		"evicted": {[]Event{by(Missing, "a"), {Kind: Deleted}}, ErrFalseDelete},
	} {
		for i := range tc.events {
			tc.events[i].Time, tc.events[i].Object = time.Unix(int64(i), 0), "o"
		}
		_, err := Check(tc.events)
		if err := errors.Join(append(Abandoned(tc.events), err)...); !errors.Is(err, tc.want) {
			t.Errorf("%s: got %v, want %v", name, err, tc.want)
		}
	}
}
