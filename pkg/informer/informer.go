package informer

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Informer is a cache.SharedIndexInformer of one shard.
//
// When a range is lost its objects leave the store, but handlers' OnDelete is not called: see EvictionHandler. An
// object that leaves the shard because its key value changed is reported as deleted, like one that stops matching a
// label selector. HasSynced covers the first ranges only; for later ones use Shard.WaitForSync.
type Informer struct {
	// Embedding keeps Informer complete when client-go adds to the interface.
	cache.SharedIndexInformer
	lw       *ListerWatcher
	resource schema.GroupVersionResource
	progress *progress
	handlers *handlerSet

	mu      sync.Mutex
	started bool
}

// New returns an informer that the caller runs. For a generated factory, use Register.
func New(s *Shard, config Config, resync time.Duration, indexers cache.Indexers) (*Informer, error) {
	lw, err := NewListerWatcher(s, config)
	if err != nil {
		return nil, err
	}
	if indexers == nil {
		indexers = cache.Indexers{}
	}
	i := &Informer{lw: lw, resource: config.Resource, progress: newProgress(), handlers: newHandlerSet()}
	// There is no example object, because a transform may change the type before the Reflector sees it.
	i.SharedIndexInformer = cache.NewSharedIndexInformerWithOptions(lw, nil, cache.SharedIndexInformerOptions{
		ResyncPeriod: resync, Indexers: indexers, ObjectDescription: lw.reflector.TypeDescription(),
	})
	lw.feed.Retain, lw.feed.RelayPassing, lw.feed.AwaitMarker = true, true, i.progress.await
	if _, err := i.SharedIndexInformer.AddEventHandlerWithResyncPeriod(i.progress, 0); err != nil {
		lw.Close()
		return nil, err
	}
	s.addInformer(i)
	return i, nil
}

// Run implements cache.SharedInformer.
func (i *Informer) Run(stop <-chan struct{}) { i.RunWithContext(wait.ContextForChannel(stop)) }

// RunWithContext implements cache.SharedInformer. When it returns, the informer has left its Shard.
func (i *Informer) RunWithContext(ctx context.Context) {
	if i.beforeStart(func() { i.started = true }) == nil {
		defer i.lw.Close()
	}
	i.SharedIndexInformer.RunWithContext(ctx)
}

func (i *Informer) beforeStart(change func()) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.started {
		return errors.New("informer has already started")
	}
	change()
	return nil
}

// SetTransform implements cache.SharedInformer. The transform runs once for each object from the server, after the
// object's point has been computed, so it may drop the field that is hashed. It must return a runtime.Object.
func (i *Informer) SetTransform(transform cache.TransformFunc) error {
	return i.beforeStart(func() {
		if transform == nil {
			i.lw.feed.Transform = nil
			return
		}
		i.lw.feed.Transform = func(obj runtime.Object) (runtime.Object, error) {
			result, err := transform(obj)
			if err != nil {
				return nil, fmt.Errorf("transform: %w", err)
			}
			transformed, ok := result.(interface {
				runtime.Object
				metav1.Object
			})
			if !ok {
				return nil, fmt.Errorf("the transform returned a %T, and a sharded informer needs a runtime.Object with metadata",
					result)
			}
			return transformed, nil
		}
	})
}

// SetWatchErrorHandler implements cache.SharedInformer.
func (i *Informer) SetWatchErrorHandler(handler cache.WatchErrorHandler) error {
	return i.SetWatchErrorHandlerWithContext(func(_ context.Context, r *cache.Reflector, err error) { handler(r, err) })
}

// SetWatchErrorHandlerWithContext implements cache.SharedInformer.
func (i *Informer) SetWatchErrorHandlerWithContext(handler cache.WatchErrorHandlerWithContext) error {
	if handler == nil {
		handler = cache.DefaultWatchErrorHandler
	}
	if err := i.beforeStart(func() {
		i.lw.feed.OnError = func(ctx context.Context, err error) { handler(ctx, i.lw.reflector, err) }
	}); err != nil {
		return err
	}
	return i.SharedIndexInformer.SetWatchErrorHandlerWithContext(handler)
}

// LastSyncResourceVersion returns the revision that the watch has reached. A reshard never rewinds it.
func (i *Informer) LastSyncResourceVersion() string { return i.lw.feed.ResourceVersion() }

// Owns reports whether an object, from wherever it came, lies in the Shard's ranges.
func (i *Informer) Owns(obj metav1.Object) (bool, error) {
	point, err := i.lw.locator.Point(obj)
	return err == nil && i.lw.shard.Ranges().Contains(point), err
}

// Get returns an object from the store, which the caller must not change. Unlike a lister, it
// says NotFound only if the object would be in the store if it existed. Otherwise the
// error is ErrNotOwned, ErrNotSynced or ErrNotInShard.
func (i *Informer) Get(namespace, name string) (runtime.Object, error) {
	point, located := i.lw.locator.PointOfName(namespace, name)
	objectName := cache.NewObjectName(namespace, name)
	// The range must be synced both before and after the lookup. Otherwise the object may be missing only because its
	// range was being gained or lost.
	changes := i.lw.feed.Changes()
	_, before := i.lw.feed.Ranges()
	item, found, err := i.GetStore().GetByKey(objectName.String())
	desired, after := i.lw.feed.Ranges()
	if !found && i.lw.feed.Changes() != changes {
		return i.Get(namespace, name) // The range may have been lost and gained again between the two checks.
	}
	synced := before.Intersect(after)
	switch {
	case err != nil:
	case located && !desired.Contains(point):
		err = ErrNotOwned
	case found:
		return item.(runtime.Object), nil
	case located && synced.Contains(point), synced.Equal(shard.All()):
		return nil, apierrors.NewNotFound(i.resource.GroupResource(), name)
	case located, !synced.Equal(desired):
		err = ErrNotSynced
	default:
		err = ErrNotInShard
	}
	return nil, fmt.Errorf("%s %s: %w", i.resource.GroupResource(), objectName, err)
}
