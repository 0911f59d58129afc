package holding

import (
	"errors"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/mirror"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// StallLimit ends a read that waits for a transform or an index function, which may be the very caller of that read.
const StallLimit = 30 * time.Second

// Indexer returns an informer's indexer as it would be if the informer held every object, for listers. Before a read
// outside the replica's ranges it calls borrow, which must make the region held or fail, and then waits for the
// objects.
func (h *Holding) Indexer(informer *mirror.Informer, borrow func(Region) error) cache.Indexer {
	return &indexer{Store: informer.Store(), holding: h, informer: informer, borrow: borrow}
}

// ShardOnly returns an informer's indexer without the objects of other shards.
func (h *Holding) ShardOnly(informer *mirror.Informer) cache.Indexer {
	return &indexer{Store: informer.Store(), holding: h, informer: informer}
}

type indexer struct {
	*mirror.Store
	holding  *Holding
	informer *mirror.Informer
	borrow   func(Region) error // nil for the shard alone
}

// ShardOnly returns the indexer of the same informer that leaves out other shards.
func (x *indexer) ShardOnly() cache.Indexer { return x.holding.ShardOnly(x.informer) }

// read makes a call while the store holds a region. If it cannot, it makes the call all the same and returns why.
func (x *indexer) read(where Region, patience feed.Patience, call func()) (err error) {
	h, f := x.holding, x.informer.Feed
	for err == nil && x.borrow != nil && x.informer.AwaitStart(h.lifetime) && !x.informer.IsStopped() {
		if !where.IsIn(h.State().Own) {
			if err = x.borrow(where); err != nil {
				break
			}
		}
		if version := h.State().Version; where.IsIn(f.State().Synced) {
			if call(); h.State().Version == version {
				return nil
			}
			continue
		}
		err = f.WaitForSync(h.lifetime, where.Ranges(), func(trouble feed.Trouble) bool {
			return (patience == nil || patience(trouble)) && trouble.InProgram < StallLimit
		})
		if errors.Is(err, feed.ErrNotOwned) {
			err = nil
		}
	}
	call()
	return err
}

// hides reports whether an object is to be left out.
func (x *indexer) hides(key string) bool {
	if x.borrow != nil {
		return false
	}
	name, _ := cache.ParseObjectName(key)
	point, _ := x.Point(name)
	return !x.holding.State().Own.Contains(point)
}

func (x *indexer) hidesObject(obj any) bool {
	if x.borrow != nil {
		return false
	}
	key, _ := cache.MetaNamespaceKeyFunc(obj) // Every stored object has one.
	return x.hides(key)
}

func (x *indexer) regionOfIndex(index, value string) Region {
	if index == cache.NamespaceIndex && x.informer.AwaitStart(x.holding.lifetime) && x.Locator().Key() == shard.Namespace {
		point, _ := x.Locator().PointOfName(value, "")
		return At(point)
	}
	return Anywhere
}

func (x *indexer) GetByKey(key string) (item any, exists bool, err error) {
	name, err := cache.ParseObjectName(key)
	if err != nil || !x.informer.AwaitStart(x.holding.lifetime) { // Its key may be chosen only when it starts.
		return x.Store.GetByKey(key)
	}
	where := Anywhere
	if point, known := x.Locator().PointOfName(name.Namespace, name.Name); known {
		where = At(point)
	} else if item, exists, _ = x.Store.GetByKey(key); exists && !x.hides(key) {
		return item, true, nil
	}
	err = x.read(where, x.holding.patience, func() { item, exists, _ = x.Store.GetByKey(key) })
	if exists && !x.hides(key) {
		return item, true, nil
	}
	return nil, false, err
}

func (x *indexer) Get(obj any) (item any, exists bool, err error) {
	key, err := cache.MetaNamespaceKeyFunc(obj)
	if err != nil {
		return nil, false, err
	}
	return x.GetByKey(key)
}

// readAll is for the methods that can return no error. They wait even for a broken informer, since a part would be
// taken for the whole.
func readAll[T any](x *indexer, call func() []T) (items []T) {
	if err := x.read(Anywhere, nil, func() { items = call() }); err != nil {
		utilruntime.HandleErrorWithContext(x.holding.lifetime, err, "A lister cannot show every object")
	}
	return items
}

func (x *indexer) List() []any { return slices.DeleteFunc(readAll(x, x.Store.List), x.hidesObject) }

func (x *indexer) ListKeys() []string {
	return slices.DeleteFunc(readAll(x, x.Store.ListKeys), x.hides)
}

func (x *indexer) ListIndexFuncValues(index string) []string {
	return slices.DeleteFunc(readAll(x, func() []string { return x.Store.ListIndexFuncValues(index) }),
		func(value string) bool {
			keys, _ := x.Store.IndexKeys(index, value)
			return !slices.ContainsFunc(keys, func(key string) bool { return !x.hides(key) })
		})
}

// readIndex is for the methods that look up an index.
func readIndex[T any](x *indexer, where Region, call func() ([]T, error), hides func(T) bool) (items []T, err error) {
	if readErr := x.read(where, x.holding.patience, func() { items, err = call() }); readErr != nil {
		return nil, readErr
	}
	return slices.DeleteFunc(items, hides), err
}

func (x *indexer) Index(index string, obj any) ([]any, error) {
	where := Anywhere
	if accessor, err := meta.Accessor(obj); err == nil {
		where = x.regionOfIndex(index, accessor.GetNamespace())
	}
	return readIndex(x, where, func() ([]any, error) { return x.Store.Index(index, obj) }, x.hidesObject)
}

func (x *indexer) ByIndex(index, value string) ([]any, error) {
	return readIndex(x, x.regionOfIndex(index, value), func() ([]any, error) { return x.Store.ByIndex(index, value) },
		x.hidesObject)
}

func (x *indexer) IndexKeys(index, value string) ([]string, error) {
	return readIndex(x, x.regionOfIndex(index, value), func() ([]string, error) { return x.Store.IndexKeys(index, value) },
		x.hides)
}
