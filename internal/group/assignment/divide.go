package assignment

import (
	"cmp"
	"maps"
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// isFull is the Standby reason of a member that has no room for any share.
const isFull = "it is near its memory limit"

// NoKeys is the Standby reason of a member whose pool has fewer keys than members.
const NoKeys = "its pool has too few keys to give it one"

// divide sets the holders' shares, pool by pool, and says in the plan what it gives to nobody. A group that does not
// balance is one pool in which every slot has the same load.
func (p *planning) divide(holders []*seat, plan *leases.Plan) {
	pools := map[string][]*seat{}
	for _, s := range holders {
		pools[s.Pool] = append(pools[s.Pool], s)
	}
	spaces, waiting := p.spaces(pools)
	var unplaced shard.Set
	for _, pool := range slices.Sorted(maps.Keys(pools)) {
		unplaced = unplaced.Union(p.dividePool(pools[pool], spaces[pool]))
	}
	for _, pool := range waiting {
		plan.Withheld.Set = plan.Withheld.Union(spaces[pool])
	}
	plan.Waiting, plan.Shortage.Ranges.Set = waiting, p.shortage(unplaced).Difference(plan.Withheld.Set)
	for _, s := range holders {
		// Any other replica works on what has no successor, since it has room for that.
		if s.peer != nil && s.peer.Record.MaxShare > 0 && !p.gathering {
			plan.Withheld.Set = plan.Withheld.Union(s.peer.Record.Claims.Intersect(unplaced))
		}
	}
	if p.balanced {
		plan.Load = p.previous.Load
		if p.loadMap != nil || len(holders) < countHolders(p.previous) {
			plan.Load = p.loads().summary()
		}
	}
}

// dividePool returns the part of the space that it gives to nobody.
func (p *planning) dividePool(seats []*seat, space shard.Set) (unplaced shard.Set) {
	bins := p.binsOf(seats, space)
	isNew := func(i int) bool {
		return bins[i].share.IsEmpty() && !bins[i].full && p.previous.Members[seats[i].name].Standby != NoKeys
	}
	needed, placeable := p.previous.Balanced && !p.balanced, shard.None()
	for i, b := range bins {
		needed = needed || isNew(i)
		if !placeable.Equal(space) {
			placeable = placeable.Union(space.Difference(b.noRoom))
		}
	}
	needed = needed || !sharesOf(bins).Equal(placeable)
	if needed || !p.balanced || slices.ContainsFunc(seats, (*seat).isBounded) {
		p.bound(seats, bins)
		needed = needed || slices.ContainsFunc(bins, (*bin).exceedsBound) ||
			!p.balanced && isUneven(bins, p.loads().of(shard.All()))
	}
	// Relieve overload only once the plan has stood for a Lease duration, so that moveBudget limits the rate of moves.
	isCalm := !needed || !p.previous.Shortage.IsZero()
	if isCalm && p.balanced && p.HasPlan() && p.Now.Sub(p.Plan.SeenAt) >= p.LeaseDuration {
		needed = markOverloaded(bins) || needed
	}
	if needed && !placeable.IsEmpty() {
		open, rest := p.tryTooLarge(bins, placeable)
		pack(open, rest, p.loads(), !p.balanced)
	}
	for i, s := range seats {
		s.Slots.Set = bins[i].share
		switch {
		case s.holds():
		case bins[i].full:
			s.Standby = isFull
		default:
			s.Standby = NoKeys
		}
	}
	return space.Difference(sharesOf(bins))
}

func sharesOf(bins []*bin) shard.Set {
	var ranges []shard.Range
	for _, b := range bins {
		ranges = append(ranges, b.share.Ranges()...)
	}
	return shard.NewSet(ranges...)
}

// binsOf returns a bin for each member of a pool, with the share that it starts from.
func (p *planning) binsOf(seats []*seat, space shard.Set) (bins []*bin) {
	var held []shard.Range
	for i, share := range p.startingPoints(seats) {
		b := &bin{weight: cmp.Or(seats[i].Weight, 1), settled: true}
		if peer := seats[i].peer; peer != nil {
			b.noRoom, b.full = peer.Record.NoRoom.Set, peer.Record.Full
			if peer.Record.Balance != nil {
				b.summary = peer.Record.Balance.Load
			}
		}
		if p.previous.Balanced && !p.balanced {
			share = slots.Touching(share).Ranges()
		}
		b.share = share.Intersect(space).Difference(b.noRoom)
		bins, held = append(bins, b), append(held, b.share.Ranges()...)
	}
	if !isDisjoint(held) {
		var taken shard.Set // The plan was lost during a handoff, and two members claim a range.
		for _, b := range bins {
			b.share = b.share.Difference(taken)
			taken = taken.Union(b.share)
		}
	}
	return bins
}

func isDisjoint(ranges []shard.Range) bool {
	slices.SortFunc(ranges, func(a, b shard.Range) int { return cmp.Compare(a.First, b.First) })
	for i := 1; i < len(ranges); i++ {
		if ranges[i].First <= ranges[i-1].Last {
			return false
		}
	}
	return true
}

// startingPoints returns the share that each holder starts from, which is normally its present one. When a member
// returns after losing its share, every holder that asks for an earlier share back starts with that too, unless it is
// well above the mean.
func (p *planning) startingPoints(holders []*seat) []shard.Set {
	const wellAbove = 1.16
	had := func(s *seat) shard.Set {
		if s.peer == nil || s.peer.Record.Had.IsEmpty() ||
			p.loads().of(s.peer.Record.Had.Set)*float64(len(holders)) > wellAbove*p.loads().of(shard.All()) {
			return shard.None()
		}
		return s.peer.Record.Had.Difference(s.peer.Record.NoRoom.Set)
	}
	points := make([]shard.Set, len(holders))
	var restored shard.Set
	if slices.ContainsFunc(holders, func(s *seat) bool { return !s.holds() && !had(s).IsEmpty() }) {
		for i, s := range holders {
			points[i] = had(s).Difference(restored)
			restored = restored.Union(points[i])
		}
	}
	for i, s := range holders {
		points[i] = points[i].Union(s.Slots.Difference(restored))
	}
	return points
}

// loads returns what is known of the load. Most plans move nothing, and so do not need it.
func (p *planning) loads() loadMap {
	if p.loadMap == nil {
		p.loadMap = newLoadMap(p.summaries())
	}
	return p.loadMap
}

// summaries returns the sources of the load, the best first. Members that have stopped or expired show how much load
// their ranges will bring to the next owners, and the plan remembers that once their Leases have gone.
func (p *planning) summaries() (summaries []leases.Load) {
	if !p.balanced {
		return nil
	}
	for _, present := range []bool{true, false} {
		for _, name := range slices.Sorted(maps.Keys(p.Peers)) {
			if balance := p.Peers[name].Record.Balance; balance != nil && p.Present[name] == present {
				summaries = append(summaries, balance.Load)
			}
		}
	}
	if p.HasPlan() && len(p.previous.Load) > 0 {
		return append(summaries, leases.Load{Of: leases.Ranges{Set: shard.All()}, Pieces: p.previous.Load})
	}
	return append(summaries, p.Census)
}
