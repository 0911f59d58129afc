package objectcache

import (
	"slices"
	"time"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/holding"
	"github.com/kubeshard/kubeshard/internal/stream/mirror"
)

// viewInformer is an informer as GetCache gives it. It decides which events each handler needs, and holds the type
// whole where the shard is not enough for that.
type viewInformer struct {
	cache.Informer
	store     *Store
	shardOnly bool
	watch     *Watch // may be nil
}

// viewSharedInformer is a viewInformer that is still a SharedIndexInformer, for programs that make listers of it.
type viewSharedInformer struct {
	viewInformer
	deeper
}

// deeper embeds the part one level down, so that the methods of viewInformer take precedence over the part's.
type deeper struct{ *part }

func (v viewInformer) AddEventHandler(
	h toolscache.ResourceEventHandler,
) (toolscache.ResourceEventHandlerRegistration, error) {
	return v.AddEventHandlerWithOptions(h, toolscache.HandlerOptions{})
}

func (v viewInformer) AddEventHandlerWithResyncPeriod(
	h toolscache.ResourceEventHandler, period time.Duration,
) (toolscache.ResourceEventHandlerRegistration, error) {
	return v.AddEventHandlerWithOptions(h, toolscache.HandlerOptions{ResyncPeriod: &period})
}

func (v viewInformer) AddEventHandlerWithOptions(
	h toolscache.ResourceEventHandler, options toolscache.HandlerOptions,
) (toolscache.ResourceEventHandlerRegistration, error) {
	sub, s, kind := subscription{ResourceEventHandler: h, watch: v.watch}, v.store, describeHandler(h)
	var err error
	switch {
	case s.Kind == nil:
	case s.cache.ByNamespace() && (v.watch != nil || kind.isGuarded):
		sub = s.subscribeByNamespace(sub, kind.withinShard)
	case v.watch != nil && v.watch.Vouched:
	case kind.withinShard && s.liesApartFromParents():
		err = v.pin(childElsewhere)
	case kind.withinShard && !s.cache.ByNamespace():
	case kind.isSource && s.cache.ByNamespace():
		err = v.pin(unshardedController)
	case kind.isSource:
		err = v.pin(mappedWatch)
	case v.shardOnly && s.followsShare():
		sub.lists, sub.changes = mirror.Own, mirror.Own
	default:
		err = v.pin(ownHandler)
	}
	if err != nil {
		return nil, err
	}
	if v.watch == nil || v.watch.Late || sub.relayed {
		s.causesLetters.Store(true)
	}
	return v.Informer.AddEventHandlerWithOptions(sub, options)
}

// pin waits for the other shards' objects if the informer is running, so that a new handler has had them when its
// registration says that it has synced.
func (v viewInformer) pin(why cause) error {
	if err := v.store.pin(why); err != nil {
		return err
	}
	running := slices.DeleteFunc(slices.Clone(v.store.partsIn("")), func(p *part) bool { return !p.HasStarted() })
	return feed.UnlessBroken(v.store.sync(v.store.cache.lifetime, running, holding.Anywhere, nil))
}

// GetIndexer implements cache.SharedIndexInformer.
func (v viewSharedInformer) GetIndexer() toolscache.Indexer {
	switch s := v.store; {
	case !s.followsShare():
		return v.part.GetIndexer()
	case v.shardOnly:
		return s.holding.ShardOnly(v.part.Informer)
	default:
		return s.holding.Indexer(v.part.Informer, s.borrowForLister)
	}
}

// GetStore implements cache.SharedInformer.
func (v viewSharedInformer) GetStore() toolscache.Store { return v.GetIndexer() }

// liesApartFromParents reports whether the type is in Options.Owns, and yet has a key that follows no For type.
func (s *Store) liesApartFromParents() bool {
	for _, parent := range s.cache.listed {
		if parent.Reconciled && s.Kind.follows(parent) {
			return false
		}
	}
	return s.Kind.owned
}
