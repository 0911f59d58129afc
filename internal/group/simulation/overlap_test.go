package simulation

import (
	"slices"
	"testing"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// The group changes here in the middle of a handoff. A sync takes longer than an object may pause, so a range that is
// let go before its next owner has it shows.
const syncTime, longestPause = 3 * time.Second, 2 * time.Second

func syncingSlowly(p *process, _ *replica.Config) {
	p.callTime[replica.WaitForSync], p.callTime[replica.CatchUp] = syncTime, 300*time.Millisecond
}

// runWithoutPause fails if an object has no worker for longestPause.
func (s scenario) runWithoutPause(duration time.Duration) {
	s.Helper()
	workedAt := slices.Repeat([]time.Duration{s.now}, probes)
	for end := s.now + duration; s.now < end; s.run(20 * time.Millisecond) {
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

// awaitClaim returns within a millisecond of when a process's Lease comes to claim a part of some ranges.
func (s scenario) awaitClaim(p *process, ranges shard.Set) (claimed shard.Set) {
	s.Helper()
	for end := s.now + leaseDuration; claimed.IsEmpty(); s.run(time.Millisecond) {
		if s.now > end {
			s.Fatalf("%s claims nothing of %v", p.Identity, ranges)
		}
		if lease := s.server.leases[s.leaseOf(p)]; lease != nil {
			member, _ := leases.Read[leases.Member](lease)
			claimed = member.Claims.Intersect(ranges)
		}
	}
	return claimed
}

func TestHandoffsThatOverlapLeaveNoRangeUnclaimed(t *testing.T) {
	eachSeed(t, 5, func(s scenario) {
		for range 6 {
			before, staying := s.recoveries(), slices.Clone(s.processes)
			for range 3 {
				if len(staying) > 1 && s.chance(0.7) {
					i := s.rng.IntN(len(staying))
					staying[i].stop()
					staying = slices.Delete(staying, i, i+1)
				} else {
					s.start(syncingSlowly)
				}
				s.runWithoutPause(syncTime + s.upTo(500*time.Millisecond))
			}
			s.runWithoutPause(2 * leaseDuration)
			s.checkNoLapse(before)
			for len(s.processes) < 5 {
				s.start(syncingSlowly)
			}
			s.runWithoutPause(2 * leaseDuration)
		}
	}, syncingSlowly)
}

// The planner may see the old owner's claim after it has ordered that to be given up.
func TestRangeThatReturnsToItsOwnerStaysClaimed(t *testing.T) {
	eachSeed(t, 2, func(s scenario) {
		s.others(s.planner())[0].fixedLatency = 100 * time.Millisecond
		for range 5 {
			before, quitter := s.recoveries(), s.start()
			s.awaitClaim(quitter, shard.All())
			s.run(s.upTo(200 * time.Millisecond))
			quitter.stop()
			s.runWithoutPause(leaseDuration)
			s.checkNoLapse(before)
		}
	}, syncingSlowly)
}

// Long work makes two heirs wait for one point, and the plan takes it from each in turn.
func TestTwoThatKeepARangeDoNotWaitForEachOther(t *testing.T) {
	eachSeed(t, 1, func(s scenario) {
		owner := s.processes[0]
		point := shard.NewSet(shard.Range{First: pointOf(0), Last: pointOf(0)})
		_, done, _ := owner.admitter.Begin(s.Context(), pointOf(0))
		first := s.start()
		s.run(time.Second)
		owner.stop()
		s.awaitClaim(first, point)
		second := s.start(syncingSlowly)
		s.run(time.Second)
		first.stop()
		s.start(sickWith(failsCheck))
		s.run(time.Second)
		first.setNetwork(deaf, 0) // It misses the order to make way for the second.
		s.awaitClaim(second, point)
		second.stop()
		s.run(100 * time.Millisecond)
		first.setNetwork(sound, 0)
		done()
		s.within(2*longestPause, "a worker", s.isCovered)
	})
}

// With the plan gone, nothing says that the deleted Lease was ever there.
func TestKeptRangeIsNotClearedWithoutAPlan(t *testing.T) {
	eachSeed(t, 2, func(s scenario) {
		owner := s.others(s.planner())[0]
		owner.setNetwork(cutOff, 0)
		s.awaitClaim(s.start(), owner.owned())
		s.server.remove(leases.PlanName(group))
		s.server.remove(s.leaseOf(owner))
		s.settle(3*leaseDuration, s.others(owner)...)
	})
}
