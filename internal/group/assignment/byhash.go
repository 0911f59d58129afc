package assignment

import (
	"cmp"
	"slices"

	"github.com/kubeshard/kubeshard/internal/group/slots"
)

const (
	// tolerance is how far a share may be from the mean, as a fraction of it. The slack lets most members keep their
	// shares when one joins or leaves.
	tolerance = 0.08
	// A member with more than tidyAbove runs of slots gives its shortest runs to the members that own adjacent slots.
	tidyAbove = 48
	nobody    = -1
)

// byHash divides all slots about evenly among the members, starting from what each has now. A newcomer has the empty
// set, and slots that no member has are free. If two members have the same slot, the first keeps it.
//
// It moves little more than it must, and keeps each member's slots in few runs, since each run is a range in a
// selector.
func byHash(current []slots.Set) []slots.Set {
	if len(current) == 0 {
		return nil
	}
	mean := float64(slots.Count) / float64(len(current))
	a := &division{
		sets: make([]slots.Set, len(current)), sizes: make([]int, len(current)),
		fair: int(mean), low: min(int(mean), int(mean*(1-tolerance))+1), high: max(int(mean)+1, int(mean*(1+tolerance))),
	}
	for slot := range a.owners {
		a.owners[slot] = nobody
	}
	a.free = slots.Every()
	var newcomers []int
	for member, set := range current {
		if set.Empty() {
			newcomers = append(newcomers, member)
		}
		for _, r := range set.And(a.free).Runs() {
			a.give(r, member)
		}
	}
	for _, member := range newcomers {
		a.move(nobody, member, a.fair)
	}
	for member := range a.sets {
		for a.sizes[member] > a.high {
			to := a.smallest()
			a.move(member, to, min(a.sizes[member]-a.high, max(1, a.fair-a.sizes[to])))
		}
	}
	for _, member := range newcomers {
		a.fill(member, a.fair)
	}
	for member := range a.sets {
		a.fill(member, a.low)
	}
	a.shareOutFree()
	for member := range a.sets {
		a.tidy(member)
	}
	return a.sets
}

// division is the working state of byHash. Members are identified by their indexes. fair is the mean number of slots,
// and low and high are the bounds that tolerance allows.
type division struct {
	owners          [slots.Count]int
	sets            []slots.Set
	sizes           []int
	free            slots.Set
	low, fair, high int
}

func (a *division) set(member int) *slots.Set {
	if member == nobody {
		return &a.free
	}
	return &a.sets[member]
}

func (a *division) ownerOf(slot int) int {
	if slot < 0 || slot >= slots.Count {
		return nobody
	}
	return a.owners[slot]
}

func (a *division) smallest() int { return slices.Index(a.sizes, slices.Min(a.sizes)) }

// give moves a run, all of whose slots have the same owner, to a member.
func (a *division) give(r slots.Run, to int) {
	from := a.owners[r.First]
	var moved slots.Set
	for slot := r.First; slot <= r.Last; slot++ {
		a.owners[slot] = to
	}
	moved.AddRun(r)
	*a.set(from), a.sets[to] = a.set(from).Minus(moved), a.sets[to].Or(moved)
	a.sizes[to] += r.Len()
	if from != nobody {
		a.sizes[from] -= r.Len()
	}
}

// giveEdge hands over up to n slots of a run, from the end that touches the receiver if one does.
func (a *division) giveEdge(r slots.Run, to, n int) int {
	n = min(n, r.Len())
	if a.ownerOf(r.First-1) == to {
		a.give(slots.Run{First: r.First, Last: r.First + n - 1}, to)
	} else {
		a.give(slots.Run{First: r.Last - n + 1, Last: r.Last}, to)
	}
	return n
}

func shortestFirst(runs []slots.Run) []slots.Run {
	slices.SortStableFunc(runs, func(x, y slots.Run) int { return cmp.Compare(x.Len(), y.Len()) })
	return runs
}

// move hands over up to n slots, in the way that makes the fewest new runs.
func (a *division) move(from, to, n int) {
	for n > 0 && !a.set(from).Empty() {
		runs := shortestFirst(a.set(from).Runs())
		touching := slices.IndexFunc(runs, func(r slots.Run) bool {
			return a.ownerOf(r.First-1) == to || a.ownerOf(r.Last+1) == to
		})
		n -= a.giveEdge(runs[max(touching, 0)], to, n)
	}
}

// fill raises a member to size, from free slots and then from the largest members.
func (a *division) fill(member, size int) {
	a.move(nobody, member, size-a.sizes[member])
	for a.sizes[member] < size {
		from := slices.Index(a.sizes, slices.Max(a.sizes))
		a.move(from, member, min(size-a.sizes[member], a.sizes[from]-a.fair))
	}
}

// neighbourWithRoom returns the member with the fewest slots among those that own a slot adjacent to the run and can
// take n more, or nobody.
func (a *division) neighbourWithRoom(r slots.Run, n int) int {
	best := nobody
	for _, neighbour := range []int{a.ownerOf(r.First - 1), a.ownerOf(r.Last + 1)} {
		if neighbour != nobody && a.sizes[neighbour]+n <= a.high && (best == nobody || a.sizes[neighbour] < a.sizes[best]) {
			best = neighbour
		}
	}
	return best
}

func (a *division) shareOutFree() {
	for !a.free.Empty() {
		r := shortestFirst(a.free.Runs())[0]
		to := a.neighbourWithRoom(r, 1)
		if to == nobody {
			to = a.smallest()
		}
		a.giveEdge(r, to, a.high-a.sizes[to])
	}
}

func (a *division) tidy(member int) {
	runs := shortestFirst(a.sets[member].Runs())
	excess := len(runs) - tidyAbove
	for _, r := range runs {
		if to := a.neighbourWithRoom(r, r.Len()); excess > 0 && to != nobody && a.sizes[member]-r.Len() >= a.low {
			a.give(r, to)
			excess--
		}
	}
}
