package simulation

import (
	"slices"
	"testing"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

func (s scenario) recoveries() map[*process]uint64 {
	told := map[*process]uint64{}
	for _, p := range s.processes {
		told[p] = p.Status().Recovered
	}
	return told
}

func (s scenario) checkNoLapse(before map[*process]uint64) {
	for p, recovered := range s.recoveries() {
		if earlier, wasThere := before[p]; wasThere && recovered != earlier {
			s.Errorf("%s was told of a lapse", p.Identity)
		}
	}
}

func TestEveryMemberHearsOfACrashOnceItsRangesAreFollowed(t *testing.T) {
	for _, n := range []int{2, 6} {
		eachSeed(t, n, func(s scenario) {
			before, victim := s.recoveries(), s.processes[s.rng.IntN(n)]
			victim.kill()
			if s.chance(0.5) {
				s.start() // It may claim some of the victim's ranges before the victim has expired.
			}
			s.within(3*leaseDuration, "all to hear of it", func() bool {
				cached, told := shard.None(), 0
				for p, recovered := range s.recoveries() {
					if cached = cached.Union(p.cached); before[p] != 0 && recovered != before[p] {
						told++
					}
				}
				if told > 0 && !cached.Equal(shard.All()) {
					s.Fatal("a member was told before every range was followed again")
				}
				return told == n-1
			})
		})
	}
}

func TestPlannedHandoffIsNoLapse(t *testing.T) {
	eachSeed(t, 4, func(s scenario) {
		before := s.recoveries()
		s.start()
		s.run(5 * leaseDuration)
		s.processes[s.rng.IntN(4)].stop()
		s.run(5 * leaseDuration)
		s.checkNoLapse(before)
	})
}

// A change of the group may come at any point of the handoffs that the last one began. A sync takes longer here than an
// object may pause, so a range that is let go before its next owner has it shows.
func TestHandoffsThatOverlapLeaveNoRangeUnclaimed(t *testing.T) {
	const syncTime, longestPause = 3 * time.Second, 2 * time.Second
	slowly := func(p *process, _ *replica.Config) {
		p.callTime[replica.WaitForSync], p.callTime[replica.CatchUp] = syncTime, 300*time.Millisecond
	}
	eachSeed(t, 5, func(s scenario) {
		var workedAt [probes]time.Duration
		watchFor := func(duration time.Duration) {
			for end := s.now + duration; s.now < end; s.run(10 * time.Millisecond) {
				worked := s.worked()
				for probe := range probes {
					if worked.Contains(pointOf(probe)) {
						workedAt[probe] = s.now
					} else if s.now-workedAt[probe] > longestPause {
						s.Fatalf("object %d has had no worker since %v", probe, workedAt[probe])
					}
				}
			}
		}
		for range 6 {
			before, staying := s.recoveries(), slices.Clone(s.processes)
			for range 3 {
				if len(staying) > 5 || len(staying) > 1 && s.chance(0.7) {
					i := s.rng.IntN(len(staying))
					staying[i].stop()
					staying = slices.Delete(staying, i, i+1)
				} else {
					s.start(slowly)
				}
				watchFor(syncTime + s.upTo(500*time.Millisecond))
			}
			watchFor(2 * leaseDuration)
			s.checkNoLapse(before)
			for len(s.processes) < 5 {
				s.start(slowly)
			}
			watchFor(2 * leaseDuration)
		}
	}, slowly)
}

func TestMembersKnowTheSharesOfThoseThatLackAWatch(t *testing.T) {
	eachSeed(t, 6, func(s scenario) {
		for i, p := range slices.Clone(s.processes) {
			p.lateWatches = []string{"watch"}
			lacking := shard.None()
			for _, other := range s.processes[i+1:] {
				lacking = lacking.Union(other.Status().Owned)
			}
			s.within(leaseDuration, "all to know", func() bool {
				return !slices.ContainsFunc(s.processes, func(p *process) bool {
					return !p.Status().Unwatched["watch"].Equal(lacking)
				})
			})
		}
	})
}
