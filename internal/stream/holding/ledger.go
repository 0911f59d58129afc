package holding

import (
	"maps"
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// Window is the time within which the reads that earn a loan must come.
	Window = time.Minute
	// maxPoints bounds the key values that are borrowed one by one. Each is a range in the watch's selector, and each
	// new one costs a list.
	maxPoints = 64
)

// Terms say when a region is worth borrowing, and for how long.
type Terms struct {
	// Reads is how many must come within the Window.
	Reads int
	// Idle is how long the loan lasts after its last read.
	Idle time.Duration
	// Watched makes it last beyond that, while the type has handlers and the replica has a share. Work may have read an
	// object once, and rely on its events from then on.
	Watched bool
}

// Outcome says what a read has changed.
type Outcome int

const (
	// NotLent means that the region has not been read often enough.
	NotLent Outcome = iota
	// Lent means that this read has started a loan, and Held that an earlier one had.
	Lent
	Held
	// Crowded means that too many points are borrowed for another. The read should count as one of Anywhere.
	Crowded
)

// ledger records the reads of regions outside the replica's ranges. It reads no clock and takes no lock.
type ledger struct {
	loans map[Region]loan
	// asked holds the times of the recent reads of each region that is not lent, oldest first.
	asked map[Region][]time.Time
}

type loan struct {
	lastRead time.Time
	idle     time.Duration
	watched  bool
}

func newLedger() ledger { return ledger{map[Region]loan{}, map[Region][]time.Time{}} }

func (l *ledger) read(where Region, terms Terms, now time.Time) Outcome {
	if earlier, lent := l.loans[where]; lent {
		l.loans[where] = loan{now, max(earlier.idle, terms.Idle), earlier.watched || terms.Watched}
		return Held
	}
	if where.located && l.isCrowded() {
		return Crowded
	}
	reads := append(l.asked[where], now)
	for now.Sub(reads[0]) > Window {
		reads = reads[1:]
	}
	if len(reads) < terms.Reads {
		l.asked[where] = reads
		return NotLent
	}
	delete(l.asked, where)
	l.loans[where] = loan{now, terms.Idle, terms.Watched}
	return Lent
}

func (l *ledger) lendsAll() bool {
	_, lent := l.loans[Anywhere]
	return lent
}

func (l *ledger) isCrowded() bool {
	if l.lendsAll() {
		return len(l.loans) > maxPoints
	}
	return len(l.loans) >= maxPoints
}

func (l *ledger) points() shard.Set {
	var points []shard.Range
	for where := range l.loans {
		if where.located {
			points = append(points, shard.Range{First: where.point, Last: where.point})
		}
	}
	return shard.NewSet(points...)
}

// due returns the loans that have been idle for long enough. In a crowded ledger that is one Window, to make room.
func (l *ledger) due(now time.Time, isWatched bool) (due []Region) {
	for where, each := range l.loans {
		idle, isKept := now.Sub(each.lastRead), each.watched && isWatched
		if idle >= each.idle && !isKept || where.located && l.isCrowded() && idle >= Window {
			due = append(due, where)
		}
	}
	return due
}

// end ends the loans that were due at a time.
func (l *ledger) end(dueAt time.Time, isWatched bool) {
	for _, where := range l.due(dueAt, isWatched) {
		delete(l.loans, where)
	}
	maps.DeleteFunc(l.asked, func(_ Region, reads []time.Time) bool { return dueAt.Sub(reads[len(reads)-1]) > Window })
}

func (l *ledger) isEmpty() bool { return len(l.loans)+len(l.asked) == 0 }
