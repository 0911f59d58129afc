package simulation

import (
	"slices"
	"testing"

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
