package simulation

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type change = func(*process, *replica.Config)

// A recipe is a workload, and the way in which a group divides it.
type recipe struct {
	name     string
	workload func(seed uint64) *workload
	apply    change
}

var (
	byNamespace = recipe{"by namespace", func(uint64) *workload {
		return newWorkload(keyspace.FNV1a, "team-", 100, func(int) float64 { return 50 })
	}, func(p *process, config *replica.Config) {
		config.Key, config.Hash, config.CountsObjects = shard.Namespace, shard.FNV1a, true
		balancing()(p, config)
	}}
	byHash = recipe{"by hash", func(seed uint64) *workload { return even(seed, 4000) }, func(*process, *replica.Config) {}}
)

// eachRecipe runs a test on an empty world, with several seeds. The test starts pods through the function.
func eachRecipe(t *testing.T, test func(s scenario, pod func(i int, more ...change) *process), recipes ...recipe) {
	for _, r := range recipes {
		for seed := range seedCount(4) {
			t.Run(fmt.Sprintf("%s, seed %d", r.name, *firstSeed+seed), func(t *testing.T) {
				s := newScenario(t, *firstSeed+seed)
				s.workload = r.workload(*firstSeed + seed)
				test(s, func(i int, more ...change) *process {
					return s.startPod(fmt.Sprint("pod-", i), append(more, r.apply)...)
				})
				if s.violation != nil {
					t.Error(s.violation)
				}
			})
		}
	}
}

// part returns the fraction of the workload in some ranges.
func (s scenario) part(ranges shard.Set) float64 {
	return s.workload.of(ranges) / s.workload.of(shard.All())
}

func (s scenario) expectShortage(text string) {
	s.Helper()
	plan, _, _ := s.plan()
	reported := slices.ContainsFunc(s.processes, func(p *process) bool {
		return slices.ContainsFunc(p.events, func(e replica.Event) bool {
			return e.Reason == "NoRoom" && e.Warning && strings.Contains(e.Message, text)
		})
	})
	if !strings.Contains(plan.Shortage.String(), text) || !reported ||
		!plan.Shortage.Ranges.Equal(shard.All().Difference(s.worked())) {
		s.Errorf("%.3f has a worker, and the plan says %q; an Event says so: %v", s.part(s.worked()), plan.Shortage, reported)
	}
	for _, p := range s.processes {
		if p.Status().NoRoom == 0 || p.Status().NotReady != nil {
			s.Errorf("%s has the status %+v", p.Identity, p.Status())
		}
	}
}

func (s scenario) expectRoom(limit time.Duration) {
	s.Helper()
	s.within(limit, "a worker for everything", s.isCovered)
	s.run(2 * period)
	if plan, _, _ := s.plan(); !plan.Shortage.IsZero() || s.processes[0].Status().NoRoom != 0 {
		s.Errorf("the plan still says %q", plan.Shortage)
	}
}

func TestSurvivorsTakeWhatFitsAndKeepWorking(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		for i := range 4 {
			pod(i, holding(0.45))
		}
		s.run(2 * time.Minute)
		survivors := slices.Clone(s.processes[2:])
		kept := survivors[0].owned().Union(survivors[1].owned())
		for _, p := range s.others(survivors...) {
			p.kill()
		}
		if _, err := s.runUntil(5*time.Minute, func() bool { return !s.worked().Covers(kept) }); err == nil {
			s.Errorf("the survivors paused their own objects at %v", s.now)
		}
		if got := s.part(s.worked()); got < 0.78 || got > 0.9 {
			s.Errorf("two replicas that can hold 45%% each work on %.2f", got)
		}
		s.expectShortage("add replicas or memory")
		pod(0, holding(0.45))
		pod(1, holding(0.45))
		s.expectRoom(5 * time.Second)
		s.run(2 * time.Minute)
		s.expectBalance(1.2)
		if s.kills > 0 {
			s.Errorf("%d kills", s.kills)
		}
	}, byNamespace, byHash)
}

// Each of them is so near its limit that its death looks like a kill.
func TestReplicasThatWereLostWhileTightAreNotHeldBackInAShortage(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		for i := range 4 {
			pod(i, holding(0.3))
		}
		s.run(2 * time.Minute)
		s.processes[0].kill()
		s.processes[0].kill()
		s.run(5 * time.Minute)
		pod(0, holding(0.3))
		pod(1, holding(0.3))
		s.expectRoom(20 * time.Second)
	}, byNamespace, byHash)
}

func TestLimitThatFitsChangesNothing(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		p := pod(0, holding(1.02))
		s.within(leaseDuration+period, "everything", s.isCovered)
		s.run(10 * time.Minute)
		if gains := slices.DeleteFunc(p.events, func(e replica.Event) bool { return e.Reason == "Joined" }); len(gains) != 1 {
			s.Errorf("it took %v", gains)
		}
	}, byNamespace, byHash)
}

