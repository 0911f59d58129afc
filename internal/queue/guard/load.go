package guard

import (
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Cached is the objects of one sharded type, and the Locator of their key.
type Cached struct {
	Objects
	Locator shard.Locator
}

func (g *Guard[T]) cached() (all []Cached) {
	if g.config.Others != nil {
		all = g.config.Others()
	}
	return append(all, Cached{g.config.Objects, g.config.Locator})
}

// Cached returns every cache that is known to be sharded, once.
func (s *Set) Cached() (all []Cached) {
	if s.host != nil {
		return s.host.Cached()
	}
	seen := map[Objects]bool{}
	for _, g := range s.members() {
		for _, own := range g.cached() {
			if !seen[own.Objects] {
				all, seen[own.Objects] = append(all, own), true
			}
		}
	}
	return all
}

// Waiting counts the requests that wait for a worker. Those with a delay are left out.
type Waiting struct {
	Total int
	// ByPoint leaves out the requests that were enqueued because their range was gained. Backlog counts those, if their
	// queue's last gain is recent.
	ByPoint map[uint64]int
	Backlog int
}

// Waiting takes a gain for recent if it was after gainedSince.
func (s *Set) Waiting(gainedSince time.Time) Waiting {
	waiting := Waiting{ByPoint: map[uint64]int{}}
	for _, g := range s.members() {
		g.count(&waiting, gainedSince)
	}
	return waiting
}

func (g *Guard[T]) count(into *Waiting, gainedSince time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	owned := g.set.admitter().Opened()
	for _, r := range g.ready.All() {
		if r.backoff || !owned.Contains(r.point) {
			continue
		}
		into.Total++
		if !r.gained {
			into.ByPoint[r.point]++
		} else if g.gainedAt.After(gainedSince) {
			into.Backlog++
		}
	}
}
