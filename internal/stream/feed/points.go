package feed

import (
	"sync"

	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/shrink"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// points keeps what the feed read from each object of the Sink before it was transformed, since a transform may drop
// any field. Only the loop changes it.
type points struct {
	mu     sync.RWMutex // guards byName; no other lock is taken under it
	byName shrink.Map[cache.ObjectName, entry]
}

type entry struct{ point, revision uint64 }

// Placed is the name of an object, with its point.
type Placed struct {
	Name  cache.ObjectName
	Point uint64
}

func (p *points) get(name cache.ObjectName) (entry, bool) {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.byName.Get(name)
}

// set removes the entry unless present is true.
func (p *points) set(name cache.ObjectName, e entry, present bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if present {
		p.byName.Set(name, e)
	} else {
		p.byName.Delete(name)
	}
}

// Point returns the point of an object that the Sink has, or is being given.
func (f *Feed) Point(name cache.ObjectName) (point uint64, found bool) {
	e, found := f.points.get(name)
	return e.point, found
}

// In returns the Sink's objects that lie in ranges.
func (f *Feed) In(ranges shard.Set) (placed []Placed) {
	if ranges.IsEmpty() {
		return nil
	}
	f.points.mu.RLock()
	defer f.points.mu.RUnlock()
	for name, e := range f.points.byName.All() {
		if ranges.Contains(e.point) {
			placed = append(placed, Placed{name, e.point})
		}
	}
	return placed
}
