package simulation

import (
	"container/heap"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// The coordinator's defaults.
const (
	period        = 2 * time.Second
	leaseDuration = 15 * time.Second
)

var defaults = replica.Timings{
	RenewPeriod: period, RenewDeadline: 10 * time.Second, LeaseDuration: leaseDuration,
	DrainTimeout: 30 * time.Second, ShutdownTimeout: 20 * time.Second, SyncTimeout: 2 * time.Minute,
}

// world is a server, some processes, and the true time, which no process can read.
type world struct {
	rng    *rand.Rand
	now    time.Duration
	events eventQueue
	queued uint64

	server    server
	processes []*process // those that are running
	started   int
	kills     int
	slowWork  bool
	// limited is set if the processes of an episode have memory limits.
	limited  bool
	workload *workload
	checker
	// undelivered is by the letters' names.
	undelivered                     map[string]*posted
	lettersPosted, lettersDelivered int
	// trace, if set, is given what the processes log and what is done to them.
	trace func(string)
}

func newWorld(seed uint64) *world {
	w := &world{rng: rand.New(rand.NewPCG(seed, 0)), workload: &workload{}, undelivered: map[string]*posted{}}
	w.server.world = w
	return w
}

type event struct {
	at     time.Duration
	number uint64
	run    func()
}

type eventQueue []event

func (q eventQueue) Len() int      { return len(q) }
func (q eventQueue) Swap(i, j int) { q[i], q[j] = q[j], q[i] }
func (q *eventQueue) Push(e any)   { *q = append(*q, e.(event)) }

func (q eventQueue) Less(i, j int) bool {
	return q[i].at < q[j].at || q[i].at == q[j].at && q[i].number < q[j].number
}

func (q *eventQueue) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}

func (w *world) after(delay time.Duration, run func()) {
	w.queued++
	heap.Push(&w.events, event{w.now + max(delay, 0), w.queued, run})
}

// run lets time pass, unless a guarantee is broken.
func (w *world) run(duration time.Duration) {
	end := w.now + duration
	for w.violation == nil && len(w.events) > 0 && w.events[0].at <= end {
		e := heap.Pop(&w.events).(event)
		w.now = e.at
		e.run()
	}
	w.now = end
}

// runUntil returns how long it took for a condition to hold, which it tests ten times a second.
func (w *world) runUntil(limit time.Duration, holds func() bool) (time.Duration, error) {
	began := w.now
	for !holds() && w.violation == nil {
		if w.now-began > limit {
			return limit, errTimedOut
		}
		w.run(100 * time.Millisecond)
	}
	return w.now - began, w.violation
}

var errTimedOut = errors.New("timed out")

func (w *world) upTo(limit time.Duration) time.Duration {
	return time.Duration(w.rng.Int64N(int64(limit)))
}

func (w *world) chance(p float64) bool { return w.rng.Float64() < p }

func (w *world) note(format string, args ...any) {
	if w.trace != nil {
		w.trace(fmt.Sprintf("%9.3f ", w.now.Seconds()) + fmt.Sprintf(format, args...))
	}
}

// worked returns the ranges that a process which can work admits work in.
func (w *world) worked() shard.Set {
	var ranges []shard.Range
	for _, p := range w.processes {
		if p.sickness != failsCheck {
			ranges = append(ranges, p.owned().Ranges()...)
		}
	}
	return shard.NewSet(ranges...)
}

func (w *world) isCovered() bool { return w.worked().Equal(shard.All()) }

// isEven reports whether exactly these processes own everything, in even shares.
func (w *world) isEven(among ...*process) bool {
	mean := 1 / float64(len(among))
	uneven := func(p *process) bool {
		share := p.owned().Fraction()
		if !slices.Contains(among, p) {
			return share > 0
		}
		return share < 0.85*mean-1.0/4096 || share > 1.1*mean+1.0/4096 || !p.cached.Equal(p.owned())
	}
	return !slices.ContainsFunc(w.processes, uneven) && w.isCovered()
}
