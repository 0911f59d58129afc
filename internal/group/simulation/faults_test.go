package simulation

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/replica"
)

var (
	faultCount = flag.Int("faults", 5000, "the number of faults to inject")
	firstSeed  = flag.Uint64("seed", 1, "the seed of the first episode")
	traced     = flag.Bool("replay", false, "run one episode, and print all that happens")
	lookFor    = flag.String("look-for", "", "pass over violations of any other kind")
)

const (
	// An episode is one group's life: rounds of faults, each followed by a recovery.
	rounds, faultsInRound = 4, 25
	// recoveryBound is the manual's: every range has a worker this long after the last fault.
	recoveryBound = 5 * leaseDuration
)

type fault struct {
	name   string
	inject func(*world, *process)
}

// unlike gives a process a clock that runs up to 8% fast or slow, and now and then timings of its own or a bad start.
func unlike(p *process, config *replica.Config) {
	p.rate = 0.92 + 0.16*p.rng.Float64()
	if p.chance(0.2) {
		config.RenewPeriod = []time.Duration{time.Second, 3 * time.Second}[p.rng.IntN(2)]
	}
	// In a group that balances, one process in twenty does not, which changes the format.
	if len(p.workload.points) > 0 && p.chance(0.95) {
		changes := []func(*leases.Balance){weighing(0.5 + p.rng.Float64())}
		if p.chance(0.2) {
			changes = append(changes, inPool("pool"), pinning("pool", false, pointOf(3), pointOf(20)))
		}
		balancing(changes...)(p, config)
	}
	if len(p.workload.points) > 0 && p.limited {
		holding(0.6+p.rng.Float64())(p, config)
		p.hidden = []float64{0, 0, 1}[p.rng.IntN(3)]
	}
	if p.chance(0.4) {
		p.network = lossy
		p.after(p.upTo(5*time.Second), func() { p.setNetwork(sound, 0) })
	}
}

func troubleNetwork(n network, watchLag time.Duration) func(*world, *process) {
	return func(w *world, p *process) {
		p.setNetwork(n, w.upTo(watchLag+1))
		w.after(w.upTo(2*leaseDuration), func() { p.setNetwork(sound, 0) })
	}
}

func sicken(s sickness) func(*world, *process) {
	return func(w *world, p *process) {
		p.sickness = s
		w.after(w.upTo(3*leaseDuration), func() { p.sickness = well })
	}
}

// damage harms one Lease. A late request is likeliest to do harm right after that.
func damage(harm func(*server, *coordinationv1.Lease)) func(*world, *process) {
	return func(w *world, _ *process) {
		if names := w.server.names(); len(names) > 0 {
			before := maps.Clone(w.server.leases)
			harm(&w.server, w.server.leases[names[w.rng.IntN(len(names))]].DeepCopy())
			w.writeOffDamagedMail(before)
			w.server.releaseHeld(0.5)
		}
	}
}

