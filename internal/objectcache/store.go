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
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/holding"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Store is what one of the manager's caches holds of one form of one type.
type Store struct {
	form
	// Kind is nil if the type is not sharded.
	Kind    *Kind
	cache   *Cache
	in      *instance
	holding *holding.Holding

	indexes ownerIndexes
	writes  pendingWrites
	// reconciled points to an object of this form if a sharded controller reconciles that.
	reconciled atomic.Pointer[client.Object]
	// mustCatchUp is an epoch that every read needs, because of a write that no event is known to stand for.
	mustCatchUp atomic.Uint64
	// causesLetters is set once the store has a handler whose requests may be forwarded.
	causesLetters atomic.Bool
	// missesEchoes is set once it has a handler that hears no echo from a loan of the whole type.
	missesEchoes atomic.Bool
	// mayMapByState is set once it has a handler that may find objects by what this process's reconciles have noted. The
	// event's home cannot stand in for that.
	mayMapByState atomic.Bool
	// mayNotGet is set once the server has refused a live Get, for want of the permission.
	mayNotGet atomic.Bool

	mu       sync.Mutex // guards the fields below
	parts    []*part    // replaced, and never changed
	coverage coverage
}

func (s *Store) locator() shard.Locator {
	if s.Kind == nil {
		return anyLocator
	}
	return s.Kind.Locator
}

// followsShare reports whether the store is meant to hold a shard. A cluster-scoped type of a replica that owns
// namespaces is only reconciled in shards.
func (s *Store) followsShare() bool {
	return s.Kind != nil && (s.Kind.Namespaced || !s.cache.ByNamespace())
}

// MarkReconciled takes an object of the store's form.
func (s *Store) MarkReconciled(example client.Object) { s.reconciled.Store(&example) }

// IsReconciled reports whether MarkReconciled has been called.
func (s *Store) IsReconciled() bool { return s.reconciled.Load() != nil }

// IsDivided reports whether a replica's share decides which of the store's objects it holds, or which it reconciles.
func (s *Store) IsDivided() bool { return s.followsShare() || s.IsReconciled() }

// addPart also drops the parts that a custom cache has stopped by itself.
func (s *Store) addPart(p *part) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.parts = append(slices.DeleteFunc(slices.Clone(s.parts), (*part).IsStopped), p)
	s.holding.Add(p.Informer)
}

func (s *Store) removeParts(removed []*part) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.parts = slices.DeleteFunc(slices.Clone(s.parts), func(p *part) bool { return slices.Contains(removed, p) })
	s.coverage.watches = nil
	for _, p := range removed {
		s.holding.Remove(p.Informer)
	}
}

// pin makes the store hold every object from now on. It does not wait for them.
func (s *Store) pin(why cause) error {
	if s.holding.State().Pinned {
		return nil
	}
	if err := s.cache.fallbacks.note(s.form, s.Kind, toWhole, why); err != nil {
		return err
	}
	s.holding.Pin()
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
	holding.State
	parts []*part
	// The parts do hold synced, as of an epoch.
	synced shard.Set
	asOf   epoch
}

func (s *Store) look(namespace string) sight {
	v := sight{State: s.holding.State(), parts: s.partsIn(namespace), synced: shard.All(), asOf: math.MaxUint64}
	for _, p := range v.parts {
		v.asOf = min(v.asOf, epoch(p.caughtUp.Load()))
		v.synced = v.synced.Intersect(p.Feed.State().Synced)
	}
	return v
}

// isStill reports whether a sight holds after the read too.
func (s *Store) isStill(v sight) bool { return s.holding.State().Version == v.Version }

// sync waits until the parts hold a region, or it is no longer meant to be held.
func (s *Store) sync(ctx context.Context, parts []*part, where holding.Region, patience feed.Patience) error {
	return each(ctx, parts, func(ctx context.Context, p *part) error {
		err := p.Feed.WaitForSync(ctx, where.Ranges(), func(trouble feed.Trouble) bool {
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
