package assignment

import (
	"math"
	"testing"

	"github.com/kubeshard/kubeshard/internal/group/membership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A claimant is a member of a group that divides by hash, and whose plan was lost. Its parts are in 64ths.
type claimant struct {
	has, wants int
	maxShare   float64
	full       bool
}

func seatsOf(claimants []claimant) (seats []*seat) {
	const part = 1 << 58
	var first uint64
	for _, c := range claimants {
		s := &seat{peer: &membership.Peer{}}
		if c.has > 0 {
			s.Slots.Set = shard.NewSet(shard.Range{First: first, Last: first + uint64(c.has)*part - 1})
		}
		s.peer.Record.MaxShare, s.peer.Record.Full = c.maxShare, c.full
		if c.full {
			s.peer.Record.NoRoom.Set = shard.All().Difference(s.Slots.Set)
		}
		seats, first = append(seats, s), first+uint64(c.has)*part
	}
	return seats
}

func TestSharesFromClaimsAreEvenedOutWithinTheirBounds(t *testing.T) {
	for name, claimants := range map[string][]claimant{
		"no bound": {{has: 16, wants: 21}, {has: 32, wants: 21}, {has: 16, wants: 21}},
		"bounds that are not reached": {
			{has: 16, wants: 21, maxShare: 0.6}, {has: 32, wants: 21, maxShare: 0.6}, {has: 16, wants: 21, maxShare: 0.6},
		},
		"one at its bound":         {{has: 8, wants: 8, maxShare: 0.125}, {has: 40, wants: 28}, {has: 16, wants: 28}},
		"one is full":              {{has: 8, wants: 8, full: true}, {has: 40, wants: 28}, {has: 16, wants: 28}},
		"one is full with nothing": {{full: true}, {has: 48, wants: 32}, {has: 16, wants: 32}},
	} {
		t.Run(name, func(t *testing.T) {
			seats := seatsOf(claimants)
			if unplaced := new(planning).dividePool(seats, shard.All()); !unplaced.IsEmpty() {
				t.Errorf("nobody has %v", unplaced)
			}
			var shares []shard.Set
			for i, s := range seats {
				shares = append(shares, s.Slots.Set)
				if got, want := 64*s.Slots.Fraction(), float64(claimants[i].wants); math.Abs(got-want) > 0.1*want {
					t.Errorf("member %d has %.1f of 64 parts, want about %v", i, got, want)
				}
			}
			new(planning).dividePool(seats, shard.All())
			for i, s := range seats {
				if !s.Slots.Equal(shares[i]) {
					t.Errorf("the next plan changes the share of member %d from %v to %v", i, shares[i], s.Slots.Set)
				}
			}
		})
	}
}
