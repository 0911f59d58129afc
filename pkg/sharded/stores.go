package sharded

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type newInformerFunc = func(
	toolscache.ListerWatcher, runtime.Object, time.Duration, toolscache.Indexers,
) toolscache.SharedIndexInformer

// stores keeps track of everything in the manager's cache. It is the coordinator's Cache.
type stores struct {
	scheme    *runtime.Scheme
	kinds     map[schema.GroupKind]*kind
	fallbacks *fallbacks
	guards    *guard.Set
	// lifetime ends when the manager has stopped.
	lifetime context.Context
	newShard func(shard.Set) *informer.Shard
	// newStockInformer makes the informers of types that are not sharded.
	newStockInformer newInformerFunc

	// lastCheck points to the outcome of the latest Check.
	lastCheck atomic.Pointer[error]
	handoffs  atomic.Uint64
	// gains holds the epoch in which each range was gained.
	gains atomic.Pointer[freshness]

	mu     sync.RWMutex
	ranges shard.Set
	byForm map[form]*store
}

func (ss *stores) epoch() epoch { return epoch(ss.handoffs.Load()) }

// of returns the store of an object or a list. It starts no informer.
func (ss *stores) of(obj runtime.Object) (*store, error) {
	f, err := formOf(obj, ss.scheme)
	if err != nil {
		return nil, err
	}
	return ss.ofForm(f), nil
}

func (ss *stores) ofForm(f form) *store {
	ss.mu.RLock()
	s := ss.byForm[f]
	ss.mu.RUnlock()
	if s != nil {
		return s
	}
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if ss.byForm[f] == nil {
		ss.byForm[f] = ss.newStoreLocked(f)
	}
	return ss.byForm[f]
}

func (ss *stores) newStoreLocked(f form) *store {
	s := &store{
		form: f, stores: ss, kind: ss.kinds[f.gvk.GroupKind()], ranges: ss.ranges,
		following: map[*shard.Set]struct{}{}, viewers: map[toolscache.ResourceEventHandlerRegistration]*shardHandler{},
	}
	if s.kind != nil && f.representation == asMetadata {
		if _, err := s.kind.locator.Point(&metav1.PartialObjectMetadata{}); err != nil {
			ss.fallbacks.record(f, s.kind, toWhole, keyNotInMetadata)
			s.kind = nil
		}
	}
	held := ss.ranges
	if s.kind == nil || s.kind.whole {
		s.whole.Store(true)
		held = shard.All()
	}
	if s.kind != nil {
		s.shard = ss.newShard(held)
	}
	// A new store counts as fresh: its first list is a consistent read that is still to be made, and the cache blocks
	// reads until that has finished.
	s.fresh.Store(new(freshness{}.with(held, ss.epoch())))
	return s
}

// newInformer is the cache's NewInformer.
func (ss *stores) newInformer(
	lw toolscache.ListerWatcher, obj runtime.Object, resync time.Duration, indexers toolscache.Indexers,
) toolscache.SharedIndexInformer {
	s, err := ss.of(obj)
	if err != nil {
		return ss.newStockInformer(lw, obj, resync, indexers) // A custom cache has a scheme of its own.
	}
	requests := toolscache.ToListerWatcherWithContext(lw)
	observed := &toolscache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			if options.ResourceVersion == "0" {
				options.ResourceVersion = "" // Ask for a consistent read: a list at "0" may be arbitrarily stale.
			}
			list, err := requests.ListWithContext(ctx, options)
			s.listError.Store(&err)
			return list, err
		},
		WatchFuncWithContext: requests.WatchWithContext,
	}
	p := &part{lister: requests}
	p.present, p.remove = context.WithCancel(context.Background())
	defer s.addPart(p)
	if s.kind != nil {
		config := informer.Config{
			Resource: s.gvk.GroupVersion().WithResource(s.kind.resource.Resource),
			Source:   informer.Source{ListWatch: observed, Object: obj},
			Key:      s.kind.locator.Key(), Hash: s.kind.locator.Hash(),
		}
		p.SharedIndexInformer, err = informer.New(s.shard, config, resync, indexers)
		if err == nil {
			return p
		}
		ss.fallbacks.logger.Error(err, "Caching all objects of this type") // Holding too much is safe.
	}
	p.SharedIndexInformer = ss.newStockInformer(observed, obj, resync, indexers)
	return p.SharedIndexInformer
}

