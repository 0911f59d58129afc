package guard

import (
	"iter"
	"maps"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// ObjectsIn yields the objects of the stores that lie in ranges, with their points.
func ObjectsIn(stores []cache.Store, locator shard.Locator, ranges shard.Set) iter.Seq2[metav1.Object, uint64] {
	return func(yield func(metav1.Object, uint64) bool) {
		if ranges.IsEmpty() {
			return
		}
		for _, store := range stores {
			for _, stored := range store.List() {
				obj := stored.(metav1.Object)
				point, err := locator.Point(obj)
				if err == nil && ranges.Contains(point) && !yield(obj, point) {
					return
				}
			}
		}
	}
}

func (g *Guard[T]) name() string { return g.config.Name }

func (g *Guard[T]) wanted(obj metav1.Object) bool {
	return obj != nil && (g.config.Wanted == nil || g.config.Wanted(obj))
}

// gained enqueues the objects of newly owned ranges, and the requests remembered for them. That makes up for the
// requests that were rejected while another replica owned the ranges.
func (g *Guard[T]) gained(ranges shard.Set) {
	items := g.itemsIn(ranges)
	g.mu.Lock()
	g.addWaitingLocked(items, ranges)
	maps.Copy(g.backlog, items)
	g.gainedAt = time.Now()
	g.mu.Unlock()
	for item := range items {
		g.config.AddGained(item)
	}
}

// release calls the OnRelease and Forget hooks for lost ranges.
func (g *Guard[T]) release(ranges shard.Set) {
	if g.config.OnRelease != nil {
		for obj := range ObjectsIn(g.config.Stores(), g.config.Locator, ranges) {
			g.config.OnRelease(obj)
		}
	}
	if g.config.Forget == nil {
		return
	}
	items := g.itemsIn(ranges)
	g.mu.Lock()
	g.addWaitingLocked(items, ranges)
	g.mu.Unlock()
	for item := range items {
		g.config.Forget(item)
	}
}

// forwarder returns a function to call once the caches have caught up on ranges that are leaving, and again if more
// requests may have come. It forwards those that the next owner will not enqueue by itself, because their objects are
// deleted or not Wanted. If the ranges were not owned, requests that are placed only by name stay: their objects'
// owners have had them.
func (g *Guard[T]) forwarder(ranges shard.Set, wereOwned bool) (forward func()) {
	existed := g.itemsIn(ranges)
	return func() {
		unserved := map[T]request{}
		for item, r := range g.takeWaiting(ranges, wereOwned) {
			if !g.wanted(g.Cached(g.config.NameOf(item))) {
				unserved[item] = r
			}
		}
		// Not every Cache can wait for its event handlers, so objects that have left it are forwarded too.
		for item, point := range existed {
			if g.Cached(g.config.NameOf(item)) == nil {
				unserved[item] = request{point: point, located: true}
			}
		}
		existed = nil
		for item, r := range unserved {
			g.set.mailbox.send(g.letterOf(item, r))
		}
	}
}

// itemsIn returns the items of the Wanted objects in ranges, with their points.
func (g *Guard[T]) itemsIn(ranges shard.Set) map[T]uint64 {
	items := map[T]uint64{}
	for obj, point := range ObjectsIn(g.config.Stores(), g.config.Locator, ranges) {
		if g.wanted(obj) {
			items[g.config.ItemOf(cache.MetaObjectToName(obj))] = point
		}
	}
	return items
}

func (g *Guard[T]) addWaitingLocked(items map[T]uint64, ranges shard.Set) {
	for item, r := range g.waiting {
		if ranges.Contains(r.point) {
			items[item] = r.point
		}
	}
}

// takeWaiting removes and returns the unserved requests in ranges, except where the replica owns the point again.
func (g *Guard[T]) takeWaiting(ranges shard.Set, unlocatedToo bool) map[T]request {
	g.mu.Lock()
	defer g.mu.Unlock()
	maps.DeleteFunc(g.backlog, func(_ T, point uint64) bool { return !g.set.admitter().Owns(point) })
	taken := map[T]request{}
	for item, r := range g.waiting {
		if ranges.Contains(r.point) && !g.set.admitter().Owns(r.point) && (r.located || unlocatedToo) {
			taken[item] = r
			delete(g.waiting, item)
		}
	}
	return taken
}

func (g *Guard[T]) letterOf(item T, r request) letter {
	name := g.config.NameOf(item)
	return letter{Queue: g.config.Name, Namespace: name.Namespace, Name: name.Name, Point: r.point, Unlocated: !r.located}
}

func (g *Guard[T]) sendLocked(item T, r request) {
	delete(g.waiting, item)
	g.set.mailbox.send(g.letterOf(item, r))
}

// receive enqueues a forwarded request. It returns false if the range was lost while the letter was being collected.
func (g *Guard[T]) receive(l letter) bool {
	item := g.config.ItemOf(cache.NewObjectName(l.Namespace, l.Name))
	g.mu.Lock()
	owned := g.set.admitter().Owns(l.Point)
	if owned {
		g.waiting[item] = request{point: l.Point, located: !l.Unlocated, private: true, madeAt: time.Now()}
	}
	g.mu.Unlock()
	if owned {
		g.config.Add(item)
	}
	return owned
}
