package guard

import (
	"time"

	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Stores is the caches of one type, and the Locator of its objects.
type Stores struct {
	Stores  []cache.Store
	Locator shard.Locator
}

func (g *Guard[T]) stores() Stores { return Stores{g.config.Stores(), g.config.Locator} }

// Stores returns every cache that is known to be sharded, once.
func (s *Set) Stores() (all []Stores) {
	if host, ok := s.cache.(Host); ok {
		return host.ShardedStores()
	}
	seen := map[cache.Store]bool{}
	for _, g := range s.members() {
		own := g.stores()
		for _, store := range own.Stores {
			if !seen[store] {
				all, seen[store] = append(all, Stores{[]cache.Store{store}, own.Locator}), true
			}
		}
	}
	return all
}

func (g *Guard[T]) countWaiting(into map[uint64]int, gainedSince time.Time) (backlog int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	owned := g.set.admitter().Opened()
	for item, r := range g.waiting {
		if _, gained := g.backlog[item]; !gained && !r.requeued && owned.Contains(r.point) {
			into[r.point]++
		}
	}
	for _, point := range g.backlog {
		if owned.Contains(point) && g.gainedAt.After(gainedSince) {
			backlog++
		}
	}
	return backlog
}

// Waiting counts the requests that wait for a worker, by point. Requests that were enqueued because their range was
// gained are left out of that. They are counted in backlog instead, if their queue's last gain was after gainedSince.
func (s *Set) Waiting(gainedSince time.Time) (byPoint map[uint64]int, backlog int) {
	byPoint = map[uint64]int{}
	for _, g := range s.members() {
		backlog += g.countWaiting(byPoint, gainedSince)
	}
	return byPoint, backlog
}

// CachesWhole reports whether a sharded type is known to be cached in full.
func (s *Set) CachesWhole() bool {
	host, ok := s.cache.(Host)
	return ok && host.CachesWhole()
}

func (g *Guard[T]) countQueued() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	owned, count := g.set.admitter().Opened(), len(g.backlog)
	for item, r := range g.waiting {
		if _, gained := g.backlog[item]; !gained && !r.requeued && owned.Contains(r.point) {
			count++
		}
	}
	return count
}

// Queued counts all requests that wait for a worker, except those made while their item was being worked on, which are
// taken for requeues.
func (s *Set) Queued() (count int) {
	for _, g := range s.members() {
		count += g.countQueued()
	}
	return count
}
