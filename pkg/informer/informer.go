package informer

import (
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/mirror"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Informer is a cache.SharedIndexInformer of one shard.
//
// The objects of a gained range reach handlers as an initial list.
// When a range is lost its objects leave the store, but handlers' OnDelete is not called: see EvictionHandler. An
// object that leaves the shard because its key value changed is reported as deleted, like one that stops matching a
// label selector. HasSynced covers the first ranges only; for later ones use Shard.WaitForSync.
//
// A lister holds the shard alone. Its Get fails with ErrNotOwned, and not NotFound, for a name that lies in another.
type Informer struct {
	cache.SharedIndexInformer
	shard  *Shard
	mirror *mirror.Informer
}

// New returns an informer that the caller runs. When that run ends, the informer has left its Shard. For a generated
// factory, use Register.
//
// A transform runs once for each object from the server, after the object's point has been computed, so it may drop any
// field. It must return a runtime.Object.
func New(s *Shard, config Config, resync time.Duration, indexers cache.Indexers) (*Informer, error) {
	f, err := s.newFeed(config)
	if err != nil {
		return nil, err
	}
	m := mirror.New(f, config.Source.Object, resync, indexers)
	m.Store().Strict, m.Store().Siblings, m.OnStop = true, s.stores, s.add(f, m)
	return &Informer{SharedIndexInformer: m, shard: s, mirror: m}, nil
}

// Owns reports whether an object, from wherever it came, lies in the Shard's ranges.
func (i *Informer) Owns(obj metav1.Object) (bool, error) {
	point, err := i.mirror.Feed.Source.Locator.Point(obj)
	return err == nil && i.shard.Ranges().Contains(point), err
}

// Get returns an object from the store, which the caller must not change. Unlike a lister, it
// says NotFound only if the object would be in the store if it existed. Otherwise the
// error is ErrNotOwned, ErrNotSynced or ErrNotInShard.
func (i *Informer) Get(namespace, name string) (runtime.Object, error) {
	f := i.mirror.Feed
	point, located := f.Source.Locator.PointOfName(namespace, name)
	objectName := cache.NewObjectName(namespace, name)
	// The range must be synced both before and after the lookup. Otherwise the object may be missing only because its
	// range was being gained or lost.
	before := f.State()
	item, found := i.mirror.Store().Object(objectName).(runtime.Object)
	if !found && f.State().Changes != before.Changes {
		return i.Get(namespace, name)
	}
	desired, synced := before.Ranges, before.Synced
	var err error
	switch {
	case located && !desired.Contains(point):
		err = ErrNotOwned
	case found:
		return item, nil
	case located && synced.Contains(point), synced.Equal(shard.All()):
		return nil, apierrors.NewNotFound(f.Source.Resource.GroupResource(), name)
	case located, !synced.Equal(desired):
		err = ErrNotSynced
	default:
		err = ErrNotInShard
	}
	return nil, fmt.Errorf("%s %s: %w", f.Source.Resource.GroupResource(), objectName, err)
}
