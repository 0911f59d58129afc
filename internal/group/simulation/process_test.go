package simulation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"
	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/internal/queue/mailbox"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type network int

const (
	sound  network = iota
	slow           // each way takes up to a second
	lossy          // requests and answers are lost, and requests arrive after their senders gave up
	cutOff         // nothing gets through
	deaf           // requests get through, and watches do not
)

type sickness int

const (
	well sickness = iota
	failsCheck
	neverSyncs
	failsCatchUp
	failsTwoChecks // with either of two errors
)

// process is a replica.Host, with a program that works on the checker's probes.
type process struct {
	*world
	*replica.Replica
	duties []string
	scopes map[string]string
	// lateWatches are its Host.Watches.
	lateWatches []string
	balance     *leases.Balance
	mail        *postOffice
	container
	// The process's clock shows offset + rate × the true time.
	offset time.Duration
	rate   float64

	network      network
	watchLag     time.Duration
	fixedLatency time.Duration
	sickness     sickness
	pausedUntil  time.Duration
	// loseAnswers is how many of the next answers are lost.
	loseAnswers int
	// holdRequests is how many of the next requests arrive only when the server releases them.
	holdRequests int
	// callTime is how long each kind of call takes, beyond the usual.
	callTime [replica.Collect + 1]time.Duration
	// hookTime is how long the program takes to let go of a range.
	hookTime time.Duration

	admitter    *ownership.Admitter
	cached      shard.Set
	mostCached  float64
	mostLoad    float64
	caughtUp    [probes]time.Duration // when the last catch-up that succeeded began
	work        []*work
	stepDue     time.Duration
	stopping    bool
	ended       bool
	exit        error
	sessionsRun int
	events      []replica.Event
}

func (w *world) start(changes ...func(*process, *replica.Config)) *process {
	w.started++
	config := replica.Config{
		Group:    group,
		Identity: fmt.Sprint("p", w.started),
		Key:      shard.NamespacedName,
		Hash:     shard.XXH64,
		Timings:  defaults,
	}
	p := &process{world: w, offset: w.upTo(1000 * time.Hour), rate: 1}
	for _, change := range changes {
		change(p, &config)
	}
	logger := logr.Discard()
	if w.trace != nil {
		logger = funcr.New(func(_, line string) { w.note("%s %s", config.Identity, line) }, funcr.Options{Verbosity: 1})
	}
	p.mail = &postOffice{process: p}
	p.mail.box = mailbox.New(group, p.mail)
	p.mail.box.SetLogger(logger)
	p.Replica = replica.New(config, p, logger)
	w.processes = append(w.processes, p)
	p.step()
	return p
}

func (p *process) kill() {
	p.ended = true
	p.processes = slices.DeleteFunc(p.processes, func(other *process) bool { return other == p })
	for _, w := range p.watches() {
		w.stop()
	}
}

func (p *process) stop() {
	p.stopping = true
	p.later(0, p.Stop)
}

func (p *process) watches() []*watch {
	return slices.DeleteFunc(slices.Clone(p.server.watches), func(w *watch) bool { return w.process != p })
}

func (p *process) setNetwork(n network, watchLag time.Duration) {
	breaks := n == cutOff || n == deaf || watchLag < p.watchLag
	p.network, p.watchLag = n, watchLag
	if breaks {
		p.breakWatches()
	}
}

func (p *process) breakWatches() {
	for _, w := range p.watches() {
		w.reconnect()
	}
}

func (p *process) owned() shard.Set { return p.admitter.Opened() }

// whenAwake runs a function in the process, once that is not paused.
func (p *process) whenAwake(delay time.Duration, run func()) {
	p.after(delay, func() {
		if p.now < p.pausedUntil {
			p.whenAwake(p.pausedUntil-p.now, run)
		} else if !p.ended {
			run()
		}
	})
}

// later runs a callback, and a step soon after it. So several callbacks can come before one step, as in the real loop.
func (p *process) later(delay time.Duration, callback func()) {
	p.whenAwake(delay, func() {
		callback()
		p.Wake()
	})
}

func (p *process) stepIn(delay time.Duration) {
	due := p.now + delay
	if p.stepDue != 0 && p.stepDue <= due {
		return
	}
	p.stepDue = due
	p.whenAwake(delay, func() {
		if p.stepDue == due {
			p.step()
		}
	})
}

func (p *process) step() {
	p.stepDue = 0
	next := p.Step()
	p.noticeCancellations()
	p.mail.box.Listen(p.Status().WantsMail)
	if done, err := p.Done(); done {
		p.exit = err
		p.checkExit()
		p.kill()
		return
	}
	p.stepIn(p.trueTime(next.Sub(p.Now())))
}

