// Package mirror is a cache.SharedIndexInformer whose store and event handlers follow a feed.
//
// A stock informer can be told only what an API server says. This one also knows each object's point, that an eviction
// is no deletion, that a gained range is an initial list, and how far each handler has got.
package mirror

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/sharding"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
)

// Informer is safe for concurrent use.
type Informer struct {
	// This informer never runs. It provides the indexer, and keeps Informer complete when client-go adds a method.
	cache.SharedIndexInformer
	Feed *feed.Feed
	// OnStop, if set, is called when Run returns.
	OnStop func()

	store  *Store
	resync time.Duration
	// reflector never runs either. Error handlers want one, to name the type.
	reflector        *cache.Reflector
	mutations        cache.MutationDetector
	synced           *checker
	started, stopped atomic.Bool
	// promised is set once readers may take the informer to be running. began is closed when it is.
	promised    atomic.Bool
	began       chan struct{}
	hasHandlers atomic.Bool
	// viewChange is nil unless views is about to change.
	viewChange atomic.Pointer[viewChange]

	// mu makes a change of the store and the notifications of it one step, and guards the fields below. The program's
	// index functions run under it, so nothing that must not block may take it. The locks of the store, of the feed and
	// of a listener may be taken under it.
	mu        sync.Mutex
	listeners []*Listener
	views     Views
	// peak is the most objects that the indexer has held since it was last built, and size how many it holds.
	peak, size int
	// running counts the listeners' goroutines, which start once the informer has.
	running   sync.WaitGroup
	listening bool
}

// New returns an informer that the caller runs. The example is an object of the type before any transform.
func New(f *feed.Feed, example runtime.Object, resync time.Duration, indexers cache.Indexers) *Informer {
	name := "sharded " + cmp.Or(f.Source.Resource.GroupResource().String(), fmt.Sprintf("%T", example))
	if indexers == nil {
		indexers = cache.Indexers{}
	}
	i := &Informer{
		SharedIndexInformer: cache.NewSharedIndexInformer(&cache.ListWatch{}, example, 0, indexers),
		Feed:                f, resync: resync, synced: newChecker(name), mutations: cache.NewCacheMutationDetector(name),
		reflector: cache.NewReflectorWithOptions(&cache.ListWatch{}, example, nil, cache.ReflectorOptions{Name: name}),
	}
	i.began = make(chan struct{})
	i.store = &Store{Indexer: i.SharedIndexInformer.GetIndexer(), feed: f}
	_ = i.SetWatchErrorHandlerWithContext(nil) // It has not started.
	return i
}

// Run implements cache.SharedInformer.
func (i *Informer) Run(stop <-chan struct{}) { i.RunWithContext(wait.ContextForChannel(stop)) }

// RunWithContext implements cache.SharedInformer.
func (i *Informer) RunWithContext(ctx context.Context) {
	if i.started.Swap(true) {
		klog.FromContext(ctx).Info("Ignoring a second run of an informer", "name", i.synced.name)
		return
	}
	close(i.began)
	go i.mutations.Run(ctx.Done())
	i.startListeners()
	_ = i.Feed.Run(ctx, sink{i}) // It ends only with ctx.
	i.Feed.Close()
	if i.OnStop != nil {
		i.OnStop()
	}
	i.stopListeners()
}

var errStarted = errors.New("informer has already started")

// SetTransform implements cache.SharedInformer.
func (i *Informer) SetTransform(transform cache.TransformFunc) error {
	if i.started.Load() {
		return errStarted
	}
	i.Feed.Transform = nil
	if transform == nil {
		return nil
	}
	i.Feed.Transform = func(obj runtime.Object) (runtime.Object, error) {
		result, err := transform(obj)
		if err != nil {
			return nil, fmt.Errorf("transform: %w", err)
		}
		transformed, isObject := result.(runtime.Object)
		if _, hasMetadata := result.(metav1.Object); !isObject || !hasMetadata {
			return nil, fmt.Errorf("the transform returned a %T, and a sharded informer needs a runtime.Object with metadata",
				result)
		}
		return transformed, nil
	}
	return nil
}

// SetWatchErrorHandler implements cache.SharedInformer.
func (i *Informer) SetWatchErrorHandler(handler cache.WatchErrorHandler) error {
	return i.SetWatchErrorHandlerWithContext(func(_ context.Context, r *cache.Reflector, err error) { handler(r, err) })
}

// SetWatchErrorHandlerWithContext implements cache.SharedInformer.
func (i *Informer) SetWatchErrorHandlerWithContext(handler cache.WatchErrorHandlerWithContext) error {
	if i.started.Load() {
		return errStarted
	}
	if handler == nil {
		handler = cache.DefaultWatchErrorHandler
	}
	i.Feed.OnError = func(ctx context.Context, err error) { handler(ctx, i.reflector, err) }
	return nil
}

// SetShardSelector implements cache.SharedInformer of client-go v0.38.
func (i *Informer) SetShardSelector(sharding.Selector) error {
	return errors.New("a sharded informer takes its ranges from its Shard, and no selector")
}

// GetStore implements cache.SharedInformer.
func (i *Informer) GetStore() cache.Store { return i.store }

// GetIndexer implements cache.SharedIndexInformer.
func (i *Informer) GetIndexer() cache.Indexer { return i.store }

// Store is GetStore with its own type.
func (i *Informer) Store() *Store { return i.store }

// GetController implements cache.SharedInformer.
func (i *Informer) GetController() cache.Controller { return controller{i} }

// HasSynced implements cache.SharedInformer. It covers the first ranges only.
func (i *Informer) HasSynced() bool { return cache.IsDone(i.synced) }

// HasSyncedChecker implements cache.SharedInformer.
func (i *Informer) HasSyncedChecker() cache.DoneChecker { return i.synced }

// LastSyncResourceVersion returns the revision that the watch has reached. A reshard never rewinds it.
func (i *Informer) LastSyncResourceVersion() string { return i.Feed.State().ResourceVersion }

// HasStarted reports whether Run has been called.
func (i *Informer) HasStarted() bool { return i.started.Load() }

// Promise says that the informer is about to run, and that the program may take it to be running already.
func (i *Informer) Promise() { i.promised.Store(true) }

// AwaitStart is HasStarted, but first waits for an informer that was promised, or until ctx ends.
func (i *Informer) AwaitStart(ctx context.Context) bool {
	if i.promised.Load() && !i.HasStarted() {
		select {
		case <-i.began:
		case <-ctx.Done():
		}
	}
	return i.HasStarted()
}

// HasHandlers reports whether a handler has ever been added.
func (i *Informer) HasHandlers() bool { return i.hasHandlers.Load() }

// IsStopped implements cache.SharedInformer.
func (i *Informer) IsStopped() bool { return i.stopped.Load() }

// controller reports an informer's progress, and cannot run it.
type controller struct{ *Informer }

func (controller) Run(<-chan struct{})            {}
func (controller) RunWithContext(context.Context) {}

// checker is a cache.DoneChecker.
type checker struct {
	name   string
	done   chan struct{}
	finish func()
}

func newChecker(name string) *checker {
	done := make(chan struct{})
	return &checker{name, done, sync.OnceFunc(func() { close(done) })}
}

func (c *checker) Name() string          { return c.name }
func (c *checker) Done() <-chan struct{} { return c.done }
