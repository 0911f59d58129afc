package slots

import (
	"cmp"
	"slices"
)

const (
	// tolerance is how far a share may be from the mean. Using it lets most members sit a change out.
	tolerance = 0.08
	// tidyAbove is the number of runs above which a member hands its smallest to their neighbours.
	tidyAbove = 48
	nobody    = -1
)

// Assign divides all slots among members, given what each has now. A newcomer has the empty
// set, and slots that no member has are free. It moves little more than it must, and keeps
// each member's slots in few runs, since each run is a range in a selector.
func Assign(current []Set) []Set {
	if len(current) == 0 {
		return nil
	}
	mean := float64(Count) / float64(len(current))
	a := &assignment{
		sets: make([]Set, len(current)), sizes: make([]int, len(current)),
		fair: int(mean), low: min(int(mean), int(mean*(1-tolerance))+1), high: max(int(mean)+1, int(mean*(1+tolerance))),
	}
	for slot := range a.owners {
		a.owners[slot] = nobody
		a.free.Add(slot)
	}
	var newcomers []int
	for member, set := range current {
		if set.Empty() {
			newcomers = append(newcomers, member)
		}
		for _, r := range set.And(a.free).runs() {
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

type assignment struct {
	owners          [Count]int
	sets            []Set
	sizes           []int
	free            Set
	low, fair, high int
}

func (a *assignment) set(member int) *Set {
	if member == nobody {
		return &a.free
	}
	return &a.sets[member]
}

func (a *assignment) ownerOf(slot int) int {
	if slot < 0 || slot >= Count {
		return nobody
	}
	return a.owners[slot]
}

func (a *assignment) smallest() int { return slices.Index(a.sizes, slices.Min(a.sizes)) }

// give hands over a run that has one owner.
func (a *assignment) give(r run, to int) {
	from := a.owners[r.first]
	var moved Set
	for slot := r.first; slot <= r.last; slot++ {
		a.owners[slot] = to
		moved.Add(slot)
	}
	*a.set(from), a.sets[to] = a.set(from).Minus(moved), a.sets[to].Or(moved)
	if a.sizes[to] += r.len(); from != nobody {
		a.sizes[from] -= r.len()
	}
}

// giveEdge hands over up to n slots of a run, from the end that touches the receiver if one does.
func (a *assignment) giveEdge(r run, to, n int) int {
	n = min(n, r.len())
	if a.ownerOf(r.first-1) == to {
		a.give(run{r.first, r.first + n - 1}, to)
	} else {
		a.give(run{r.last - n + 1, r.last}, to)
	}
	return n
}

func shortestFirst(runs []run) []run {
	slices.SortStableFunc(runs, func(x, y run) int { return cmp.Compare(x.len(), y.len()) })
	return runs
}

// move hands over up to n slots, in the way that makes the fewest new runs.
func (a *assignment) move(from, to, n int) {
	for n > 0 && !a.set(from).Empty() {
		runs := shortestFirst(a.set(from).runs())
		touching := slices.IndexFunc(runs, func(r run) bool { return a.ownerOf(r.first-1) == to || a.ownerOf(r.last+1) == to })
		n -= a.giveEdge(runs[max(touching, 0)], to, n)
	}
}

// fill raises a member to size, from free slots and then from the largest members.
func (a *assignment) fill(member, size int) {
	a.move(nobody, member, size-a.sizes[member])
	for a.sizes[member] < size {
		from := slices.Index(a.sizes, slices.Max(a.sizes))
		a.move(from, member, min(size-a.sizes[member], a.sizes[from]-a.fair))
	}
}

// neighbourWithRoom returns the smaller of the run's neighbours, if it can take n more slots.
func (a *assignment) neighbourWithRoom(r run, n int) int {
	best := nobody
	for _, neighbour := range []int{a.ownerOf(r.first - 1), a.ownerOf(r.last + 1)} {
		if neighbour != nobody && a.sizes[neighbour]+n <= a.high && (best == nobody || a.sizes[neighbour] < a.sizes[best]) {
			best = neighbour
		}
	}
	return best
}

func (a *assignment) shareOutFree() {
	for !a.free.Empty() {
		r := shortestFirst(a.free.runs())[0]
		to := a.neighbourWithRoom(r, 1)
		if to == nobody {
			to = a.smallest()
		}
		a.giveEdge(r, to, a.high-a.sizes[to])
	}
}

func (a *assignment) tidy(member int) {
	runs := shortestFirst(a.sets[member].runs())
	excess := len(runs) - tidyAbove
	for _, r := range runs {
		if to := a.neighbourWithRoom(r, r.len()); excess > 0 && to != nobody && a.sizes[member]-r.len() >= a.low {
			a.give(r, to)
			excess--
		}
	}
}
