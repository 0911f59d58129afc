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
	items := map[T]uint64{}
	for obj, point := range ObjectsIn(g.config.Stores(), g.config.Locator, ranges) {
		if g.wanted(obj) {
			items[g.config.ItemOf(cache.MetaObjectToName(obj))] = point
		}
	}
	g.mu.Lock()
	for item, r := range g.waiting {
		if ranges.Contains(r.point) {
			items[item] = r.point
		}
	}
	maps.Copy(g.backlog, items)
	g.gainedAt = time.Now()
	g.mu.Unlock()
	for item := range items {
		g.config.AddGained(item)
	}
}

// lost calls the OnRelease and Forget hooks for the ranges. It returns a function to call once the caches have caught
// up on those ranges. That function forwards the requests that the next owner will not enqueue by itself, because their
// objects are deleted or not Wanted.
func (g *Guard[T]) lost(ranges shard.Set) (handOver func()) {
	existed := map[cache.ObjectName]uint64{}
	for obj, point := range ObjectsIn(g.config.Stores(), g.config.Locator, ranges) {
		if g.wanted(obj) {
			existed[cache.MetaObjectToName(obj)] = point
		}
		if g.config.OnRelease != nil {
			g.config.OnRelease(obj)
		}
	}
	if g.config.Forget != nil {
		for item := range g.itemsIn(ranges, existed) {
			g.config.Forget(item)
		}
	}
	return func() {
		// The next owner never hears of an object that was deleted before it listed the range. The deletion may not
		// have reached our queue yet either, so objects that have left the cache are forwarded too.
		unserved := map[T]request{}
		for item, r := range g.takeWaiting(ranges) {
			if !g.wanted(g.Cached(g.config.NameOf(item))) {
				unserved[item] = r
			}
		}
		for name, point := range existed {
			if g.Cached(name) == nil {
				unserved[g.config.ItemOf(name)] = request{point: point, located: true}
			}
		}
		for item, r := range unserved {
			g.set.mailbox.send(g.letterOf(item, r))
		}
	}
}

// itemsIn returns the items of some objects, and the requests that wait in ranges.
func (g *Guard[T]) itemsIn(ranges shard.Set, objects map[cache.ObjectName]uint64) map[T]bool {
	items := make(map[T]bool, len(objects))
	for name := range objects {
		items[g.config.ItemOf(name)] = true
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for item, r := range g.waiting {
		if ranges.Contains(r.point) {
			items[item] = true
		}
	}
	return items
}

// takeWaiting removes and returns the unserved requests in ranges, except where the replica owns the point again.
func (g *Guard[T]) takeWaiting(ranges shard.Set) map[T]request {
	g.mu.Lock()
	defer g.mu.Unlock()
	maps.DeleteFunc(g.backlog, func(_ T, point uint64) bool { return !g.set.admitter().Owns(point) })
	taken := map[T]request{}
	for item, r := range g.waiting {
		if ranges.Contains(r.point) && !g.set.admitter().Owns(r.point) {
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