var faults = []fault{
	{"join", func(w *world, _ *process) { w.start(unlike) }},
	{"stop", func(_ *world, p *process) { p.stop() }},
	{"crash", func(_ *world, p *process) { p.kill() }},
	{"restart", func(w *world, p *process) {
		p.kill()
		w.start(unlike, named(p.Identity))
	}},
	{"crash of the planner", func(w *world, _ *process) {
		if p := w.planner(); p != nil {
			p.kill()
		}
	}},
	{"pause", func(w *world, p *process) {
		p.pausedUntil = max(p.pausedUntil, w.now+w.upTo(2*leaseDuration))
		for _, work := range p.work {
			work.paused = true
		}
	}},
	{"slow network", troubleNetwork(slow, 0)},
	{"lossy network", troubleNetwork(lossy, 0)},
	{"cut off", troubleNetwork(cutOff, 0)},
	{"no watches", troubleNetwork(deaf, 0)},
	{"trickling watches", troubleNetwork(sound, 2*leaseDuration)},
	{"broken watches", func(_ *world, p *process) { p.breakWatches() }},
	{"late requests arrive", func(w *world, _ *process) { w.server.releaseHeld(0.2) }},
	{"outage", func(w *world, _ *process) {
		if w.chance(0.3) {
			w.setOutage(true)
			w.after(w.upTo(2*leaseDuration), func() { w.setOutage(false) })
		}
	}},
	{"failing check", sicken(failsCheck)},
	{"no sync", sicken(neverSyncs)},
	{"failing catch-up", sicken(failsCatchUp)},
	{"slow cache", func(w *world, p *process) {
		p.callTime[replica.WaitForSync], p.callTime[replica.CatchUp] = w.upTo(2*leaseDuration), w.upTo(2*leaseDuration)
	}},
	{"slow hooks", func(w *world, p *process) { p.hookTime = w.upTo(leaseDuration) }},
	{"hot spot", func(w *world, _ *process) {
		if n := len(w.workload.loads); n > 0 {
			w.workload.loads[w.rng.IntN(n)] = 1e4 * w.rng.Float64()
		}
	}},
	{"drain or undrain", func(w *world, p *process) {
		if name := w.leaseOf(p); name != "" {
			w.server.setDrained(name, w.chance(0.5))
		}
	}},
	{"Lease deleted", damage(func(s *server, lease *coordinationv1.Lease) { s.remove(lease.Name) })},
	{"Lease edited", damage(func(s *server, lease *coordinationv1.Lease) {
		lease.Annotations["kubeshard.io/record"] = "{}"
		s.store(lease)
	})},
	{"Lease unlabelled", damage(func(s *server, lease *coordinationv1.Lease) {
		lease.Labels = nil
		s.store(lease)
	})},
	{"all Leases deleted", damage(func(s *server, _ *coordinationv1.Lease) {
		if s.chance(0.3) {
			for _, name := range s.names() {
				s.remove(name)
			}
		}
	})},
}

func named(identity string) func(*process, *replica.Config) {
	return func(_ *process, config *replica.Config) { config.Identity = identity }
}

func (w *world) setOutage(down bool) {
	w.server.down = down
	if down {
		for _, p := range w.processes {
			p.breakWatches()
		}
	}
}

// planner returns the process that wrote the last bulletin, or nil.
func (w *world) planner() *process {
	bulletin := w.server.leases[leases.BulletinName(group)]
	for _, p := range w.processes {
		if bulletin != nil && *bulletin.Spec.HolderIdentity == p.Identity {
			return p
		}
	}
	return nil
}

// heal ends every fault, and returns once the last pause is over.
func (w *world) heal() {
	w.note("the faults stop")
	w.setOutage(false)
	var awake time.Duration
	for _, p := range w.processes {
		p.setNetwork(sound, 0)
		clear(p.callTime[:])
		p.sickness, p.hookTime, awake = well, 0, max(awake, p.pausedUntil)
	}
	w.run(max(0, awake-w.now))
	w.server.releaseHeld(0.5) // The others arrive in a later round.
}

// ensureWorker starts a process if all are stopping, or are in a pool, or if the plan says that they have no room. One
// that is drained takes nothing for the others' want of room.
func (w *world) ensureWorker() {
	if !slices.ContainsFunc(w.processes, func(p *process) bool {
		hasRoom := p.Status().NoRoom == 0 || p.limit == 0 && !w.isDrained(p)
		return !p.stopping && (p.balance == nil || p.balance.Pool == "") && hasRoom
	}) {
		w.start()
	}
}

func (w *world) isDrained(p *process) bool {
	lease := w.server.leases[w.leaseOf(p)]
	return lease != nil && lease.Annotations[leases.DrainAnnotation] != ""
}

