package clientgo

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/holding"
	"github.com/kubeshard/kubeshard/internal/stream/mirror"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// informer is one type of a factory. Every type is registered before the program asks for any, so an informer sleeps
// until it is used: it makes no request, and counts as synced.
type informer struct {
	*mirror.Informer
	replica   *Replica
	holding   *holding.Holding
	selection Selection
	connect   connector

	use  func()
	used chan struct{}
	ran  atomic.Bool
	// namespaced is set before the informer is among its replica's caches.
	namespaced bool
	logWhole   sync.Once
	catchUps   rounds
}

// A connector finds a type on the server. It returns the means to list and watch it.
type connector func() (*meta.RESTMapping, cache.ListerWatcherWithContext, error)

func (r *Replica) newInformer(
	example runtime.Object, resync time.Duration, selection Selection, connect connector,
) *informer {
	// The resource is found when the informer runs.
	from := &source.Source{Locator: byNamespace, Discovery: r.discovery}
	i := &informer{
		Informer: mirror.New(feed.New(from), example, resync,
			cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}),
		replica: r, holding: holding.New(r.lifetime, r.caches.untilBroken), selection: selection, connect: connect,
		used: make(chan struct{}),
	}
	i.use = sync.OnceFunc(func() { close(i.used) })
	i.holding.Add(i.Informer)
	return i
}

func (i *informer) resource() string { return i.Feed.Source.Resource.GroupResource().String() }

func (i *informer) isUsed() bool {
	select {
	case <-i.used:
		return true
	default:
		return false
	}
}

func (i *informer) Run(stop <-chan struct{}) { i.RunWithContext(wait.ContextForChannel(stop)) }

func (i *informer) RunWithContext(ctx context.Context) {
	if i.Promise(); i.ran.Swap(true) {
		return
	}
	select {
	case <-i.used:
	case <-ctx.Done():
		return
	}
	if i.resolve(ctx) != nil {
		return
	}
	defer i.replica.caches.add(i)()
	i.Informer.RunWithContext(ctx)
}

// resolve waits for the type to be served, as a stock informer does. It fails only if ctx ends.
func (i *informer) resolve(ctx context.Context) error {
	backoff := wait.Backoff{Duration: time.Second, Factor: 2, Jitter: 1, Steps: 5, Cap: 30 * time.Second}
	return backoff.DelayFunc().Until(ctx, true, true, func(ctx context.Context) (bool, error) {
		mapping, lw, err := i.connect()
		if err != nil {
			utilruntime.HandleErrorWithContext(ctx, err, "Cannot find an informer's type on the server; trying again")
			i.replica.mapper.Reset()
			return false, nil
		}
		from := i.Feed.Source
		from.Resource, from.ListWatch = mapping.Resource, lw
		if i.namespaced = mapping.Scope.Name() == meta.RESTScopeNameNamespace; i.namespaced {
			i.OnStop = i.replica.modes.Count(from)
		} else {
			from.Locator = byName
			i.holding.SetRanges(shard.All(), shard.All())
			i.holding.Pin()
		}
		return true, nil
	})
}

func (i *informer) HasSynced() bool { return cache.IsDone(i.HasSyncedChecker()) }

func (i *informer) HasSyncedChecker() cache.DoneChecker {
	if i.isUsed() {
		return i.Informer.HasSyncedChecker()
	}
	i.Promise() // Should it be read after all, that read must wait for it.
	return asleep{}
}

// asleep is the cache.DoneChecker of an informer that is not used.
type asleep struct{}

func (asleep) Name() string { return "an informer that is not used" }

func (asleep) Done() <-chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}

func (i *informer) AddEventHandler(h cache.ResourceEventHandler) (cache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(h, cache.HandlerOptions{})
}

func (i *informer) AddEventHandlerWithResyncPeriod(
	h cache.ResourceEventHandler, period time.Duration,
) (cache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(h, cache.HandlerOptions{ResyncPeriod: &period})
}

// AddEventHandlerWithOptions gives a handler the changes of borrowed namespaces too. Work that has read one from a copy
// that was behind is so repeated, even if the namespace's owner did not know of that work yet.
//
// It gets none from a loan of the whole type. Handlers read in the namespaces of their events, which would so borrow
// those of every other type, and never give them back.
func (i *informer) AddEventHandlerWithOptions(
	h cache.ResourceEventHandler, options cache.HandlerOptions,
) (cache.ResourceEventHandlerRegistration, error) {
	i.use()
	l, err := i.Listen(h, mirror.ListenerOptions{
		HandlerOptions: options, Lists: mirror.Own, Changes: mirror.Followed, BeforeChanges: i.awaitWholeLoans,
	})
	if err != nil {
		return nil, err
	}
	return l, nil
}

func (i *informer) GetStore() cache.Store { return i.GetIndexer() }

func (i *informer) GetIndexer() cache.Indexer {
	i.use()
	return i.holding.Indexer(i.Informer, i.borrow)
}
