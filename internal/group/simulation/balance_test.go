package simulation

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// workload is the load of each key, in order of their points.
type workload struct {
	points []uint64
	loads  []float64
	// secrets is memory that a key takes beyond its load, by its index.
	secrets map[int]float64
	// noise is the most by which one measurement of a key is off.
	noise float64
	// moved adds up the loads that have changed hands.
	moved float64
}

func newWorkload(hash keyspace.Hash, prefix string, keys int, loadOf func(i int) float64) *workload {
	byPoint := map[uint64]float64{}
	for i := range keys {
		byPoint[hash.Sum(fmt.Sprint(prefix, i))] = loadOf(i)
	}
	l := &workload{points: slices.Sorted(maps.Keys(byPoint)), secrets: map[int]float64{}}
	for _, point := range l.points {
		l.loads = append(l.loads, byPoint[point])
	}
	return l
}

func (l *workload) each(set shard.Set, visit func(i int)) {
	for _, r := range set.Ranges() {
		for i, _ := slices.BinarySearch(l.points, r.First); i < len(l.points) && l.points[i] <= r.Last; i++ {
			visit(i)
		}
	}
}

func (l *workload) of(set shard.Set) (sum float64) {
	l.each(set, func(i int) { sum += l.loads[i] })
	return sum
}

// balancing makes a process measure the world's workload, as the real coordinator does its own.
func balancing(changes ...func(*leases.Balance)) func(*process, *replica.Config) {
	return func(p *process, config *replica.Config) {
		p.balance = &leases.Balance{Weight: 1}
		for _, change := range changes {
			change(p.balance)
		}
		var meter load.Meter
		var measure func()
		measure = func() {
			sample, owned, l := load.Sample{Load: map[uint64]float64{}}, p.owned(), p.workload
			l.each(owned, func(i int) { sample.Load[l.points[i]] = l.loads[i] * (1 + l.noise*(2*p.rng.Float64()-1)) })
			next := *p.balance
			next.Load, _ = meter.Observe(sample, owned)
			p.balance = &next
			p.whenAwake(config.LeaseDuration/load.SamplesInLease, measure)
		}
		p.whenAwake(p.upTo(period), measure)
	}
}

func weighing(weight float64) func(*leases.Balance) {
	return func(b *leases.Balance) { b.Weight = weight }
}

func inPool(pool string) func(*leases.Balance) { return func(b *leases.Balance) { b.Pool = pool } }

func pinning(pool string, wait bool, points ...uint64) func(*leases.Balance) {
	var ranges []shard.Range
	for _, point := range points {
		ranges = append(ranges, shard.Range{First: point, Last: point})
	}
	return func(b *leases.Balance) {
		b.Pins = append(b.Pins, leases.Pin{Pool: pool, Points: leases.Ranges{Set: shard.NewSet(ranges...)}, Wait: wait})
	}
}

func zipf(seed uint64, keys int) *workload {
	return newWorkload(keyspace.XXH64, fmt.Sprint("s", seed, "-"), keys, func(i int) float64 { return 1e4 / float64(i+1) })
}

func even(seed uint64, keys int) *workload {
	return newWorkload(keyspace.XXH64, fmt.Sprint("s", seed, "-"), keys, func(int) float64 { return 10 })
}

// eachLoad runs a test on a group of n that has had two minutes to balance, with several seeds.
func eachLoad(
	t *testing.T, n int, of func(seed uint64) *workload, test func(scenario), changes ...func(*leases.Balance),
) {
	for seed := range seedCount(60 / (n + 7)) {
		t.Run(fmt.Sprintf("%d replicas, seed %d", n, *firstSeed+seed), func(t *testing.T) {
			s := newScenario(t, *firstSeed+seed)
			s.workload = of(*firstSeed + seed)
			for range n {
				s.start(balancing(changes...))
			}
			s.run(2 * time.Minute)
			test(s)
			if s.violation != nil {
				t.Error(s.violation)
			}
		})
	}
}

// imbalance returns the largest load, in times the least that it could be with whole keys.
func (s scenario) imbalance() float64 {
	if !s.isCovered() {
		return math.Inf(1)
	}
	largest := 0.0
	for _, p := range s.processes {
		largest = max(largest, s.workload.of(p.owned()))
	}
	return largest / max(s.workload.of(shard.All())/float64(len(s.processes)), slices.Max(s.workload.loads))
}

