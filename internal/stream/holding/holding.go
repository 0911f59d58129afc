// Package holding decides which ranges the informers of one type hold: the replica's own, and those that it has
// borrowed to answer reads outside its shard.
//
// A loan is one more range in the same informers, and no second cache. Events and reads so come from one watch, a
// reconcile sees the change that caused it, and indexes and handlers need no second copy.
package holding

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/mirror"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Holding is safe for concurrent use. Its methods do not block.
type Holding struct {
	lifetime context.Context
	patience feed.Patience

	// mu guards the fields below. A feed's lock may be taken under it, and the program's code never runs under it.
	mu        sync.Mutex
	informers []*mirror.Informer // replaced, and never changed
	state     State
	ledger    ledger
	sweeping  bool
}

// State is what the informers are meant to hold.
type State struct {
	// Own and Covered are as they were last set. Held is those, and the loans.
	Own, Covered, Held shard.Set
	// Whole is set while Held is everything whatever the replica owns, and Pinned if that will not end.
	Whole, Pinned bool
	WasWhole      bool
	// Version rises before any object can leave an informer without having been deleted.
	Version uint64
}

// New returns a Holding of nothing. Its waits for an informer have the patience, and end with lifetime.
func New(lifetime context.Context, patience feed.Patience) *Holding {
	return &Holding{lifetime: lifetime, patience: patience, ledger: newLedger()}
}

// State returns a copy.
func (h *Holding) State() State {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.state
}

func (h *Holding) change(apply func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	apply()
	h.tellLocked()
}

func (h *Holding) tellLocked() {
	s := &h.state
	s.Version++
	followed := s.Own.Union(s.Covered).Union(h.ledger.points())
	if s.Held, s.Whole = followed, s.Pinned || h.ledger.lendsAll(); s.Whole {
		s.Held, s.WasWhole = shard.All(), true
	}
	for _, informer := range h.informers {
		informer.SetViews(mirror.Views{mirror.Own: s.Own, mirror.Covered: s.Covered, mirror.Followed: followed})
		informer.Feed.SetRanges(s.Held)
	}
}

// Add makes an informer hold the ranges. It also forgets the informers that have stopped.
func (h *Holding) Add(informer *mirror.Informer) {
	h.change(func() {
		h.informers = append(slices.DeleteFunc(slices.Clone(h.informers), (*mirror.Informer).IsStopped), informer)
	})
}

// Remove is for an informer that will not run again.
func (h *Holding) Remove(informer *mirror.Informer) {
	h.change(func() {
		h.informers = slices.DeleteFunc(slices.Clone(h.informers), func(i *mirror.Informer) bool { return i == informer })
	})
	informer.Feed.Close()
}

// SetRanges sets the views mirror.Own and mirror.Covered.
func (h *Holding) SetRanges(own, covered shard.Set) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := &h.state; !own.Equal(s.Own) || !covered.Equal(s.Covered) {
		s.Own, s.Covered = own, covered
		h.tellLocked()
	}
}

// Pin makes the informers hold every object from now on.
func (h *Holding) Pin() { h.change(func() { h.state.Pinned = true }) }

// Read notes a read of a region that is not the replica's own. That may start a loan, or make one last longer.
func (h *Holding) Read(where Region, terms Terms) Outcome {
	h.mu.Lock()
	defer h.mu.Unlock()
	outcome := h.ledger.read(where, terms, time.Now())
	if outcome == Lent {
		h.tellLocked()
	}
	if !h.sweeping && !h.ledger.isEmpty() {
		h.sweeping = true
		go h.sweep()
	}
	return outcome
}

// Loans returns how many regions are borrowed.
func (h *Holding) Loans() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.ledger.loans)
}

// sweep ends idle loans, for as long as there are any.
func (h *Holding) sweep() {
	for again := true; again; {
		select {
		case <-h.lifetime.Done():
			return
		case <-time.After(Window / 4):
		}
		now := time.Now()
		h.mu.Lock()
		informers := h.informers
		watched := !h.state.Own.IsEmpty() && slices.ContainsFunc(informers, (*mirror.Informer).HasHandlers)
		due := h.ledger.due(now, watched)
		h.mu.Unlock()
		if len(due) > 0 {
			h.drain(informers)
		}
		h.mu.Lock()
		if h.ledger.end(now, watched); len(due) > 0 {
			h.tellLocked()
		}
		again = !h.ledger.isEmpty()
		h.sweeping = again
		h.mu.Unlock()
	}
}

// drain gives the handlers every change so far. The last read of a loan may have come from a watch that was behind, and
// only the event that it had missed will set that right.
func (h *Holding) drain(informers []*mirror.Informer) {
	for _, informer := range informers {
		if informer.HasHandlers() && informer.Feed.CatchUp(h.lifetime, h.patience) == nil {
			_ = informer.WaitForHandlers(h.lifetime) // It fails only once nothing is needed any more.
		}
	}
}
