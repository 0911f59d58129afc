package simulation

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// scenario is a world in a test.
type scenario struct {
	*testing.T
	*world
}

func newScenario(t *testing.T, seed uint64) scenario {
	t.Parallel()
	s := scenario{t, newWorld(seed)}
	if *traced {
		s.trace = func(line string) { fmt.Println(line) }
	}
	return s
}

// seedCount returns how many of a test's seeds to run.
func seedCount(all int) uint64 {
	if testing.Short() {
		return 1
	}
	return uint64(max(1, all))
}

// skipIfShort is for a test that simulates hours, or a thousand replicas.
func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes several seconds")
	}
}

// eachSeed runs a test on a settled group of n, with several seeds.
func eachSeed(t *testing.T, n int, test func(scenario), changes ...func(*process, *replica.Config)) {
	for seed := range seedCount(40 / (n + 4)) {
		t.Run(fmt.Sprintf("%d replicas, seed %d", n, *firstSeed+seed), func(t *testing.T) {
			s := newScenario(t, *firstSeed+seed)
			for range n {
				s.start(changes...)
			}
			s.settle(leaseDuration+10*time.Second, s.processes...)
			s.run(5 * leaseDuration)
			test(s)
			if s.violation != nil {
				t.Error(s.violation)
			}
		})
	}
}

func (s scenario) within(limit time.Duration, what string, holds func() bool) {
	s.Helper()
	if _, err := s.runUntil(limit, holds); err != nil {
		s.Fatalf("waiting %v for %s: %v", limit, what, err)
	}
}

func (s scenario) settle(limit time.Duration, among ...*process) {
	s.Helper()
	among = slices.Clone(among)
	s.within(limit, fmt.Sprint("even shares among ", len(among)), func() bool { return s.isEven(among...) })
}

// moved returns how often the average object changes owners during a step.
func (s scenario) moved(step func()) float64 {
	before := s.gained
	step()
	return s.gained - before
}

func (s scenario) others(p ...*process) []*process {
	return slices.DeleteFunc(slices.Clone(s.processes), func(other *process) bool { return slices.Contains(p, other) })
}

// leaseOf returns the name of a process's Lease.
func (w *world) leaseOf(p *process) string {
	for _, name := range w.server.names() {
		if member, _ := leases.Read[leases.Member](w.server.leases[name]); member.Identity == p.Identity {
			return name
		}
	}
	return ""
}

// reasonOf returns what a process's Lease says of why it cannot work.
func (s scenario) reasonOf(p *process) string {
	member, _ := leases.Read[leases.Member](s.server.leases[s.leaseOf(p)])
	return member.Reason
}

func doing(duties ...string) func(*process, *replica.Config) {
	return func(p *process, _ *replica.Config) { p.duties = duties }
}

func sickWith(s sickness) func(*process, *replica.Config) {
	return func(p *process, _ *replica.Config) { p.sickness = s }
}

func TestCostAtRestIsLinear(t *testing.T) {
	for _, n := range []int{2, 9, 200} {
		eachSeed(t, n, func(s scenario) {
			before := s.server
			busiest := 0
			for range 10 * period / (100 * time.Millisecond) {
				renewals := s.server.renewals
				s.run(100 * time.Millisecond)
				busiest = max(busiest, s.server.renewals-renewals)
			}
			renewals, delivered := s.server.renewals-before.renewals, s.server.delivered-before.delivered
			if renewals > 10*n+3 || delivered > 5*renewals || s.server.planWrites != before.planWrites || busiest > 4+n/8 {
				s.Errorf("%d renewals, %d within 100 ms; %d events; %d plans",
					renewals, busiest, delivered, s.server.planWrites-before.planWrites)
			}
		})
	}
}

func TestTakeoverTakesOneLease(t *testing.T) {
	for _, n := range []int{2, 12} {
		eachSeed(t, n, func(s scenario) {
			for _, victim := range []func() *process{s.planner, func() *process { return s.others(s.planner())[0] }} {
				victim().kill()
				s.settle(leaseDuration+time.Second, s.processes...)
				s.start()
				s.settle(time.Second, s.processes...)
			}
		})
	}
}