func (s scenario) expectBalance(limit float64) {
	s.Helper()
	if got := s.imbalance(); got > limit {
		s.Errorf("at %v the largest load is %.3f times the best", s.now, got)
	}
}

// loadMoved returns the part of the load that changes hands during a step.
func (s scenario) loadMoved(step func()) float64 {
	s.workload.moved = 0
	step()
	return s.workload.moved / s.workload.of(shard.All())
}

func (s scenario) plan() (plan leases.Plan, format string, size int) {
	lease := s.server.leases[leases.PlanName(group)]
	plan, _ = leases.Read[leases.Plan](lease)
	return plan, lease.Annotations["kubeshard.io/format"], len(leases.Fingerprint(lease))
}

func TestZipfSizes(t *testing.T) {
	for _, n := range []int{3, 5, 8, 30} {
		eachLoad(t, n, func(seed uint64) *workload { return zipf(seed, 200) }, func(s scenario) {
			s.expectBalance(1.15)
			hottest := s.workload.points[slices.Index(s.workload.loads, 1e4)]
			for _, p := range s.processes {
				if got := s.workload.of(p.owned()); n >= 8 && p.owned().Contains(hottest) && got != 1e4 {
					s.Errorf("the hottest key shares a replica with a load of %.0f", got-1e4)
				}
			}
		})
	}
}

func TestSimilarNamesUnderFNV1a(t *testing.T) {
	eachLoad(t, 3, func(uint64) *workload {
		return newWorkload(keyspace.FNV1a, "ns-", 100, func(int) float64 { return 1 })
	}, func(s scenario) {
		s.expectBalance(38.0 / (100.0 / 3))
	})
}

func TestHotSpotIsFollowed(t *testing.T) {
	eachLoad(t, 8, func(seed uint64) *workload { return zipf(seed, 200) }, func(s scenario) {
		for range 4 {
			// Five neighbours get a fifth of the load, and so are likely to be on one replica.
			spot := s.workload.loads[s.rng.IntN(195):][:5]
			before := slices.Clone(spot)
			for i := range spot {
				spot[i] += 3000
			}
			s.run(time.Minute)
			s.expectBalance(1.15)
			copy(spot, before)
		}
	})
}

// Noise can hide a real imbalance for some minutes, so now and then one is corrected late. The limit is on the mean.
func TestSteadyOrNoisyLoadMovesNothing(t *testing.T) {
	skipIfShort(t)
	const seeds = 10
	for noise, limit := range map[float64]float64{0: 0, 0.2: 0.01} {
		var moved []float64
		for seed := range uint64(seeds) {
			s := scenario{t, newWorld(*firstSeed + seed)}
			s.workload = zipf(*firstSeed+seed, 200)
			s.workload.noise = noise
			for range 4 + 4*(seed%2) {
				s.start(balancing())
			}
			s.run(2 * time.Minute)
			moved = append(moved, s.loadMoved(func() { s.run(10 * time.Minute) }))
		}
		mean := 0.0
		for _, part := range moved {
			mean += part / seeds
		}
		if mean > limit {
			t.Errorf("with a noise of %v, these parts of the load moved: %.3f", noise, moved)
		}
	}
}

// Some replicas must have one key more than the rest, and passing that key around would relieve nobody.
func TestKeysThatDoNotDivideEvenlyStayPut(t *testing.T) {
	for _, size := range []struct{ replicas, keys int }{{16, 100}, {4, 9}, {3, 4}} {
		for _, noise := range []float64{0.01, 0.1} {
			t.Run(fmt.Sprintf("%d keys, noise %v", size.keys, noise), func(t *testing.T) {
				eachLoad(t, size.replicas, func(seed uint64) *workload {
					l := newWorkload(keyspace.XXH64, fmt.Sprint("s", seed, "-"), size.keys, func(int) float64 { return 100 })
					l.noise = noise
					return l
				}, func(s scenario) {
					before := s.server.planWrites
					moved := s.loadMoved(func() { s.run(10 * time.Minute) })
					if plans := s.server.planWrites - before; moved > 0 || plans > 0 {
						s.Errorf("%.0f%% of the load moved in ten minutes, and %d plans were written", 100*moved, plans)
					}
					most := math.Ceil(float64(size.keys) / float64(size.replicas))
					s.expectBalance(1.001 * most * float64(size.replicas) / float64(size.keys))
				})
			})
		}
	}
}