func TestNamespaceThatFitsNowhereIsNamedAndTakesNoOthersWithIt(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		giant := s.rng.IntN(100)
		point := s.workload.points[giant]
		limit := func(p *process, config *replica.Config) {
			holding(1)(p, config)
			p.limit = 4000
		}
		s.workload.secrets[giant] = 5000
		for i := range 3 {
			pod(i, limit)
		}
		others := shard.All().Difference(shard.NewSet(shard.Range{First: point, Last: point}))
		s.within(leaseDuration+20*time.Second, "all others", func() bool { return s.worked().Equal(others) })
		s.run(30 * time.Second)
		for range 20 {
			s.expectShortage(fmt.Sprintf("the namespace key-%d;", giant))
			s.run(37 * time.Second)
			s.within(2*time.Second, "all others", func() bool { return s.worked().Equal(others) })
		}

		// It now fits in a replica that has nothing else, and so in one that is added.
		s.workload.secrets[giant] = 2500
		s.run(10 * time.Minute)
		pod(3, limit)
		s.expectRoom(5 * time.Second)
		s.run(10 * time.Minute)
		if s.kills > 0 || !s.isCovered() {
			s.Errorf("%d kills, and %v has a worker", s.kills, s.worked())
		}
	}, byNamespace)
}

func TestReplicaWhoseObjectsGrowGivesSomeUp(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		p := pod(0, holding(1.5))
		s.run(time.Minute)
		grow := func(to float64) {
			for i, load := range s.workload.loads {
				s.workload.secrets[i], p.loaded[i] = to*load, min(p.loaded[i], (1+to)*load)
			}
			p.fill()
		}
		grow(2) // A first reconcile starts an informer of Secrets, say.
		s.run(time.Minute)
		if got := s.part(s.worked()); s.kills > 0 || got < 0.42 || got > 0.58 {
			s.Errorf("it has room for half; it works on %.2f, after %d kills", got, s.kills)
		}
		s.expectShortage("add replicas or memory")
		grow(0)
		s.expectRoom(5 * time.Second)
	}, byNamespace, byHash)
}

func TestKilledReplicaIsNotGivenTheSameAgain(t *testing.T) {
	skipIfShort(t)
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		for i := range 4 {
			// The first has half as much memory again that Go does not know of, and so is killed on a third of the objects.
			pod(i, holding(0.4), func(p *process, _ *replica.Config) { p.hidden = float64(1-min(i, 1)) * 0.7 })
		}
		s.run(2 * time.Minute)
		s.processes[3].stop()
		s.run(3 * time.Minute)
		kills := s.kills
		s.run(time.Hour)
		if kills == 0 || kills > 2 || s.kills != kills || !s.isCovered() {
			s.Errorf("%d kills at first and %d in all, and %.2f has a worker", kills, s.kills, s.part(s.worked()))
		}
	}, byNamespace, byHash)
}

// It is first killed while it syncs, before its group has a plan.
func TestLoneReplicaLearnsFromEachKill(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		pod(0, holding(0.8), func(p *process, _ *replica.Config) { p.hidden = 0.7 })
		s.run(10 * time.Minute)
		// One kill may have had any cause, so in a shortage it takes a second.
		if s.kills != 2 || s.part(s.worked()) < 0.25 {
			s.Errorf("%d kills, and %.2f has a worker", s.kills, s.part(s.worked()))
		}
	}, byNamespace, byHash)
}

func TestCrashesBeforeAnyShareAreNoKills(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		for range 4 {
			p := pod(0, holding(1.1))
			s.run(leaseDuration / 3)
			p.kill()
		}
		pod(0, holding(1.1))
		s.expectRoom(leaseDuration + 5*time.Second)
	}, byNamespace, byHash)
}

func TestReplicaThatCrashedIsUsedWhenOthersAreFull(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		pod(0, holding(0.45))
		pod(1, holding(0.45))
		pod(2)
		for range 5 {
			s.run(time.Minute)
			s.processes[2].kill()
			s.run(30 * time.Second)
			pod(2)
			s.expectRoom(5 * time.Second)
		}
	}, byNamespace, byHash)
}

func TestProcessThatIsFullWithNoShareTakesItAllTheSame(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		pod(0, holding(10), func(p *process, _ *replica.Config) { p.whole = 0.66 })
		s.expectRoom(leaseDuration + 5*time.Second)
	}, byNamespace, byHash)
}