func (p *process) trueTime(local time.Duration) time.Duration {
	return time.Duration(float64(local)/p.rate) + time.Microsecond
}

func (p *process) latency() time.Duration {
	if p.fixedLatency > 0 {
		return p.fixedLatency
	}
	if p.network == slow {
		return p.upTo(time.Second)
	}
	return time.Millisecond + p.upTo(5*time.Millisecond)
}

func (p *process) Now() time.Time {
	return time.Unix(1e9, 0).Add(p.offset + time.Duration(p.rate*float64(p.now)))
}

func (p *process) AfterFunc(d time.Duration, f func()) (stop func() bool) {
	stopped := false
	p.whenAwake(p.trueTime(d), func() {
		if !stopped {
			f()
		}
	})
	return func() bool {
		stopped = true
		return true
	}
}

func (p *process) Wake()            { p.stepIn(100 * time.Microsecond) }
func (p *process) Random() uint64   { return p.rng.Uint64() }
func (p *process) Duties() []string { return p.duties }
func (p *process) HasMail() bool    { return p.mail.box.HasMail() }

func (p *process) Watches() []string         { return p.lateWatches }
func (p *process) Scopes() map[string]string { return p.scopes }

func (p *process) Resumed(shard.Set) {}

func (p *process) Lost(_ shard.Set, done func()) { p.later(p.hookTime, done) }

func (p *process) Report() leases.Report    { return leases.Report{} }
func (p *process) Record(e replica.Event)   { p.events = append(p.events, e) }
func (p *process) Balance() *leases.Balance { return p.balance }

func (p *process) UseAdmitter(admitter *ownership.Admitter) {
	p.admitter = admitter
	p.sessionsRun++
}

func (p *process) SetRanges(ranges shard.Set) {
	p.cached, p.mostCached = ranges, max(p.mostCached, ranges.Fraction())
	p.mostLoad = max(p.mostLoad, p.workload.of(ranges))
	p.fill()
}

func (p *process) Send(verb replica.Verb, lease *coordinationv1.Lease, done func(*coordinationv1.Lease, error)) {
	there, back, timeout := p.latency(), p.latency(), p.trueTime(p.RequestTimeout())
	giveUp := func(delay time.Duration) { p.later(delay, func() { done(nil, context.DeadlineExceeded) }) }
	serve := func() { _, _ = p.server.serve(verb, lease) } // Nobody waits for the answer.
	unlucky := p.network == lossy && p.chance(0.5)
	switch {
	case p.network == cutOff || p.server.down, unlucky && p.chance(0.2):
		giveUp(p.upTo(timeout))
	case p.holdRequests > 0, unlucky && p.chance(0.6):
		p.holdRequests = max(0, p.holdRequests-1)
		p.server.held = append(p.server.held, serve)
		giveUp(p.upTo(timeout))
	case unlucky, p.loseAnswers > 0, there+back > timeout:
		p.loseAnswers = max(0, p.loseAnswers-1)
		p.after(there, serve)
		giveUp(timeout)
	default:
		p.after(there, func() {
			result, err := p.server.serve(verb, lease)
			p.later(back, func() { done(result, err) })
		})
	}
}

func (p *process) Watch(name string, sink replica.Sink) (stop func()) {
	return p.startWatch(&watch{name: name, label: leases.GroupLabel, sink: sink, wake: p.Wake})
}

func (p *process) startWatch(w *watch) (stop func()) {
	w.process = p
	p.server.watches = append(p.server.watches, w)
	w.reconnect()
	return w.stop
}

var errSick = errors.New("it is sick")

func (p *process) Call(call replica.Call, ranges shard.Set, done func(error)) (cancel func()) {
	cancelled, began := false, p.now
	var finish func()
	finish = func() {
		unreachable := call != replica.Check && call != replica.Collect && (p.server.down || p.network == cutOff)
		switch {
		case cancelled:
		case call == replica.WaitForSync && !p.hasLoaded(ranges):
			p.fill() // The objects may have grown.
			p.later(loadTick, finish)
		case unreachable, call == replica.WaitForSync && p.sickness == neverSyncs:
			p.later(time.Second, finish)
		case call == replica.Check && p.sickness == failsCheck, call == replica.CatchUp && p.sickness == failsCatchUp:
			done(errSick)
		case call == replica.Check && p.sickness == failsTwoChecks:
			done(fmt.Errorf("type %d: %w", p.rng.IntN(2), errSick))
		default:
			if call == replica.CatchUp {
				p.noteCatchUp(ranges, began)
			}
			done(nil)
		}
	}
	p.later(p.callTime[call]+p.latency()+p.upTo(50*time.Millisecond), finish)
	return func() { cancelled = true }
}
