package objectcache

import (
	"slices"
	"time"

	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
)

// viewInformer is an informer as GetCache gives it. If its type is sharded, a controller's source gets the
// events of every object, unless its handler is WithinShard. Any other handler gets those of the shard.
type viewInformer struct {
	cache.Informer
	store    *Store
	onLeader bool
	watch    *Watch // may be nil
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
	sub := subscription{ResourceEventHandler: h, watch: v.watch}
	var err error
	switch isSource, withinShard := describeHandler(h); {
	case v.store.Kind == nil, v.watch != nil && v.watch.Vouched:
	case withinShard && v.store.liesApartFromParents():
		err = v.widen(childElsewhere)
	case withinShard:
	case isSource:
		err = v.widen(mappedWatch)
	case v.onLeader:
		err = v.widen(leaderRead)
	default:
		sub.inView = true
	}
	if err != nil {
		return nil, err
	}
	return v.Informer.AddEventHandlerWithOptions(sub, options)
}

// widen waits for the other shards' objects if the informer is running, so that a new handler has had them when
// its registration says that it has synced.
func (v viewInformer) widen(why cause) error {
	if err := v.store.widen(why); err != nil {
		return err
	}
	running := slices.DeleteFunc(slices.Clone(v.store.partsIn("")), func(p *part) bool { return !p.HasStarted() })
	return unlessBroken(v.store.sync(v.store.cache.lifetime, running, anywhere, nil))
}

// GetIndexer implements cache.SharedIndexInformer. On the leader, a lister that is made from it shows every object.
func (v viewSharedInformer) GetIndexer() toolscache.Indexer {
	if v.onLeader {
		if err := v.widen(leaderRead); err != nil {
			v.store.cache.fallbacks.logger.Error(err, "A lister on the leader shows only the shard", "type", v.store.form)
		}
	}
	return v.part.GetIndexer()
}

// GetStore implements cache.SharedInformer.
func (v viewSharedInformer) GetStore() toolscache.Store { return v.GetIndexer() }

// liesApartFromParents reports whether the type is in Options.Owns, and yet has a key that follows no For type.
func (s *Store) liesApartFromParents() bool {
	for _, parent := range s.cache.kinds {
		if parent.Reconciled && s.Kind.follows(parent) {
			return false
		}
	}
	return s.Kind.owned
}