func TestMaxShare(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		bound := func(_ *process, config *replica.Config) { config.MaxShare = 0.3 }
		for i := range 4 {
			pod(i, bound)
		}
		s.expectRoom(leaseDuration + 2*period)
		s.run(time.Minute)
		s.processes[0].stop()
		s.run(time.Minute)
		plans := s.server.planWrites
		s.run(5 * time.Minute)
		s.expectShortage("add replicas or memory")
		for _, p := range s.processes {
			if got := p.mostLoad / s.workload.of(shard.All()); got > 0.32 || s.part(p.owned()) < 0.27 {
				s.Errorf("%s has %.3f, and has had %.3f", p.Identity, s.part(p.owned()), got)
			}
		}
		if s.server.planWrites != plans {
			s.Errorf("%d plans at rest", s.server.planWrites-plans)
		}
		pod(4)
		s.expectRoom(period)
	}, byNamespace, byHash)
}

func TestMaxShareHoldsForALoneReplicaAndWhenTheLoadShifts(t *testing.T) {
	byName := recipe{"by name", byHash.workload, balancing()}
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		p := pod(0, func(_ *process, config *replica.Config) { config.MaxShare = 0.3 })
		for range 2 {
			s.run(3 * time.Minute)
			s.expectShortage("add replicas or memory")
			if got := s.part(p.owned()); got < 0.2 || got > 0.4 {
				s.Errorf("it has %.2f", got)
			}
			if p.Key == shard.Namespace { // Elsewhere it has no count of the rest, and takes that to be like its own.
				s.workload.each(p.owned(), func(i int) { s.workload.loads[i] *= 3 })
			}
		}
	}, byNamespace, byName)
}

func TestLostLeaseIsNoKill(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		p := pod(0, holding(0.6))
		pod(1, holding(0.6))
		for range 3 {
			s.run(2 * time.Minute)
			p.setNetwork(cutOff, 0)
			s.run(3 * leaseDuration)
			p.setNetwork(sound, 0)
			s.expectRoom(leaseDuration)
		}
	}, byNamespace, byHash)
}

func TestStuckWorkDoesNotKeepAReplicaFromShedding(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		p := pod(0, holding(1.1))
		s.run(time.Minute)
		p.admitter.Begin(s.Context(), s.workload.points[len(s.workload.points)-1])
		for i, load := range s.workload.loads {
			s.workload.secrets[i] = load / 2
		}
		p.fill()
		s.run(time.Minute)
		pod(1)
		s.within(leaseDuration, "all but one slot", func() bool { return s.part(s.worked()) > 0.98 })
	}, byHash)
}

// expectNoneHeld fails if one of the processes has cached more than so many shares of a group of n.
func (s scenario) expectNoneHeld(shares float64, n int, among []*process) {
	s.Helper()
	for _, p := range among {
		if got := p.mostLoad / s.workload.of(shard.All()) * float64(n); got > shares {
			s.Errorf("%s has held %.2f shares", p.Identity, got)
		}
	}
}

func TestNewGroupIsEvenAndSyncedWhenItsWaitEnds(t *testing.T) {
	eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
		for i := range 16 {
			pod(i, func(p *process, _ *replica.Config) { p.callTime[replica.WaitForSync] = 3 * time.Second })
			s.run(s.upTo(time.Second))
		}
		s.within(leaseDuration+time.Second-s.now, "everything", s.isCovered)
		s.expectBalance(1.3)
		s.run(time.Minute)
		s.expectNoneHeld(1.3, 16, s.processes)
	}, byNamespace, byHash)
}

func TestGroupThatRestartsLoadsNobodyWithTwiceItsShare(t *testing.T) {
	ends := map[string]func(*process){"stop": (*process).stop, "crash": (*process).kill}
	for name, end := range ends {
		for _, down := range []time.Duration{time.Second, 5 * time.Second, time.Minute} {
			t.Run(fmt.Sprint(name, " for ", down), func(t *testing.T) {
				eachRecipe(t, func(s scenario, pod func(int, ...change) *process) {
					var all []*process
					for i := range 8 {
						all = append(all, pod(i))
					}
					s.run(2 * time.Minute)
					for i, p := range slices.Clone(all) {
						at := s.upTo(9 * time.Second)
						s.after(at, func() { end(p) })
						s.after(at+down, func() { all = append(all, pod(i)) })
					}
					s.run(down + 10*time.Second)
					s.within(2*leaseDuration, "everything", s.isCovered)
					s.run(2 * time.Minute)
					s.expectNoneHeld(2, 8, all)
					s.expectBalance(1.2)
				}, byNamespace, byHash)
			})
		}
	}
}

func TestScalingDownLeavesNoGap(t *testing.T) {
	eachSeed(t, 8, func(s scenario) {
		for _, p := range s.processes[1:] {
			p.stop()
		}
		uncovered := 0
		for range 150 {
			if s.run(100 * time.Millisecond); !s.isCovered() {
				uncovered++
			}
		}
		if s.settle(0, s.processes[0]); uncovered > 10 || len(s.processes) != 1 {
			s.Errorf("there was a gap in %d tenths of a second, and %d replicas are left", uncovered, len(s.processes))
		}
	})
}
