package simulation

import (
	"testing"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/replica"
)

// staysCovered waits until every range has a worker, and fails if any lacks one in the five minutes after a limit.
func (s scenario) staysCovered(limit time.Duration) {
	s.Helper()
	s.run(limit)
	if _, err := s.runUntil(5*time.Minute, func() bool { return !s.isCovered() }); err == nil {
		s.Errorf("at %v, %.2f has no worker", s.now, 1-s.worked().Fraction())
	}
}

func TestSlowCachesFinishInTheEnd(t *testing.T) {
	for _, n := range []int{2, 4} {
		for call, d := range map[replica.Call]time.Duration{
			replica.CatchUp: leaseDuration + period, replica.WaitForSync: defaults.SyncTimeout + 10*time.Second,
		} {
			eachSeed(t, n, func(s scenario) {
				s.processes[0].kill()
				s.start()
				for _, p := range s.processes {
					p.callTime[call] = d
				}
				s.staysCovered(time.Duration(n+4) * (d + leaseDuration))
			})
		}
	}
}

func TestRelapsingReplicaDoesNotInterruptASync(t *testing.T) {
	eachSeed(t, 2, func(s scenario) {
		s.processes[1].kill()
		s.processes[0].callTime[replica.WaitForSync] = 100 * time.Second
		s.start(sickWith(neverSyncs))
		s.staysCovered(2*leaseDuration + defaults.SyncTimeout + 110*time.Second)
	})
}

func TestMoreDutiesEarnNoTrust(t *testing.T) {
	eachSeed(t, 3, func(s scenario) {
		lives := 0
		for range 10 {
			p := s.start(named("looping"), doing("a", "b"))
			s.run(5 * time.Second)
			if !p.owned().IsEmpty() {
				lives++
			}
			p.kill()
			s.run(20 * time.Second)
		}
		s.start(doing("a", "b"), sickWith(failsCatchUp))
		unowned := 0.0
		for range 900 {
			s.run(time.Second)
			unowned += 1 - s.worked().Fraction()
		}
		if lives > 2 || unowned > 5*leaseDuration.Seconds() {
			s.Errorf("%d of 10 starts took a share; %.0f of 900 s without a worker", lives, unowned)
		}
	}, doing("a"))
}

func TestGroupWorksWhenEveryWatchLags(t *testing.T) {
	for _, lag := range []time.Duration{7 * time.Second, 20 * time.Second} {
		eachSeed(t, 4, func(s scenario) {
			for _, p := range s.processes {
				p.setNetwork(sound, lag)
			}
			s.run(lag)
			s.others(s.planner())[0].kill()
			s.staysCovered(4*leaseDuration + 12*lag)
		})
	}
}

func TestUnableMembersShareOutWhatHasNoHolder(t *testing.T) {
	eachSeed(t, 3, func(s scenario) {
		for _, p := range s.processes {
			p.sickness = failsCheck
		}
		s.run(2 * leaseDuration)
		s.processes[0].kill()
		s.within(leaseDuration+2*period, "a takeover", func() bool {
			return s.processes[0].owned().Fraction()+s.processes[1].owned().Fraction() == 1
		})
	})
}

// The answer to a renewal arrives late, and is the last that the replica hears.
func TestLateAnswerBuysNoTime(t *testing.T) {
	eachSeed(t, 3, func(s scenario) {
		p := s.others(s.planner())[0]
		p.fixedLatency = 300 * time.Millisecond
		s.run(2 * period)
		name := s.leaseOf(p)
		before := s.server.leases[name].ResourceVersion
		s.within(2*period, "a renewal", func() bool { return s.server.leases[name].ResourceVersion != before })
		p.pausedUntil = s.now + 7*time.Second
		p.setNetwork(cutOff, 0)
		s.settle(2*leaseDuration, s.others(p)...)
	})
}