// The old planner's last bulletin may be stored after the new members' Leases, and yet know nothing of them.
func TestGroupThatIsReplacedAllAtOnceNeedsNoTakeover(t *testing.T) {
	for _, n := range []int{1, 2, 3} {
		eachSeed(t, n, func(s scenario) {
			for range 30 {
				for _, p := range slices.Clone(s.processes) {
					p.stop()
				}
				s.run(s.upTo(20 * time.Millisecond))
				var successors []*process
				for range n {
					successors = append(successors, s.start())
				}
				s.settle(2*period, successors...)
				s.run(5 * leaseDuration)
			}
		})
	}
}

func TestGroupOutlivesAllWhoWatchIt(t *testing.T) {
	eachSeed(t, 30, func(s scenario) {
		for _, p := range slices.Clone(s.processes) {
			if len(p.watches()) > 1 {
				p.kill()
			}
		}
		if len(s.processes) != 27 {
			s.Fatalf("%d watched the group", 30-len(s.processes))
		}
		s.settle(leaseDuration+12*period, s.processes...)
	})
}

func TestAnotherPlansWhenThePlannersWatchTrickles(t *testing.T) {
	eachSeed(t, 5, func(s scenario) {
		slow := s.planner()
		slow.setNetwork(sound, 5*leaseDuration)
		fresh := s.start()
		s.within(8*period, "a share for the newcomer", func() bool { return !fresh.owned().IsEmpty() })
		s.settle(3*leaseDuration, s.others(slow)...)
	})
}

func TestOneLostAnswerOfASlowServerCostsNothing(t *testing.T) {
	eachSeed(t, 3, func(s scenario) {
		p := s.others(s.planner())[0]
		p.fixedLatency, p.loseAnswers = 1200*time.Millisecond, 1
		s.run(2 * leaseDuration)
		if p.loseAnswers != 0 || p.sessionsRun != 1 {
			s.Errorf("it has had %d Leases", p.sessionsRun)
		}
	})
}

func TestRollingUpdateMovesEachObjectAboutOnce(t *testing.T) {
	for _, n := range []int{1, 2, 3, 8} {
		eachSeed(t, n, func(s scenario) {
			moves := s.moved(func() {
				for _, old := range slices.Clone(s.processes) {
					fresh := s.start()
					s.within(time.Second, "readiness", func() bool { return fresh.Status().NotReady == nil })
					s.run(time.Second + s.upTo(5*time.Second))
					old.stop()
					s.within(2*time.Second, "an exit", func() bool { return old.ended })
				}
				s.settle(time.Second, s.processes...)
			})
			if moves > 1.25 {
				s.Errorf("each object moved %.2f times", moves)
			}
			s.start() // A real increase waits for one Lease duration at most.
			s.settle(leaseDuration+2*period, s.processes...)
		})
	}
}

func TestSharesComeBackAfterAnOutage(t *testing.T) {
	for _, gap := range []time.Duration{3 * time.Second, 2 * leaseDuration} {
		eachSeed(t, 6, func(s scenario) {
			had := map[*process]shard.Set{}
			for _, p := range s.processes {
				had[p], p.mostCached = p.owned(), 0
				p.setNetwork(cutOff, 0)
			}
			s.run(3 * leaseDuration)
			for _, i := range s.rng.Perm(len(s.processes)) {
				s.processes[i].setNetwork(sound, 0)
				s.run(gap)
			}
			s.settle(leaseDuration, s.processes...)
			for p, share := range had {
				// One that is alone for longer than a Lease must take everything.
				if !p.owned().Equal(share) || gap < leaseDuration && p.mostCached > 1.1*share.Fraction() {
					s.Errorf("%s had %v, has %v, and cached up to %.2f", p.Identity, share, p.owned(), p.mostCached)
				}
			}
		})
	}
}

func TestSickReplicaGivesItsShareUp(t *testing.T) {
	eachSeed(t, 5, func(s scenario) {
		sick := s.processes[s.rng.IntN(5)]
		had := sick.owned()
		sick.sickness = failsCheck
		s.settle(leaseDuration/3+3*period, s.others(sick)...)
		if s.reasonOf(sick) != errSick.Error() || !errors.Is(sick.Status().NotReady, errSick) {
			s.Errorf("its Lease says %q, and its readiness %v", s.reasonOf(sick), sick.Status().NotReady)
		}
		sick.sickness = well
		s.settle(leaseDuration+3*period, s.processes...)
		if !sick.owned().Equal(had) {
			s.Errorf("it had %v, and has %v", had, sick.owned())
		}
	})
}

