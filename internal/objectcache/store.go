package objectcache

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Store is what the manager's cache holds of one form of one type.
//
// A sharded store that must answer for more than the shard is widened: its own informers are given
// every range. Events and reads then still come from one watch, so a reconcile always
// sees the change that caused it, and indexes and handlers need no second copy.
type Store struct {
	form
	// Kind is nil if the type is not sharded.
	Kind  *Kind
	cache *Cache

	indexes ownerIndexes
	writes  pendingWrites
	// mustCatchUp is an epoch that every read needs, because of a write that no event is known to stand for.
	mustCatchUp atomic.Uint64
	// hasOwnHandlers is set once the program has asked for an informer, other than through a builder's watch.
	hasOwnHandlers atomic.Bool
	// mayNotGet is set once the server has refused a live Get, for want of the permission.
	mayNotGet atomic.Bool

	mu    sync.Mutex // guards the fields below
	parts []*part    // replaced, and never changed
	// ranges are the replica's, even if the store is whole.
	ranges shard.Set
	whole  bool
	// version rises before any object can leave the store without having been deleted.
	version uint64
}

func (s *Store) locator() shard.Locator {
	if s.Kind == nil {
		return anyLocator
	}
	return s.Kind.Locator
}

// isDeclared reports whether this is the form that the options name. If another cannot be cached, such as one that a
// reconcile reads as unstructured, only that read fails, as on a plain manager.
func (s *Store) isDeclared() bool { return s.Kind != nil && s.cache.Declared(s.Kind) == s }

// change applies a change of the parts or the ranges, and tells the parts.
func (s *Store) change(apply func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	apply()
	s.version++
	for _, p := range s.parts {
		if s.whole {
			p.Feed.SetRanges(shard.All())
		} else {
			p.Feed.SetRanges(s.ranges)
		}
		if s.Kind != nil {
			p.SetView(s.ranges)
		}
	}
}

// addPart also drops the parts that a custom cache has stopped by itself.
func (s *Store) addPart(p *part) {
	s.change(func() { s.parts = append(slices.DeleteFunc(slices.Clone(s.parts), (*part).IsStopped), p) })
}

func (s *Store) removeParts(removed []*part) {
	s.change(func() {
		s.parts = slices.DeleteFunc(slices.Clone(s.parts), func(p *part) bool { return slices.Contains(removed, p) })
	})
	for _, p := range removed {
		p.Feed.Close()
	}
}

func (s *Store) setRanges(ranges shard.Set) { s.change(func() { s.ranges = ranges }) }

func (s *Store) isWhole() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.whole
}

// widen makes the store hold every object from now on. It does not wait for them.
func (s *Store) widen(why cause) error {
	if s.isWhole() {
		return nil
	}
	if err := s.cache.fallbacks.note(s.form, s.Kind, toWhole, why); err != nil {
		return err
	}
	s.change(func() { s.whole = true })
	return nil
}

// partsIn returns the parts that may hold objects of a namespace, or all for "". The caller must not change the slice.
func (s *Store) partsIn(namespace string) []*part {
	s.mu.Lock()
	parts := s.parts
	s.mu.Unlock()
	if namespace == "" || len(parts) == 1 {
		return parts
	}
	var others []*part
	for _, p := range parts {
		switch selected := p.selection.Load(); {
		case selected == nil || selected.namespace == "":
			others = append(others, p)
		case selected.namespace == namespace:
			return []*part{p}
		}
	}
	return others
}

// NameOf leaves out the namespace if a sharded type has none, as the cache does. A mapped request may carry a child's.
func (s *Store) NameOf(namespace, name string) toolscache.ObjectName {
	if s.Kind != nil && !s.Kind.Namespaced {
		namespace = ""
	}
	return toolscache.NewObjectName(namespace, name)
}

// cached returns the stored object itself, or nil.
func (s *Store) cached(name toolscache.ObjectName) metav1.Object {
	for _, p := range s.partsIn(name.Namespace) {
		if obj := p.Store().Object(name); obj != nil {
			return obj
		}
	}
	return nil
}

// Point returns the point of an object that is cached, or whose removal a handler is being told of.
func (s *Store) Point(name toolscache.ObjectName) (point uint64, found bool) {
	for _, p := range s.partsIn(name.Namespace) {
		if point, found := p.Store().Point(name); found {
			return point, true
		}
	}
	return 0, false
}

// In yields the cached objects that lie in ranges, with their points.
func (s *Store) In(ranges shard.Set) iter.Seq2[metav1.Object, uint64] {
	return func(yield func(metav1.Object, uint64) bool) {
		for _, p := range s.partsIn("") {
			for obj, point := range p.Store().In(ranges) {
				if !yield(obj, point) {
					return
				}
			}
		}
	}
}

// Scope describes the namespaces and selectors of the store's informers. It is "" until each has made a request.
func (s *Store) Scope() string {
	var selections []string
	for _, p := range s.partsIn("") {
		selected := p.selection.Load()
		if selected == nil {
			return ""
		}
		// The terms of a field selector that was made from a map come in no fixed order.
		fields := slices.Sorted(strings.SplitSeq(selected.fields, ","))
		selections = append(selections, fmt.Sprintf("%q %q %q", selected.namespace, selected.labels, fields))
	}
	slices.Sort(selections)
	return strings.Join(selections, "\n")
}

// A sight is the state of the parts that a read concerns. It is taken before the read.
type sight struct {
	parts []*part
	// The parts are all meant to hold held, and do hold synced as of an epoch.
	held, synced shard.Set
	asOf         epoch
	whole        bool
	version      uint64
}

func (s *Store) look(namespace string) sight {
	s.mu.Lock()
	v := sight{held: s.ranges, synced: shard.All(), asOf: math.MaxUint64, whole: s.whole, version: s.version}
	s.mu.Unlock()
	if v.parts = s.partsIn(namespace); v.whole {
		v.held = shard.All()
	}
	for _, p := range v.parts {
		v.asOf = min(v.asOf, epoch(p.caughtUp.Load()))
		v.synced = v.synced.Intersect(p.Feed.State().Synced)
	}
	return v
}

// isStill reports whether a sight holds after the read too.
func (s *Store) isStill(v sight) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.version == v.version
}

// sync waits until the parts hold a region, or it is no longer meant to be held.
func (s *Store) sync(ctx context.Context, parts []*part, where region, patience feed.Patience) error {
	return each(ctx, parts, func(ctx context.Context, p *part) error {
		err := p.Feed.WaitForSync(ctx, where.ranges(), func(trouble feed.Trouble) bool {
			return s.cache.untilBroken(trouble) && (patience == nil || patience(trouble))
		})
		switch {
		case errors.Is(err, feed.ErrNotOwned):
			return nil
		case err == nil && p.IsStopped() && slices.Contains(s.partsIn(""), p):
			return fmt.Errorf("the cache of %s has stopped", s.form)
		default:
			return err
		}
	})
}
