package objectcache

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/mirror"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Watch stands for one source of a sharded controller.
//
// A plain manager that takes over gives each source an initial list. To the same effect, a Watch gives its handler the
// cached objects again when ranges are gained, unless their own initial list has just done so.
type Watch struct {
	// Vouched is set for a builder's watch, whose store is already whole where the watch needs that.
	Vouched bool
	// OwnObjects is set if each event concerns only its own object, and WithinShard if the program has declared that it
	// reaches the owner of each object that it concerns.
	OwnObjects, WithinShard bool
	// Owners is set if each event concerns only those that its object names as owners.
	Owners bool
	// Late is set if other replicas may not have the source. Controller then names its controller, if that is known.
	Late       bool
	Controller string

	relayed atomic.Bool

	mu        sync.Mutex // guards the fields below; no other lock is taken under it
	listeners []watchListener
	// hearing holds what is known of the event that each listener is giving its handler at this moment, by its object.
	hearing map[runtime.Object]*Event
}

type watchListener struct {
	*mirror.Listener
	part *part
	subscription
}

type watchKey struct{}

// WithWatch makes the handler that is added to the informer which GetInformer returns for this context that of a Watch.
func WithWatch(ctx context.Context, w *Watch) context.Context {
	return context.WithValue(ctx, watchKey{}, w)
}

// IsAttached reports whether the watch has a handler on an informer of ours.
func (w *Watch) IsAttached() bool { return len(w.attached()) > 0 }

func (w *Watch) attached() []watchListener {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.listeners
}

// IsRelayed reports whether the watch's handler is relied on to map the events of the replica's own objects for all.
func (w *Watch) IsRelayed() bool { return w.relayed.Load() }

// Repeat gives the handler an initial list for gained ranges: for inShard if it gets one whenever the shard grows, and
// for inWhole if it has had its only one, of every object. It does not wait for the handler.
func (w *Watch) Repeat(inShard, inWhole shard.Set) {
	for _, l := range w.attached() {
		gained, objects := inShard, inShard
		if state := l.part.store.holding.State(); l.lists == mirror.Everything && state.WasWhole {
			if gained = inWhole; !state.Pinned {
				gained = gained.Union(inShard)
			}
			if objects = gained; !w.OwnObjects && !gained.IsEmpty() {
				objects = shard.All()
			}
		}
		for _, placed := range l.part.Feed.In(objects) {
			l.Repeat(func() {
				obj, stillCached := l.part.Store().Object(placed.Name).(runtime.Object)
				if stillCached && l.relayed {
					l.OnAdd(obj, true)
				} else if stillCached {
					w.hear(obj, &Event{Only: &gained}, func() { l.OnAdd(obj, true) })
				}
			})
		}
	}
}

// hear makes a call of the handler, during which Hearing returns the event.
func (w *Watch) hear(obj runtime.Object, e *Event, call func()) {
	w.mu.Lock()
	if w.hearing == nil {
		w.hearing = map[runtime.Object]*Event{}
	}
	w.hearing[obj] = e
	w.mu.Unlock()
	defer func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.hearing, obj)
	}()
	call()
}

// Hearing is for the handler. It returns what is known of the event that brings it an object, or nil. A nil object
// stands for the present one of a watch that has only one informer.
func (w *Watch) Hearing(obj runtime.Object) *Event {
	w.mu.Lock()
	defer w.mu.Unlock()
	for heard, e := range w.hearing {
		if obj == nil && len(w.listeners) == 1 || obj == heard {
			return e
		}
	}
	return nil
}

// subscription is a handler with how it listens. It reaches each part through controller-runtime's own informer, which
// passes a handler on to that of every namespace.
type subscription struct {
	toolscache.ResourceEventHandler
	lists, changes mirror.View
	// relayed is set if the handler is to be wrapped in a relay, which needs a watch.
	relayed bool
	watch   *Watch // may be nil
}

// AddEventHandlerWithOptions implements cache.SharedInformer.
func (p *part) AddEventHandlerWithOptions(
	handler toolscache.ResourceEventHandler, options toolscache.HandlerOptions,
) (toolscache.ResourceEventHandlerRegistration, error) {
	sub, isOurs := handler.(subscription)
	if !isOurs {
		sub.ResourceEventHandler = handler
	}
	r := &relay{subscription: sub, store: p.store, registered: make(chan struct{})}
	if sub.relayed {
		sub.ResourceEventHandler = r
	}
	l, err := p.Listen(sub.ResourceEventHandler,
		mirror.ListenerOptions{HandlerOptions: options, Lists: sub.lists, Changes: sub.changes})
	if err != nil {
		return nil, err
	}
	r.listener = l
	close(r.registered)
	if w := sub.watch; w != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.listeners = append(slices.Clip(w.listeners), watchListener{l, p, sub})
	}
	return l, nil
}

// Need says how much of a type a builder's watch needs.
type Need int

const (
	// Children is for a watch that enqueues the event's controller, and AllOwners for one that enqueues every owner.
	Children Need = iota
	AllOwners
	// Declared is for a handler that is said to stay within the shard, and Anything for any other.
	Declared
	Anything
)

// Require caches a sharded type in full if an event of one shard could enqueue a reconciled object of another.
func (s *Store) Require(need Need, reconciled *Kind) error {
	switch k := s.Kind; {
	case k == nil, s.cache.ByNamespace():
	case need == Anything:
		return s.pin(mappedWatch)
	case need == Declared && !k.owned:
		// A declared watch of an Owns type may enqueue the controller, and is treated as Owns is. Any other is trusted.
	case !k.follows(reconciled), need == AllOwners && k.Locator.Key() != shard.Namespace:
		return s.pin(childElsewhere)
	}
	return nil
}