func TestAFewKeysOfAnySizesComeToRest(t *testing.T) {
	skipIfShort(t)
	const seeds = 24
	var moved, imbalance float64
	for seed := range uint64(seeds) {
		s := scenario{t, newWorld(*firstSeed + seed)}
		n, spread := 2+s.rng.IntN(9), []float64{0.05, 0.3, 1}[seed%3]
		s.workload = newWorkload(keyspace.XXH64, fmt.Sprint("s", seed, "-"), n+1+s.rng.IntN(8*n), func(int) float64 {
			return 200 * math.Exp(spread*s.rng.NormFloat64())
		})
		s.workload.noise = 0.03
		for range n {
			s.start(balancing())
		}
		s.run(5 * time.Minute)
		moved += s.loadMoved(func() { s.run(10 * time.Minute) }) / seeds
		imbalance += s.imbalance() / seeds
	}
	if moved > 0.02 || imbalance > 1.15 {
		t.Errorf("on average %.3f of the load moved, and the largest load is %.3f times the best", moved, imbalance)
	}
}

// Half of the keys peak when the others are quiet. A day takes two hours here.
func TestDailyWaves(t *testing.T) {
	skipIfShort(t)
	eachLoad(t, 24, func(seed uint64) *workload { return even(seed, 600) }, func(s scenario) {
		worst := 0.0
		moved := s.loadMoved(func() {
			for minute := range 120 {
				for i := range s.workload.loads {
					s.workload.loads[i] = 100 + 60*math.Sin(2*math.Pi*(float64(minute)/120+float64(i/100%2)/2))
				}
				s.run(time.Minute)
				worst = max(worst, s.imbalance())
			}
		})
		ranges := 0
		for _, p := range s.processes {
			ranges = max(ranges, len(p.owned().Ranges()))
		}
		// To stay even, three tenths of the load must cross over four times.
		if worst > 1.2 || moved > 2 || ranges > 64 {
			s.Errorf("the largest load reached %.2f times the mean; %.2f of the load moved; a replica has %d ranges",
				worst, moved, ranges)
		}
	})
}

func TestJoinsAndLeavesMoveLittleLoad(t *testing.T) {
	for _, n := range []int{3, 40} {
		eachLoad(t, n, func(seed uint64) *workload { return even(seed, 400*n) }, func(s scenario) {
			for i := range 12 {
				moved := s.loadMoved(func() {
					if i%2 == 0 {
						s.start(balancing())
					} else {
						s.processes[s.rng.IntN(len(s.processes))].stop()
					}
					s.run(2 * leaseDuration)
				})
				s.expectBalance(1.12)
				if moved > 1.5/float64(n+1) {
					s.Errorf("change %d moved %.2f shares", i, moved*float64(n+1))
				}
			}
		})
	}
}

func TestAThousandReplicasBalance(t *testing.T) {
	skipIfShort(t)
	eachLoad(t, 1000, func(seed uint64) *workload { return even(seed, 200000) }, func(s scenario) {
		_, _, size := s.plan()
		s.Logf("the largest share is %.3f times the mean, in a plan of %d KiB", s.imbalance(), size>>10)
		s.expectBalance(1.1)
		if size > 128<<10 {
			s.Error("the plan takes more than half of a Lease")
		}
	})
}

func TestCanaryGetsItsWeight(t *testing.T) {
	eachLoad(t, 3, func(seed uint64) *workload { return zipf(seed, 200) }, func(s scenario) {
		canary := s.start(balancing(weighing(0.1)))
		s.run(2 * time.Minute)
		if got := s.workload.of(canary.owned()) / s.workload.of(shard.All()) * 31; got < 0.5 || got > 1.3 {
			s.Errorf("the canary has %.2f times its share", got)
		}
	})
}