func TestSickNewcomerDisturbsLittle(t *testing.T) {
	// The limit is on the seconds that the average object has no worker, in a quarter of an hour.
	for sickness, limit := range map[sickness]float64{
		failsCheck: 0, neverSyncs: 0, failsCatchUp: 6 * (leaseDuration + period).Seconds() / 4,
	} {
		eachSeed(t, 3, func(s scenario) {
			s.start(sickWith(sickness))
			var unowned, shown float64
			for range 900 {
				s.run(time.Second)
				unowned += 1 - s.worked().Fraction()
				shown += s.processes[0].Status().Unowned
			}
			if unowned > limit || shown < 0.9*unowned {
				s.Errorf("sickness %d: %.1f s without a worker, of which the metric showed %.1f", sickness, unowned, shown)
			}
		})
	}
}

func TestEachReasonForBeingUnableIsReportedOnce(t *testing.T) {
	eachSeed(t, 3, func(s scenario) {
		sick := s.start(sickWith(failsTwoChecks))
		s.run(2 * time.Minute)
		reports := slices.DeleteFunc(sick.events, func(e replica.Event) bool { return e.Reason != "Unable" })
		if len(reports) != 2 {
			s.Errorf("two reasons were reported as %v", reports)
		}
	})
}

func TestWaitNamesTheReplicaThatHoldsItUp(t *testing.T) {
	eachSeed(t, 3, func(s scenario) {
		slow := s.others(s.planner())[0]
		slow.pausedUntil = s.now + 6*time.Second
		joiner := s.start()
		s.settle(leaseDuration, s.processes...)
		waits := slices.DeleteFunc(joiner.events, func(e replica.Event) bool { return e.Reason != "Waiting" })
		if len(waits) == 0 || len(waits) > 2 || !strings.HasSuffix(waits[len(waits)-1].Message, " from "+slow.Identity) {
			s.Errorf("a wait for %s was reported as %v", slow.Identity, waits)
		}
	})
}

func TestNothingMovesWhenAllAreSick(t *testing.T) {
	eachSeed(t, 5, func(s scenario) {
		had := map[*process]shard.Set{}
		for _, p := range s.processes {
			had[p], p.sickness = p.owned(), failsCheck
		}
		s.run(2 * period) // They notice one after the other.
		plans := s.server.planWrites
		s.run(10 * leaseDuration)
		if s.server.planWrites != plans || s.processes[0].Status().Unowned != 1 {
			s.Errorf("%d plans; %v is shown as unowned", s.server.planWrites-plans, s.processes[0].Status().Unowned)
		}
		for _, p := range s.processes {
			p.sickness = well
			s.run(time.Second)
		}
		s.settle(2*leaseDuration, s.processes...)
		for p, share := range had {
			if !p.owned().Equal(share) || p.mostCached > 0.45 {
				s.Errorf("%s had %v, has %v, and cached up to %.2f", p.Identity, share, p.owned(), p.mostCached)
			}
		}
	})
}

func TestCrashLoopIsHeldBack(t *testing.T) {
	for _, backOff := range []time.Duration{time.Second, 40 * time.Second} {
		eachSeed(t, 3, func(s scenario) {
			lives := 0
			for range 20 {
				p := s.start(named("looping"))
				s.run(5 * time.Second)
				if !p.owned().IsEmpty() {
					lives++
				}
				p.kill()
				s.run(backOff)
			}
			if lives > 2 {
				s.Errorf("%d of 20 starts took a share", lives)
			}
			s.start(named("looping"))
			s.settle(21*leaseDuration, s.processes...)
		})
	}
}

func TestDutiesChangeByRollingUpdate(t *testing.T) {
	eachSeed(t, 3, func(s scenario) {
		update := func(duties []string, check func(fresh *process)) {
			for _, old := range slices.Clone(s.processes) {
				fresh := s.start(doing(duties...))
				s.within(time.Second, "readiness", func() bool { return fresh.Status().NotReady == nil })
				s.run(s.upTo(2 * leaseDuration))
				check(fresh)
				old.stop()
				s.within(leaseDuration, "an exit", func() bool { return old.ended })
			}
			s.settle(leaseDuration+2*period, s.processes...)
		}
		update([]string{"a", "b"}, func(fresh *process) {
			if fresh.mostCached > 0.4 {
				s.Errorf("%s has cached %.2f", fresh.Identity, fresh.mostCached)
			}
		})
		update([]string{"b"}, func(fresh *process) {
			if !fresh.owned().IsEmpty() {
				s.Errorf("%s lacks a controller that others run, and has a share", fresh.Identity)
			}
		})
		refused := s.start(doing("c"))
		s.within(time.Second, "a refusal", func() bool { return refused.ended })
		if !errors.Is(refused.exit, replica.ErrIncompatible) ||
			!strings.Contains(refused.exit.Error(), "it does not work on b") {
			s.Errorf("it ended with %v", refused.exit)
		}
	}, doing("a"))
}

