package simulation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Each guarantee has its error.
var (
	errTwoOwners  = errors.New("two owners")
	errToken      = errors.New("a token that did not rise")
	errStaleStart = errors.New("a stale start")
	errNoWorker   = errors.New("no worker")
	errUneven     = errors.New("uneven shares")
	errExit       = errors.New("a wrong exit")
)

// probes is the number of objects. They are spread evenly.
const probes = 32

func pointOf(probe int) uint64 { return uint64(probe)<<59 + 0x123456789abcdef }

type checker struct {
	violation error
	// gained adds up the shares that have changed hands.
	gained  float64
	objects [probes]object
}

type object struct {
	token uint64
	owner *ownership.Admitter
	// writtenAt is when work on it last ended, in the process writer.
	writtenAt time.Duration
	writer    *process
}

// work is one reconcile.
type work struct {
	probe int
	ctx   context.Context
	done  func()
	// paused is set if the process was paused during it. It may then overlap with a later owner's, as the manual says.
	paused    bool
	cancelled bool
}

func (w *world) violate(kind error, format string, args ...any) {
	if w.violation == nil {
		w.violation = fmt.Errorf("%w at %v: %s", kind, w.now, fmt.Sprintf(format, args...))
	}
}

func (p *process) noteCatchUp(ranges shard.Set, began time.Duration) {
	for probe := range probes {
		if ranges.Contains(pointOf(probe)) {
			p.caughtUp[probe] = began
		}
	}
}

// Gained checks the moment at which work may start, which is the only one at which a second owner can appear.
func (p *process) Gained(ranges shard.Set, _ time.Duration) {
	ranges = ranges.Intersect(p.owned())
	p.gained += ranges.Fraction()
	p.workload.moved += p.workload.of(ranges)
	if !p.cached.Covers(ranges) {
		p.violate(errStaleStart, "%s does not cache what it gained", p.Identity)
	}
	for _, other := range p.processes {
		busy := slices.ContainsFunc(other.work, func(w *work) bool { return !w.paused && ranges.Contains(pointOf(w.probe)) })
		if other != p && (busy || !other.owned().Intersect(ranges).IsEmpty()) {
			p.violate(errTwoOwners, "%s gained what %s has", p.Identity, other.Identity)
		}
	}
	for probe := range probes {
		if ranges.Contains(pointOf(probe)) {
			p.begin(probe)
		}
	}
}

func (p *process) begin(probe int) {
	ctx, done, owned := p.admitter.Begin(context.Background(), pointOf(probe))
	if !owned {
		return
	}
	o := &p.objects[probe]
	token, _ := ownership.Token(ctx)
	if token < o.token || token == o.token && o.owner != p.admitter {
		p.violate(errToken, "%s has %d after %d", p.Identity, token, o.token)
	}
	if o.writer != nil && o.writer != p && p.caughtUp[probe] < o.writtenAt {
		p.violate(errStaleStart, "%s caught up at %v, and %s wrote at %v",
			p.Identity, p.caughtUp[probe], o.writer.Identity, o.writtenAt)
	}
	o.token, o.owner = token, p.admitter
	w := &work{probe: probe, ctx: ctx, done: done, paused: p.now < p.pausedUntil}
	p.work = append(p.work, w)
	p.whenAwake(p.upTo(p.workTime()), func() { p.finish(w) })
}

// workTime is short unless the test asks for work that holds handoffs up.
func (p *process) workTime() time.Duration {
	if p.slowWork && p.chance(0.1) {
		return 8 * time.Second
	}
	return 200 * time.Millisecond
}

func (p *process) finish(w *work) {
	i := slices.Index(p.work, w)
	if i < 0 {
		return
	}
	p.work = slices.Delete(p.work, i, i+1)
	if !w.paused {
		p.objects[w.probe].writtenAt, p.objects[w.probe].writer = p.now, p
	}
	w.done()
}

// noticeCancellations gives cancelled work up to two seconds to stop. The rest of the Lease's margin is for
// the clocks' drift.
func (p *process) noticeCancellations() {
	for _, w := range p.work {
		if !w.cancelled && w.ctx.Err() != nil {
			w.cancelled = true
			p.whenAwake(p.upTo(2*time.Second), func() { p.finish(w) })
		}
	}
}

func (p *process) checkExit() {
	stuck := p.pausedUntil > 0 && p.exit != nil // A pause can make work outlast its cancellation.
	if !stuck && (len(p.work) > 0 || p.exit == nil && !p.stopping) {
		p.violate(errExit, "%s ended with %d pieces of work and the error %v", p.Identity, len(p.work), p.exit)
	}
}