func (ss *stores) all() []*store {
	ss.mu.RLock()
	defer ss.mu.RUnlock()
	return slices.Collect(maps.Values(ss.byForm))
}

// eachSharded runs a call for all sharded stores at once.
func (ss *stores) eachSharded(ctx context.Context, call func(context.Context, *store) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, s := range ss.all() {
		if s.shard != nil {
			group.Go(func() error { return call(ctx, s) })
		}
	}
	return group.Wait()
}

// SetRanges implements coordinator.Cache.
func (ss *stores) SetRanges(ranges shard.Set) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if ranges.Equal(ss.ranges) {
		return
	}
	ss.ranges = ranges
	for _, s := range ss.byForm {
		if s.shard != nil {
			s.setRanges(ranges)
		}
	}
}

// WaitForSync implements coordinator.Cache.
func (ss *stores) WaitForSync(ctx context.Context, ranges shard.Set) error {
	return ss.eachSharded(ctx, func(ctx context.Context, s *store) error { return s.shard.WaitForSync(ctx, ranges) })
}

// CatchUp implements coordinator.Cache. It covers the gained ranges only. Whatever else a gained
// object's reconcile reads is caught up by that read, so a handoff does not wait for types that nobody reads.
func (ss *stores) CatchUp(ctx context.Context, ranges shard.Set) error {
	asOf := epoch(ss.handoffs.Add(1))
	if err := ss.eachSharded(ctx, func(ctx context.Context, s *store) error {
		return s.catchUp(ctx, ranges, asOf)
	}); err != nil {
		return err
	}
	ss.mu.Lock()
	defer ss.mu.Unlock()
	ss.gains.Store(new(ss.gains.Load().with(ranges, asOf)))
	return nil
}

// Check tells the coordinator whether the sharded types can be cached, in the forms that Options names. If another form
// cannot be, such as one that a reconcile reads as unstructured, only that read fails, as on a plain manager.
func (ss *stores) Check(ctx context.Context) error {
	err := ss.eachSharded(ctx, func(ctx context.Context, s *store) error {
		if declared, _ := ss.of(s.kind.object); declared != s {
			return nil
		}
		return s.shard.Check(ctx)
	})
	ss.lastCheck.Store(&err)
	return err
}

// AttachGuards implements guard.Host.
func (ss *stores) AttachGuards(guards *guard.Set) { ss.guards = guards }

// CatchUpGuarded implements guard.Host.
func (ss *stores) CatchUpGuarded(ctx context.Context, ranges shard.Set) error {
	return ss.eachSharded(ctx, func(ctx context.Context, s *store) error {
		if !s.kind.reconciled {
			return nil
		}
		return s.shard.CatchUp(ctx, ranges)
	})
}

// WaitForHandlers is an optional method of coordinator.Cache. It covers the types that CatchUpGuarded does.
func (ss *stores) WaitForHandlers(ctx context.Context) error {
	return ss.eachSharded(ctx, func(ctx context.Context, s *store) error {
		if !s.kind.reconciled {
			return nil
		}
		return s.shard.WaitForHandlers(ctx)
	})
}

// ShardedStores implements guard.Host.
func (ss *stores) ShardedStores() (all []guard.Stores) {
	for _, s := range ss.all() {
		if s.kind != nil {
			all = append(all, guard.Stores{Stores: s.contents(), Locator: s.kind.locator})
		}
	}
	return all
}

// CachesWhole implements guard.Host.
func (ss *stores) CachesWhole() bool {
	return slices.ContainsFunc(ss.all(), func(s *store) bool { return s.kind != nil && s.whole.Load() })
}

// FiltersLocally is for the coordinator's report.
func (ss *stores) FiltersLocally() bool {
	return slices.ContainsFunc(ss.all(), func(s *store) bool { return s.shard != nil && s.shard.FiltersLocally() })
}

// released calls a hook for each reconciled object in the ranges, in the form that Options.For names.
func (ss *stores) released(ranges shard.Set, hook func(client.Object)) {
	for _, k := range ss.kinds {
		s, err := ss.of(k.object)
		if err != nil || !k.reconciled {
			continue
		}
		for obj := range guard.ObjectsIn(s.contents(), k.locator, ranges) {
			hook(obj.(client.Object))
		}
	}
}
