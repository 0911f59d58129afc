package holding

import (
	"slices"
	"testing"
	"time"
)

func TestLoanNeedsItsReadsWithinOneWindow(t *testing.T) {
	for name, tc := range map[string]struct {
		terms Terms
		gap   time.Duration
		want  []Outcome
	}{
		"at once":  {Terms{Reads: 1}, time.Second, []Outcome{Lent, Held, Held, Held}},
		"often":    {Terms{Reads: 3}, Window / 2, []Outcome{NotLent, NotLent, Lent, Held}},
		"too rare": {Terms{Reads: 3}, Window/2 + 1, []Outcome{NotLent, NotLent, NotLent, NotLent}},
	} {
		l, now := newLedger(), time.Now()
		var got []Outcome
		for i := range tc.want {
			got = append(got, l.read(At(1), tc.terms, now.Add(time.Duration(i)*tc.gap)))
		}
		if !slices.Equal(got, tc.want) {
			t.Errorf("%s: got %v, want %v", name, got, tc.want)
		}
	}
}

func TestLoanEndsOnlyIfItWasNotReadSinceItWasDue(t *testing.T) {
	l, now, terms := newLedger(), time.Now(), Terms{Reads: 1, Idle: time.Hour}
	l.read(At(1), terms, now)
	l.read(At(2), terms, now)
	l.read(Anywhere, Terms{Reads: 2}, now)
	dueAt := now.Add(time.Hour)
	l.read(At(2), terms, dueAt.Add(time.Second))
	if l.end(dueAt, false); !l.points().Equal(At(2).Ranges()) {
		t.Errorf("the loans are %v", l.points())
	}
	if l.end(dueAt.Add(2*time.Hour), false); !l.isEmpty() {
		t.Errorf("%+v is left", l)
	}
}

func TestCrowdedLedgerMakesRoomSooner(t *testing.T) {
	l, now, terms := newLedger(), time.Now(), Terms{Reads: 1, Idle: time.Hour}
	for point := range uint64(maxPoints) {
		l.read(At(2*point), terms, now)
	}
	if got := l.read(At(1), terms, now); got != Crowded {
		t.Errorf("one more point: got %v", got)
	}
	l.read(At(0), terms, now.Add(Window))
	if l.end(now.Add(Window), false); !l.points().Equal(At(0).Ranges()) || l.read(At(1), terms, now.Add(Window)) != Lent {
		t.Errorf("the loans are %v", l.points())
	}
}

func TestWatchedLoanLastsWhileItsEventsAreHeard(t *testing.T) {
	l, now := newLedger(), time.Now()
	l.read(At(1), Terms{Reads: 1, Idle: time.Hour, Watched: true}, now)
	for isWatched, want := range map[bool]int{true: 0, false: 1} {
		if due := l.due(now.Add(2*time.Hour), isWatched); len(due) != want {
			t.Errorf("watched=%v: %v is due", isWatched, due)
		}
	}
}
