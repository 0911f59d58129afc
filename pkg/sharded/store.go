package sharded

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/singleflight"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/internal/catchup"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// store is what the manager's cache holds of one form of one type.
//
// A sharded store that must answer for more than the shard is widened: its own informers are given
// every range. Events and reads then still come from one watch, so a reconcile always
// sees the change that caused it, and indexes and handlers need no second copy.
type store struct {
	form
	stores *stores
	// kind and shard are nil if the store is filled by stock informers, which hold everything.
	kind  *kind
	shard *informer.Shard

	fresh     atomic.Pointer[freshness]
	whole     atomic.Bool
	refreshes singleflight.Group
	// listError is the outcome of the latest list.
	listError atomic.Pointer[error]
	indexes   ownerIndexes
	writes    pendingWrites

	mu    sync.Mutex
	parts []*part
	// ranges are the replica's, even if the store is whole.
	ranges shard.Set
	// following holds, for each catch-up in progress, the ranges that have been cached ever since it began.
	following map[*shard.Set]struct{}
	viewers   map[toolscache.ResourceEventHandlerRegistration]*shardHandler
}

// part is one informer of a store. There is one for each namespace that the cache is limited to.
type part struct {
	toolscache.SharedIndexInformer
	lister    toolscache.ListerWithContext
	transform toolscache.TransformFunc
	// present is a context that ends when the informer is removed from the cache.
	present context.Context
	remove  context.CancelFunc
}

// catchUp waits until a stock informer shows every earlier write. It succeeds if the informer is removed meanwhile.
func (p *part) catchUp(ctx context.Context) error {
	waiting, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.present, cancel)()
	if !toolscache.WaitFor(waiting, "", p.HasSyncedChecker()) {
		return ctx.Err()
	}
	err := catchup.Wait(waiting, p.lister, p.GetStore())
	// A type that is no longer served has no writes to wait for.
	if p.present.Err() != nil || apierrors.IsNotFound(err) {
		return ctx.Err()
	}
	return err
}

// SetTransform keeps the transform for live reads too.
func (p *part) SetTransform(transform toolscache.TransformFunc) error {
	if err := p.SharedIndexInformer.SetTransform(transform); err != nil {
		return err
	}
	p.transform = transform
	return nil
}

func (s *store) addPart(p *part) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.parts = append(slices.Clip(s.parts), p)
}

func (s *store) removeParts(removed []*part) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.parts = slices.DeleteFunc(slices.Clone(s.parts), func(p *part) bool { return slices.Contains(removed, p) })
	s.listError.Store(nil)
	for _, p := range removed {
		p.remove()
	}
}

// currentParts returns a slice that is never changed.
func (s *store) currentParts() []*part {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.parts
}

func (s *store) contents() (stores []toolscache.Store) {
	for _, p := range s.currentParts() {
		stores = append(stores, p.GetStore())
	}
	return stores
}

// nameOf leaves out the namespace if the type has none, as the cache does. A mapped request may carry a child's.
func (s *store) nameOf(namespace, name string) toolscache.ObjectName {
	if !s.kind.namespaced {
		namespace = ""
	}
	return toolscache.NewObjectName(namespace, name)
}

// cached returns the stored object itself, or nil.
func (s *store) cached(name toolscache.ObjectName) client.Object {
	for _, p := range s.currentParts() {
		if obj, found, _ := p.GetStore().GetByKey(name.String()); found {
			return obj.(client.Object)
		}
	}
	return nil
}

func (s *store) replicaRanges() shard.Set {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ranges
}

func (s *store) setRanges(ranges shard.Set) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ranges = ranges
	if s.whole.Load() {
		s.reshardViewersLocked()
		return
	}
	// Mark lost ranges as not fresh before their objects are evicted, or a reader could take an eviction for NotFound.
	s.fresh.Store(new(s.fresh.Load().within(ranges)))
	for followed := range s.following {
		*followed = followed.Intersect(ranges)
	}
	s.shard.SetRanges(ranges)
}

func (s *store) reshardViewersLocked() {
	for _, viewer := range s.viewers {
		go viewer.reshard() // It calls the program's handler, which may be slow.
	}
}

// widen makes the store hold every object from now on. It does not wait for them.
func (s *store) widen(why cause) error {
	s.mu.Lock() // Another call may have set whole, and not yet the ranges.
	whole := s.whole.Load()
	s.mu.Unlock()
	if whole {
		return nil
	}
	if err := s.stores.fallbacks.note(s.form, s.kind, toWhole, why); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.whole.Swap(true) {
		s.shard.SetRanges(shard.All())
		s.reshardViewersLocked() // A range that was just lost may now never be evicted.
	}
	return nil
}

// catchUp returns once the ranges show every earlier write, and records them as fresh as of an epoch, which must have
// begun before the call.
func (s *store) catchUp(ctx context.Context, ranges shard.Set, asOf epoch) error {
	followed := ranges
	s.mu.Lock()
	s.following[&followed] = struct{}{}
	s.mu.Unlock()

	err := s.awaitInformers(ctx, ranges)

	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.following, &followed)
	if err == nil {
		s.fresh.Store(new(s.fresh.Load().with(followed, asOf)))
	}
	return err
}

func (s *store) awaitInformers(ctx context.Context, ranges shard.Set) error {
	if s.shard != nil {
		return s.shard.CatchUp(ctx, ranges)
	}
	for _, p := range s.currentParts() {
		if err := p.catchUp(ctx); err != nil {
			return err
		}
	}
	return nil
}

// refresh catches up the cached ranges that are not fresh as of an epoch. Concurrent readers share one attempt, which
// may have been started for an earlier epoch, so each must check freshness again afterwards.
func (s *store) refresh(ctx context.Context, needed epoch) error {
	attempt := s.refreshes.DoChan("", func() (any, error) { return nil, s.refreshNow(s.stores.lifetime, needed) })
	select {
	case result := <-attempt:
		if result.Err == nil || errors.Is(result.Err, informer.ErrNotOwned) {
			return nil
		}
		return fmt.Errorf("bringing the cache of %s up to date: %w", s.form, result.Err)
	case <-ctx.Done():
		return fmt.Errorf("waiting for the cache of %s: %w", s.form, ctx.Err())
	}
}

func (s *store) refreshNow(ctx context.Context, needed epoch) error {
	held, whole := s.fresh.Load().since(0), s.whole.Load()
	if whole {
		held = shard.All()
	}
	stale := held.Difference(s.fresh.Load().since(needed))
	if stale.IsEmpty() {
		return nil
	}
	if whole {
		// The list of the ranges that widen added is not enough. It may have begun before a write that the reader must
		// see, and it misses an object that has just moved to one of the other ranges.
		stale = shard.All()
	}
	return s.catchUp(ctx, stale, s.stores.epoch())
}
