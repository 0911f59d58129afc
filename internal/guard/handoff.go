package guard

import (
	"iter"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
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

// gained makes up for the requests that were not accepted while the ranges were another replica's.
func (g *Guard[T]) gained(ranges shard.Set) {
	items := sets.New[T]()
	for obj := range ObjectsIn(g.config.Stores(), g.config.Locator, ranges) {
		if g.wanted(obj) {
			items.Insert(g.config.ItemOf(cache.MetaObjectToName(obj)))
		}
	}
	g.mu.Lock()
	for item, r := range g.waiting {
		if ranges.Contains(r.point) {
			items.Insert(item)
		}
	}
	g.mu.Unlock()
	for item := range items {
		g.config.AddGained(item)
	}
}

// lost calls the release hook. It returns a function to call once the caches have caught up with
// the loss, which sends the next owner the requests that it will not make by itself.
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
	return func() {
		// An object that was deleted before the next owner listed it may be known only here,
		// and its event may not have reached the queue yet.
		unserved := map[cache.ObjectName]uint64{}
		for name, point := range existed {
			if g.Cached(name) == nil {
				unserved[name] = point
			}
		}
		for name, point := range g.takeWaiting(ranges) {
			if !g.wanted(g.Cached(name)) {
				unserved[name] = point
			}
		}
		for name, point := range unserved {
			g.set.mailbox.send(letter{Queue: g.config.Name, Namespace: name.Namespace, Name: name.Name, Point: point})
		}
	}
}

// takeWaiting removes the requests in ranges, unless they have been gained again.
func (g *Guard[T]) takeWaiting(ranges shard.Set) map[cache.ObjectName]uint64 {
	g.mu.Lock()
	defer g.mu.Unlock()
	taken := map[cache.ObjectName]uint64{}
	for item, r := range g.waiting {
		if ranges.Contains(r.point) && !g.set.gate().Owns(r.point) {
			taken[g.config.NameOf(item)] = r.point
			delete(g.waiting, item)
		}
	}
	return taken
}

func (g *Guard[T]) sendLocked(item T, point uint64) {
	name := g.config.NameOf(item)
	delete(g.waiting, item)
	g.set.mailbox.send(letter{Queue: g.config.Name, Namespace: name.Namespace, Name: name.Name, Point: point})
}
