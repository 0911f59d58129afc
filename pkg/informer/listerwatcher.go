package informer

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/relay"
	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// ListerWatcher feeds one shard to one cache.Reflector, for programs with a store of their own.
//
// It keeps no objects. So when it evicts one, or finds in a relist that one is gone, the object passed to the store's
// Delete has only a namespace, name and UID. IsEviction tells the two cases apart. Errors after the first list go to
// cache.DefaultWatchErrorHandler, and are retried.
type ListerWatcher struct {
	shard   *Shard
	feed    *feed.Feed
	locator shard.Locator
	mode    *modeTracker
	// reflector never runs. Error handlers want one, to name the type.
	reflector *cache.Reflector
}

// NewListerWatcher returns a ListerWatcher that follows the Shard's ranges until Close is called.
func NewListerWatcher(s *Shard, config Config) (*ListerWatcher, error) {
	from, err := s.source(config)
	if err != nil {
		return nil, err
	}
	lw := &ListerWatcher{
		shard:   s,
		locator: from.Locator,
		mode:    &modeTracker{gauge: s.modes, source: from, logged: map[source.Mode]bool{}},
	}
	from.OnMode = lw.mode.set
	lw.feed = feed.New(from, feed.Consumer{
		OnError: func(ctx context.Context, err error) { cache.DefaultWatchErrorHandler(ctx, lw.reflector, err) },
	})
	lw.reflector = cache.NewReflectorWithOptions(lw, config.Source.Object, nil,
		cache.ReflectorOptions{Name: "sharded " + config.Resource.GroupResource().String()})
	s.add(lw.feed)
	return lw, nil
}

// Close leaves the Shard, whose WaitForSync would otherwise wait for a Reflector that has stopped.
func (lw *ListerWatcher) Close() {
	lw.shard.remove(lw.feed)
	lw.mode.set(context.Background(), "")
}

// ListWithContext returns the whole shard as one generic list. It ignores the options.
func (lw *ListerWatcher) ListWithContext(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	return lw.feed.ListWithContext(ctx, options)
}

// WatchWithContext goes on from where the list or the last watch ended. It ignores the options.
func (lw *ListerWatcher) WatchWithContext(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	return lw.feed.WatchWithContext(ctx, options)
}

// List implements cache.Lister.
func (lw *ListerWatcher) List(options metav1.ListOptions) (runtime.Object, error) {
	return lw.ListWithContext(context.Background(), options)
}

// Watch implements cache.Watcher.
func (lw *ListerWatcher) Watch(options metav1.ListOptions) (watch.Interface, error) {
	return lw.WatchWithContext(context.Background(), options)
}

// IsWatchListSemanticsUnSupported makes the Reflector call List, whether WatchList is on or off.
func (lw *ListerWatcher) IsWatchListSemanticsUnSupported() bool { return true }

// IsEviction reports whether the object passed to a store's Delete was removed because its range was lost. Such an
// object has not been deleted.
func IsEviction(obj any) bool {
	accessor, ok := obj.(metav1.Object)
	return ok && relay.RemovalOf(accessor) == relay.Evicted
}