// episode returns the longest time that a recovery took.
func episode(w *world) (longest time.Duration, err error) {
	w.slowWork = true
	if w.chance(0.3) {
		w.workload, w.limited = zipf(w.rng.Uint64(), 40), w.chance(0.5)
	}
	// Without mail, most members do not watch for it.
	mail := []int{0, 3}[w.rng.IntN(2)]
	size := 1 + w.rng.IntN(6)
	if w.chance(0.1) {
		size = 12 // so that most members have only the bulletin
	}
	for range rounds {
		spacing := []time.Duration{100 * time.Millisecond, time.Second, 4 * time.Second}[w.rng.IntN(3)]
		for range faultsInRound {
			for len(w.processes) < size {
				w.start(unlike)
			}
			f, p := faults[w.rng.IntN(len(faults))], w.processes[w.rng.IntN(len(w.processes))]
			w.note("fault: %s (%s)", f.name, p.Identity)
			f.inject(w, p)
			p.begin(w.rng.IntN(probes))
			for range min(w.rng.IntN(mail+1), len(w.processes)) {
				w.processes[w.rng.IntN(len(w.processes))].post()
			}
			w.run(w.upTo(spacing))
		}
		w.heal()
		took, err := w.runUntil(recoveryBound, func() bool {
			w.ensureWorker()
			return w.isCovered() && !slices.ContainsFunc(w.processes, func(p *process) bool { return p.stopping })
		})
		if errors.Is(err, errTimedOut) {
			err = fmt.Errorf("%w for %.3f of the ranges, %v after the last fault",
				errNoWorker, 1-w.worked().Fraction(), recoveryBound)
		}
		if err != nil {
			return 0, err
		}
		longest = max(longest, took)
	}
	w.server.releaseHeld(1)
	_, err = w.runUntil(recoveryBound+mailBound, func() bool {
		w.ensureWorker()
		return w.checkMail() == nil
	})
	if errors.Is(err, errTimedOut) {
		err = w.checkMail()
	}
	if err != nil || len(w.workload.points) > 0 {
		return longest, err
	}
	_, err = w.runUntil(recoveryBound, func() bool {
		w.ensureWorker()
		return w.isEven(slices.DeleteFunc(slices.Clone(w.processes), func(p *process) bool { return p.owned().IsEmpty() })...)
	})
	if errors.Is(err, errTimedOut) {
		err = fmt.Errorf("%w, %v after the recovery", errUneven, recoveryBound)
	}
	return longest, err
}

func TestFaults(t *testing.T) {
	if *traced {
		w := newWorld(*firstSeed)
		w.trace = func(line string) { fmt.Println(line) }
		if _, err := episode(w); err != nil {
			t.Error(err)
		}
		return
	}
	defer debug.SetGCPercent(debug.SetGCPercent(2000)) // The heap is tiny.
	episodes := uint64(max(1, *faultCount/(rounds*faultsInRound)))
	recoveries := make([]time.Duration, episodes)
	var next atomic.Uint64
	var letters atomic.Int64
	var workers sync.WaitGroup
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for i := next.Add(1) - 1; i < episodes && !t.Failed(); i = next.Add(1) - 1 {
				var err error
				w := newWorld(*firstSeed + i)
				recoveries[i], err = episode(w)
				letters.Add(int64(w.lettersDelivered))
				if err != nil && (*lookFor == "" || errors.Unwrap(err).Error() == *lookFor) {
					t.Errorf("%v\nreplay it with -run TestFaults -replay -seed %d", err, *firstSeed+i)
				}
			}
		})
	}
	if workers.Wait(); t.Failed() {
		return
	}
	slices.Sort(recoveries)
	t.Logf("%d faults and %d forwarded requests; an episode's longest recovery: median %v, worst %v",
		episodes*rounds*faultsInRound, letters.Load(), recoveries[episodes/2], recoveries[episodes-1])
}

func TestASeedReplays(t *testing.T) {
	var traces [2][]string
	for i := range traces {
		w := newWorld(*firstSeed)
		w.trace = func(line string) { traces[i] = append(traces[i], line) }
		if _, err := episode(w); err != nil {
			t.Fatal(err)
		}
	}
	if len(traces[0]) < rounds*faultsInRound || !slices.Equal(traces[0], traces[1]) {
		t.Errorf("two runs of one seed differ, with %d and %d lines", len(traces[0]), len(traces[1]))
	}
}
