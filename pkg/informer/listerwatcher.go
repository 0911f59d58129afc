package informer

import (
	"context"
	"errors"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
)

// ListerWatcher feeds one shard to one cache.Reflector, for programs with a store of their own.
//
// It keeps no objects. So when it evicts one, or finds in a relist that one is gone, the object passed to the store's
// Delete has only a namespace, name and UID. IsEviction tells the two cases apart. Errors after the first list go to
// cache.DefaultWatchErrorHandler, and are retried.
type ListerWatcher struct {
	feed  *feed.Feed
	leave func()
	// relay is nil until a list has succeeded.
	relay *relay
}

// listingKey marks the context of a list, whose first error is returned and not retried.
type listingKey struct{ of *ListerWatcher }

// NewListerWatcher returns a ListerWatcher that follows the Shard's ranges until Close is called.
func NewListerWatcher(s *Shard, config Config) (*ListerWatcher, error) {
	f, err := s.newFeed(config)
	if err != nil {
		return nil, err
	}
	lw := &ListerWatcher{feed: f, leave: s.add(f, nil)}
	// It never runs. The error handler wants one, to name the type.
	reflector := cache.NewReflectorWithOptions(lw, config.Source.Object, nil,
		cache.ReflectorOptions{Name: "sharded " + config.Resource.GroupResource().String()})
	f.OnError = func(ctx context.Context, err error) {
		if fail, isListing := ctx.Value(listingKey{lw}).(context.CancelCauseFunc); isListing {
			fail(err)
		} else {
			cache.DefaultWatchErrorHandler(ctx, reflector, err)
		}
	}
	return lw, nil
}

// Close leaves the Shard, whose WaitForSync would otherwise wait for a Reflector that has stopped.
func (lw *ListerWatcher) Close() { lw.leave() }

// ListWithContext returns the whole shard as one generic list. It ignores the options.
func (lw *ListerWatcher) ListWithContext(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	lw.relay = nil
	lw.feed.Reset()
	first := &firstList{relay: relay{feed: lw.feed}}
	if err := lw.feed.Run(context.WithValue(ctx, listingKey{lw}, fail), first); !errors.Is(err, errListed) {
		return nil, context.Cause(ctx)
	}
	lw.relay = new(first.relay) // A pointer into first would keep the listed objects.
	return &first.list, nil
}

// WatchWithContext goes on from where the list or the last watch ended. It ignores the options.
func (lw *ListerWatcher) WatchWithContext(ctx context.Context, _ metav1.ListOptions) (watch.Interface, error) {
	r := lw.relay
	if r == nil {
		return nil, errors.New("a sharded ListerWatcher must list before it watches")
	}
	ctx, cancel := context.WithCancel(ctx)
	w := relayedWatch{events: make(chan watch.Event), cancel: cancel, ended: make(chan struct{})}
	r.events = w.events
	go func() {
		defer close(w.ended)
		defer close(w.events)
		_ = lw.feed.Run(ctx, r) // It ends only with ctx.
	}()
	return w, nil
}

// relayedWatch is one run of the feed.
type relayedWatch struct {
	events chan watch.Event
	cancel context.CancelFunc
	ended  chan struct{}
}

func (w relayedWatch) ResultChan() <-chan watch.Event { return w.events }

func (w relayedWatch) Stop() {
	w.cancel()
	<-w.ended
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