func TestAddedControllerGetsEveryObjectIfTheUpdateStalls(t *testing.T) {
	eachSeed(t, 3, func(s scenario) {
		s.settle(5*leaseDuration, s.start(doing("a", "b")))
	}, doing("a"))
}

// A Create that its sender gave up on arrives after the Lease has been deleted, while that replica is cut off.
func TestLateCreateHidesNoClaim(t *testing.T) {
	eachSeed(t, 1, func(s scenario) {
		p := s.start(func(p *process, _ *replica.Config) { p.holdRequests = 1 })
		s.settle(leaseDuration, s.processes...)
		s.run(2 * period)
		p.setNetwork(cutOff, 0)
		s.server.remove(s.leaseOf(p))
		s.server.releaseHeld(1)
		s.settle(2*leaseDuration, s.others(p)...)
	})
}

func TestControllerThatStartsEverywhereMovesNothing(t *testing.T) {
	eachSeed(t, 4, func(s scenario) {
		moves := s.moved(func() {
			for _, p := range s.processes {
				p.duties = []string{"a", "b"}
				s.run(3 * time.Second)
			}
			s.run(2 * leaseDuration)
		})
		if moves != 0 {
			s.Errorf("each object moved %.2f times", moves)
		}
	}, doing("a"))
}

func TestWorkIsNotStuckForHavingBeenPaused(t *testing.T) {
	eachSeed(t, 2, func(s scenario) {
		p := s.processes[0]
		ctx, done, _ := p.admitter.Begin(s.Context(), p.owned().Ranges()[0].First)
		p.setNetwork(cutOff, 0)
		s.within(leaseDuration, "a cancellation", func() bool { return ctx.Err() != nil && p.owned().IsEmpty() })
		s.run(time.Second)
		p.pausedUntil = s.now + 2*leaseDuration
		p.setNetwork(sound, 0)
		s.run(2*leaseDuration + time.Second)
		done()
		s.settle(3*leaseDuration, p, s.others(p)[0])
	})
}

func TestFirstWaitCanBeSkipped(t *testing.T) {
	s := newScenario(t, *firstSeed)
	s.settle(time.Second, s.start(func(_ *process, config *replica.Config) { config.SkipFirstWait = true }))
}

func TestAThousandReplicas(t *testing.T) {
	skipIfShort(t)
	eachSeed(t, 1000, func(s scenario) {
		s.planner().kill()
		s.processes[500].stop()
		s.run(time.Second)
		s.start()
		s.within(leaseDuration+10*time.Second, "999 replicas", func() bool { return len(s.processes) == 999 })
		s.settle(leaseDuration+15*time.Second, s.processes...)
	}, func(_ *process, config *replica.Config) { config.RenewPeriod = 3 * time.Second })
}

// The Leases are as release 0.1.0 wrote them.
func TestNewcomerWaitsBesideTheFirstRelease(t *testing.T) {
	s := newScenario(t, *firstSeed)
	everything, duration := leases.Ranges{Set: shard.All()}, metav1.Duration{Duration: leaseDuration}
	old := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "g.old"}}
	plan := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: leases.PlanName(group)}}
	leases.Write(old, group, leases.Member{
		Identity: "old", Key: shard.NamespacedName, Hash: shard.XXH64, Duration: duration, Claims: everything,
	})
	leases.Write(plan, group,
		leases.Plan{Members: map[string]leases.Share{"g.old": {Slots: everything, Duration: duration}}})
	plan, old = s.server.store(plan), s.server.store(old)
	newcomers := []*process{s.start(), s.start()}
	for range 10 * leaseDuration / period {
		s.server.store(old)
		s.run(period)
	}
	for _, p := range newcomers {
		record, _ := leases.Read[leases.Member](s.server.leases[s.leaseOf(p)])
		if p.ended || p.mostCached > 0 || record.State != leases.Leaving ||
			!strings.Contains(record.Reason, `"old" is of release 0.1.0`) {
			t.Errorf("%s: ended %v, cached %v, and says %+v", p.Identity, p.ended, p.mostCached, record)
		}
	}
	if s.server.leases[plan.Name] != plan {
		t.Error("the old replica's plan was changed")
	}
	s.settle(leaseDuration+3*period, newcomers...)
	s.within(period, "the old Lease's deletion", func() bool { return s.server.leases[old.Name] == nil })
}

