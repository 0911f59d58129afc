package mirror

import "github.com/kubeshard/kubeshard/pkg/shard"

// A View names some of the ranges that an informer holds. A handler may be limited to one.
type View int

const (
	// Everything is all that the informer holds.
	Everything View = iota
	// Own is the replica's ranges.
	Own
	// Covered is the ranges for which some handlers answer, where those differ from the replica's.
	Covered
	// Followed is the other two, and the key values that the replica has borrowed one by one.
	Followed
	viewCount
)

// Views holds the ranges of each View. Those of Everything are ignored.
type Views [viewCount]shard.Set

func (v *Views) of(view View) shard.Set {
	if view == Everything {
		return shard.All()
	}
	return v[view]
}

func (v *Views) contains(view View, point uint64) bool {
	return view == Everything || v[view].Contains(point)
}

// viewChange is what SetViews has asked for since the views were last applied.
type viewChange struct {
	// kept is what has been in each view throughout.
	wanted, kept Views
}

// SetViews gives the handlers that are limited to a view the stored objects of its gained ranges as an initial list,
// and the eviction of those in its lost ones. A range that is lost and set again gets both, however soon. SetViews does
// not block, and applies to every event that reaches the store afterwards.
func (i *Informer) SetViews(views Views) {
	for done := false; !done; {
		earlier, change := i.viewChange.Load(), &viewChange{views, views}
		for view := range views {
			if earlier != nil {
				change.kept[view] = earlier.kept[view].Intersect(views[view])
			}
		}
		done = i.viewChange.CompareAndSwap(earlier, change)
	}
	go func() {
		i.mu.Lock()
		defer i.mu.Unlock()
		i.applyViewsLocked()
	}()
}

func (i *Informer) applyViewsLocked() {
	change := i.viewChange.Swap(nil)
	if change == nil {
		return
	}
	for _, l := range i.listeners {
		view := l.options.Lists
		kept := i.views.of(view).Intersect(change.kept.of(view))
		i.pushEachLocked(l, i.views.of(view).Difference(kept), notification{kind: evicted})
		i.pushEachLocked(l, change.wanted.of(view).Difference(kept), notification{kind: added, initial: true})
	}
	i.views = change.wanted
}

// ListAgain gives every handler the stored objects of some ranges as an initial list, as far as they are in its view.
func (i *Informer) ListAgain(ranges shard.Set) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.applyViewsLocked()
	for _, l := range i.listeners {
		i.pushEachLocked(l, i.views.of(l.options.Lists).Intersect(ranges), notification{kind: added, initial: true})
	}
}
