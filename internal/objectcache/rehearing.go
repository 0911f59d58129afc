package objectcache

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kubeshard/kubeshard/internal/stream/holding"
)

// rehearingPause lets events gather, since one catch-up serves all that came before it.
const rehearingPause = time.Second

// rehearings holds the events whose handlers have listed from a loan, until that loan has caught up.
type rehearings struct {
	// unexplained counts such Lists with a context that says nothing. Any handler that was running may have made them.
	unexplained atomic.Uint64

	mu sync.Mutex // guards the fields below; no other lock is taken under it
	// listed holds every store that has answered such a List.
	listed sets.Set[*Store]
	// next holds the events that no catch-up has begun for.
	next []rehearing
	// last is closed once all events so far have been heard again.
	last chan struct{}
}

type rehearing struct {
	relay *relay
	call  func()
}

// noteCachedList is called for each List that the cache has answered.
func (r *read) noteCachedList(where holding.Region, v sight) {
	if r.scope == nil && r.cache.ByNamespace() && r.followsShare() && !where.IsIn(v.Own) {
		r.cache.rehearings.noteList(r.Store, r.event)
	}
}

// noteList takes the event in whose handler a loan has answered a List, or nil if that is not known.
func (h *rehearings) noteList(s *Store, e *Event) {
	h.mu.Lock()
	if h.listed == nil {
		h.listed = sets.New[*Store]()
	}
	h.listed.Insert(s)
	h.mu.Unlock()
	if e != nil {
		e.borrowed.Store(true)
	} else {
		h.unexplained.Add(1)
	}
}

func (h *rehearings) add(c *Cache, event rehearing) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.next == nil {
		previous, done := h.last, make(chan struct{})
		h.last = done
		go func() {
			defer close(done)
			time.Sleep(rehearingPause)
			if previous != nil {
				<-previous
			}
			h.run(c)
		}()
	}
	h.next = append(h.next, event)
}

func (h *rehearings) run(c *Cache) {
	h.mu.Lock()
	events, stores := h.next, h.listed.UnsortedList()
	h.next = nil
	h.mu.Unlock()
	var parts []*part
	for _, s := range stores {
		if state := s.holding.State(); state.Whole || !state.Held.Equal(state.Own) {
			parts = append(parts, s.partsIn("")...)
		}
	}
	_ = each(c.lifetime, parts, func(ctx context.Context, p *part) error {
		_ = p.Feed.CatchUp(ctx, c.untilBroken) // A broken informer is as far as it will get.
		return nil
	})
	for _, event := range events {
		<-event.relay.registered
		l, heard := event.relay.listener, make(chan struct{})
		l.Repeat(func() {
			defer close(heard)
			event.call()
		})
		select {
		case <-heard:
		case <-l.ShutdownChan():
		}
	}
}

// wait returns once the events so far have been heard again.
func (h *rehearings) wait(ctx context.Context) error {
	h.mu.Lock()
	last := h.last
	h.mu.Unlock()
	if last == nil {
		return nil
	}
	select {
	case <-last:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
