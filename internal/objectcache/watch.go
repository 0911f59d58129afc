package objectcache

import (
	"context"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	toolscache "k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/mirror"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Watch stands for one source of a sharded controller that every replica has.
//
// A plain manager that takes over gives each source an initial list. To the same effect, a Watch gives its handler the
// cached objects again when ranges are gained, unless their own initial list has just done so.
type Watch struct {
	// Vouched is set if the store has been widened already where the watch needs that.
	Vouched bool
	// OwnObjects is set if each event concerns only its own object.
	OwnObjects bool

	mu        sync.Mutex // guards the fields below; no other lock is taken under it
	listeners []watchListener
	// repeating holds the gained ranges for each object that is being given again at this moment.
	repeating map[runtime.Object]*shard.Set
}

type watchListener struct {
	*mirror.Listener
	part    *part
	handler toolscache.ResourceEventHandler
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

// Repeat gives the handler an initial list for gained ranges: for inShard if its informer holds the shard, and for
// inWhole if that holds every object. It does not wait for the handler.
func (w *Watch) Repeat(inShard, inWhole shard.Set) {
	for _, l := range w.attached() {
		gained, objects := inShard, inShard
		if l.part.store.isWhole() {
			if gained, objects = inWhole, inWhole; !w.OwnObjects && !gained.IsEmpty() {
				objects = shard.All()
			}
		}
		for _, placed := range l.part.Feed.In(objects) {
			l.Repeat(func() {
				if obj, stillCached := l.part.Store().Object(placed.Name).(runtime.Object); stillCached {
					defer w.noteRepeating(obj, &gained)()
					l.handler.OnAdd(obj, true)
				}
			})
		}
	}
}

func (w *Watch) noteRepeating(obj runtime.Object, gained *shard.Set) (end func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.repeating == nil {
		w.repeating = map[runtime.Object]*shard.Set{}
	}
	w.repeating[obj] = gained
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.repeating, obj)
	}
}

// Repeating is for the handler. It returns the gained ranges if Repeat is giving it the object. Its requests in other
// ranges are not needed then. Nil stands for the present object of a watch that has only one informer.
func (w *Watch) Repeating(obj runtime.Object) (gained *shard.Set) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for repeated, ranges := range w.repeating {
		if obj == nil && len(w.listeners) == 1 || obj == repeated {
			return ranges
		}
	}
	return nil
}

// subscription is a handler with how it listens. It reaches each part through controller-runtime's own informer, which
// passes a handler on to that of every namespace.
type subscription struct {
	toolscache.ResourceEventHandler
	inView bool
	watch  *Watch // may be nil
}

// AddEventHandlerWithOptions implements cache.SharedInformer.
func (p *part) AddEventHandlerWithOptions(
	handler toolscache.ResourceEventHandler, options toolscache.HandlerOptions,
) (toolscache.ResourceEventHandlerRegistration, error) {
	sub, isOurs := handler.(subscription)
	if !isOurs {
		sub.ResourceEventHandler = handler
	}
	l, err := p.Listen(sub.ResourceEventHandler, mirror.ListenerOptions{HandlerOptions: options, InView: sub.inView})
	if err != nil {
		return nil, err
	}
	p.hasHandlers.Store(true)
	if w := sub.watch; w != nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.listeners = append(slices.Clip(w.listeners), watchListener{l, p, sub.ResourceEventHandler})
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
	case k == nil:
	case need == Anything:
		return s.widen(mappedWatch)
	case need == Declared && !k.owned:
		// A declared watch of an Owns type may enqueue the controller, and is treated as Owns is. Any other is trusted.
	case !k.follows(reconciled), need == AllOwners && k.Locator.Key() != shard.Namespace:
		return s.widen(childElsewhere)
	}
	return nil
}