func TestWorkThatOutlastsALostLeaseEndsItsReplica(t *testing.T) {
	eachSeed(t, 2, func(s scenario) {
		p := s.processes[0]
		p.admitter.Begin(s.Context(), p.owned().Ranges()[0].First)
		p.setNetwork(cutOff, 0)
		s.within(defaults.RenewDeadline+leaseDuration+2*period, "an exit", func() bool { return p.ended })
		if !errors.Is(p.exit, replica.ErrStuck) {
			s.Errorf("it ended with %v", p.exit)
		}
		s.settle(leaseDuration+period, s.processes...)
	})
}

func TestLongWorkDelaysOnlyItsOwnPoint(t *testing.T) {
	for _, cause := range []func(*process){(*process).stop, func(p *process) { p.sickness = failsCheck }} {
		eachSeed(t, 2, func(s scenario) {
			p, heir := s.processes[0], s.processes[1]
			point := p.owned().Ranges()[0].First + 1
			_, done, _ := p.admitter.Begin(s.Context(), point)
			cause(p)
			others := shard.All().Difference(shard.NewSet(shard.Range{First: point, Last: point}))
			s.within(leaseDuration, "the other points to move", func() bool { return heir.owned().Equal(others) })
			s.run(10 * leaseDuration)
			if p.ended || p.sessionsRun != 1 || !heir.owned().Equal(others) {
				s.Errorf("ended %v with %v, after %d Leases; the heir owns %v", p.ended, p.exit, p.sessionsRun, heir.owned())
			}
			done()
			s.settle(period, heir)
		})
	}
}

// Leader election waits half of RenewDeadline for each answer.
func TestAnswersThatLeaderElectionWouldWaitForCostNothing(t *testing.T) {
	eachSeed(t, 3, func(s scenario) {
		for _, p := range s.processes {
			p.fixedLatency = time.Second
		}
		s.run(2 * period)
		for _, p := range s.processes {
			p.fixedLatency = 2200 * time.Millisecond
		}
		s.run(10 * leaseDuration)
		for _, p := range s.processes {
			if p.sessionsRun != 1 || p.owned().IsEmpty() {
				s.Errorf("%s has had %d Leases, and owns %v", p.Identity, p.sessionsRun, p.owned())
			}
		}
	})
}

func TestScopeChangesByRollingUpdate(t *testing.T) {
	selecting := func(tier string) func(*process, *replica.Config) {
		return func(p *process, _ *replica.Config) { p.scopes = map[string]string{leases.Digest("a"): tier} }
	}
	eachSeed(t, 3, func(s scenario) {
		olds := slices.Clone(s.processes)
		for i, old := range olds {
			fresh := s.start(doing("a"), selecting("silver"))
			s.within(time.Second, "readiness", func() bool { return fresh.Status().NotReady == nil })
			s.run(2 * leaseDuration)
			plan, _, _ := s.plan()
			why := plan.Members[s.leaseOf(fresh)].Standby
			if !s.isEven(olds[i:]...) || !strings.Contains(why, "selects other a") {
				s.Fatalf("beside %d old replicas, a new one owns %v; %s", len(olds)-i, fresh.owned(), why)
			}
			old.stop()
			s.within(2*time.Second, "an exit", func() bool { return old.ended })
		}
		s.settle(leaseDuration+2*period, s.processes...)
	}, doing("a"), selecting("gold"))
}

func TestPlanStaysSmallWhenANewcomerHasManyMoreControllers(t *testing.T) {
	s := newScenario(t, *firstSeed)
	for range 200 {
		s.start(doing("a"))
	}
	s.settle(2*leaseDuration, s.processes...)
	duties := []string{"a"}
	for i := range 150 {
		duties = append(duties, fmt.Sprintf("kind%03d.%s.example.com", i, strings.Repeat("provider", 10)))
	}
	s.settle(5*leaseDuration, s.start(doing(duties...)))
}
