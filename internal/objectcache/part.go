package objectcache

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/mirror"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// part is one informer of a store. There is one for each namespace that the cache is limited to.
type part struct {
	*mirror.Informer
	store *Store
	// selection is nil until the informer has made a request.
	selection atomic.Pointer[selection]
	// caughtUp is the latest epoch before whose start all writes show in the synced ranges.
	caughtUp atomic.Uint64
	attempts singleflight.Group
}

// anyLocator is that of the types that are not sharded. Their points decide nothing.
var anyLocator, _ = shard.NewLocator(shard.UID, "")

func newPart(
	s *Store, resource schema.GroupVersionResource,
	lw toolscache.ListerWatcher, obj runtime.Object, resync time.Duration, indexers toolscache.Indexers,
) *part {
	c, p := s.cache, &part{store: s}
	from := &source.Source{
		ListWatch: p.amended(toolscache.ToListerWatcherWithContext(lw)), Resource: resource, Locator: s.locator(),
		Discovery: s.in.discovery, Moves: true,
	}
	p.Informer = mirror.New(feed.New(from), obj, resync, indexers)
	if s.followsShare() {
		from.RequireServer, p.OnStop = c.options.RequireServerFiltering, c.modes.Count(from)
	}
	p.caughtUp.Store(c.clock.Load()) // Its first list is a consistent read that is still to be made.
	return p
}

func (p *part) resource() string { return p.Feed.Source.Resource.GroupResource().String() }

// startCatchUp makes the part catch up with the present epoch, unless it is doing so already or is broken.
func (p *part) startCatchUp() <-chan singleflight.Result {
	c := p.store.cache
	asOf := c.clock.Load()
	return p.attempts.DoChan(strconv.FormatUint(asOf, 10), func() (any, error) {
		if p.caughtUp.Load() >= asOf {
			return nil, nil
		}
		err := p.Feed.CatchUp(c.lifetime, c.untilBroken)
		if err != nil && feed.UnlessBroken(err) == nil {
			c.fallbacks.logger.Error(err, "Going on with a cache that cannot be brought up to date", "type", p.store.form)
		} else if err != nil {
			return nil, err
		}
		for old := p.caughtUp.Load(); old < asOf && !p.caughtUp.CompareAndSwap(old, asOf); {
			old = p.caughtUp.Load()
		}
		return nil, nil
	})
}

// catchUp returns once the part shows the writes before an epoch that has begun, or is broken.
func (p *part) catchUp(ctx context.Context, needed epoch, patience feed.Patience) error {
	if epoch(p.caughtUp.Load()) >= needed {
		return nil
	}
	attempt, recheck := p.startCatchUp(), time.Tick(selfWait/4)
	for patience == nil || patience(p.Feed.Trouble()) {
		select {
		case result := <-attempt:
			return result.Err
		case <-recheck:
		case <-ctx.Done():
			return fmt.Errorf("waiting for the cache of %s: %w", p.store.form, ctx.Err())
		}
	}
	return feed.ErrTrouble
}