func TestPinnedKeysGoOnlyToTheirPool(t *testing.T) {
	for _, wait := range []bool{false, true} {
		pinned := even(0, 100).points[10:16]
		pin := pinning("gold", wait, pinned...)
		eachLoad(t, 3, func(uint64) *workload { return even(0, 100) }, func(s scenario) {
			expectEmptyPool := func() {
				s.Helper()
				if plan, _, _ := s.plan(); s.worked().Contains(pinned[0]) == wait || (len(plan.Waiting) == 1) != wait {
					s.Errorf("waiting is %v; the key has a worker: %v", wait, s.worked().Contains(pinned[0]))
				}
				if status := s.processes[0].Status(); (status.Unowned > 0) != wait || (status.UnownedFor > 0) != wait {
					s.Errorf("waiting is %v; the metrics show %v unowned for %v", wait, status.Unowned, status.UnownedFor)
				}
			}
			expectEmptyPool()
			gold := []*process{s.start(balancing(inPool("gold"), pin)), s.start(balancing(inPool("gold"), pin))}
			s.run(2 * time.Minute)
			both := gold[0].owned().Union(gold[1].owned())
			if len(both.Ranges()) != 6 || s.workload.of(both) != 60 || s.workload.of(gold[0].owned()) != 30 || !s.isCovered() {
				s.Errorf("the pool has %v and %v", gold[0].owned(), gold[1].owned())
			}
			gold[0].kill()
			gold[1].stop()
			s.run(2 * leaseDuration)
			expectEmptyPool()
		}, pin)
	}
}

func TestFormatFollowsTheOption(t *testing.T) {
	eachLoad(t, 3, func(seed uint64) *workload {
		return newWorkload(keyspace.FNV1a, "ns-", 100, func(int) float64 { return 5 })
	}, func(s scenario) {
		formats := func() (all string) {
			for _, name := range s.server.names() {
				all = max(all, s.server.leases[name].Annotations["kubeshard.io/format"])
			}
			return all
		}
		balanced := formats()
		plain := s.start()
		s.settle(2*period, s.processes...)
		s.run(period)
		if balanced != "2" || formats() != "1" {
			s.Errorf("the format was %s, and is %s beside a replica that does not balance", balanced, formats())
		}
		plain.stop()
		s.run(2 * time.Minute)
		s.expectBalance(1.15)
	})
}

func (s *server) setDrained(name string, drained bool) {
	lease := s.leases[name].DeepCopy()
	delete(lease.Annotations, leases.DrainAnnotation)
	if drained {
		lease.Annotations[leases.DrainAnnotation] = "true"
	}
	s.store(lease)
}

func TestDrainOutlastsALeaseAndSparesTheLastWorker(t *testing.T) {
	eachSeed(t, 3, func(s scenario) {
		p := s.processes[0]
		s.server.setDrained(s.leaseOf(p), true)
		s.settle(period, s.others(p)...)
		s.run(period)
		s.server.remove(s.leaseOf(p))
		s.run(2 * leaseDuration)
		s.settle(0, s.others(p)...)
		s.server.setDrained(s.leaseOf(p), false)
		s.settle(2*period, s.processes...)
		for _, p := range s.processes {
			s.server.setDrained(s.leaseOf(p), true)
		}
		s.staysCovered(period)
	})
}

func TestKeysThatAreToWaitLeaveTheirOwner(t *testing.T) {
	key := even(0, 100).points[10]
	pin := pinning("gold", true, key)
	eachLoad(t, 3, func(uint64) *workload { return even(0, 100) }, func(s scenario) {
		s.start(balancing(pin))
		s.run(2 * leaseDuration)
		if s.worked().Contains(key) {
			s.Error("the key still has a worker")
		}
		gold := s.start(balancing(inPool("gold"), pin))
		s.run(2 * leaseDuration)
		s.server.setDrained(s.leaseOf(gold), true)
		s.run(2 * leaseDuration)
		if !gold.owned().Contains(key) {
			s.Error("the only replica that may have the key does not work on it")
		}
	})
}

func TestTheSmallestWeightGetsAShare(t *testing.T) {
	eachLoad(t, 3, func(seed uint64) *workload { return even(seed, 6000) }, func(s scenario) {
		canary := s.start(balancing(weighing(0.005)))
		s.run(2 * leaseDuration)
		if keys := s.workload.of(canary.owned()) / 10; keys < 1 || keys > 30 {
			s.Errorf("the canary has %v keys, and its weight is worth 10", keys)
		}
	})
}
