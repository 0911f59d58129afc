package mirror

import (
	"fmt"
	"iter"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/shrink"
	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Store is an informer's indexer, with the point of each object.
type Store struct {
	cache.Indexer
	feed *feed.Feed
	// Strict makes a lookup fail with feed.ErrNotOwned if the name lies outside the ranges. It is set before any use.
	Strict bool
	// Siblings, if set, returns the stores of all informers that have the same ranges, this one included.
	Siblings func() []*Store

	mu sync.Mutex // guards departed; no other lock is taken under it
	// departed holds the objects that have left the indexer, until every handler has been told. A handler's request for
	// such an object can so be placed even if the point does not follow from the name.
	departed shrink.Map[cache.ObjectName, departure]
}

type departure struct {
	point   uint64
	pending int
}

// LastStoreSyncResourceVersion implements cache.Store. The objects of a gained range do not turn it back.
func (s *Store) LastStoreSyncResourceVersion() string { return s.feed.State().ResourceVersion }

// GetByKey implements cache.Store.
func (s *Store) GetByKey(key string) (item any, exists bool, err error) {
	if item, exists, err = s.Indexer.GetByKey(key); exists || !s.Strict {
		return item, exists, err
	}
	name, _ := cache.ParseObjectName(key)
	point, known := s.Locator().PointOfName(name.Namespace, name.Name)
	if known && !s.feed.State().Ranges.Contains(point) {
		err = fmt.Errorf("%s %s: %w", s.feed.Source.Resource.GroupResource(), key, feed.ErrNotOwned)
	}
	return nil, false, err
}

// Locator returns that of the informer's key and hash.
func (s *Store) Locator() shard.Locator { return s.feed.Source.Locator }

// Selectors describes the label and field selectors that the informer was configured with.
func (s *Store) Selectors() string { return s.feed.Source.Selectors }

// Point returns the point of an object that is stored, or whose removal some handler has yet to hear of.
func (s *Store) Point(name cache.ObjectName) (point uint64, found bool) {
	if point, found := s.feed.Point(name); found {
		return point, true
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	d, found := s.departed.Get(name)
	return d.point, found
}

// Object returns a stored object, or nil.
func (s *Store) Object(name cache.ObjectName) metav1.Object {
	stored, _, _ := s.Indexer.GetByKey(name.String()) // The indexer never fails.
	obj, _ := stored.(metav1.Object)
	return obj
}

// In yields the stored objects that lie in ranges, with their points.
func (s *Store) In(ranges shard.Set) iter.Seq2[metav1.Object, uint64] {
	return func(yield func(metav1.Object, uint64) bool) {
		for _, placed := range s.feed.In(ranges) {
			if obj := s.Object(placed.Name); obj != nil && !yield(obj, placed.Point) {
				return
			}
		}
	}
}

// depart keeps an object's point until the function that it returns has been called once for each listener.
func (s *Store) depart(name cache.ObjectName, point uint64, listeners int) (heard func()) {
	if _, byName := s.feed.Source.Locator.PointOfName("", ""); byName || listeners == 0 {
		return nil
	}
	change := func(by int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		d, _ := s.departed.Get(name)
		if d.pending += by; by > 0 {
			d.point = point
		}
		if d.pending == 0 {
			s.departed.Delete(name)
		} else {
			s.departed.Set(name, d)
		}
	}
	change(listeners)
	return func() { change(-1) }
}
