package mirror

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/cache"
	"k8s.io/utils/ptr"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// minResync is client-go's.
const minResync = time.Second

// ListenerOptions are those of a handler.
type ListenerOptions struct {
	cache.HandlerOptions
	// Lists is the view whose objects the handler gets in initial lists, resyncs and evictions. Changes is the view in
	// which it hears of changes, and must include Lists.
	Lists, Changes View
	// BeforeChanges, if set, is called between the arrival of each change and the handler's call for it. One call serves
	// all changes that have arrived by then.
	BeforeChanges func()
}

// AddEventHandler implements cache.SharedInformer.
func (i *Informer) AddEventHandler(handler cache.ResourceEventHandler) (cache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, cache.HandlerOptions{})
}

// AddEventHandlerWithResyncPeriod implements cache.SharedInformer.
func (i *Informer) AddEventHandlerWithResyncPeriod(
	handler cache.ResourceEventHandler, period time.Duration,
) (cache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, cache.HandlerOptions{ResyncPeriod: &period})
}

// AddEventHandlerWithOptions implements cache.SharedInformer.
func (i *Informer) AddEventHandlerWithOptions(
	handler cache.ResourceEventHandler, options cache.HandlerOptions,
) (cache.ResourceEventHandlerRegistration, error) {
	l, err := i.Listen(handler, ListenerOptions{HandlerOptions: options})
	if err != nil {
		return nil, err
	}
	return l, nil
}

// Listen adds a handler, which is first given the stored objects as an initial list.
func (i *Informer) Listen(handler cache.ResourceEventHandler, options ListenerOptions) (*Listener, error) {
	l := &Listener{
		handler: handler, options: options, synced: newChecker(fmt.Sprintf("%s, handler %T", i.synced.name, handler)),
		wakeUp: make(chan struct{}, 1), stop: make(chan struct{}), stopped: make(chan struct{}),
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.stopped.Load() {
		return nil, fmt.Errorf("no handler can be added to the informer of %s, which has stopped", i.synced.name)
	}
	i.applyViewsLocked()
	i.listeners = append(i.listeners, l)
	i.hasHandlers.Store(true)
	i.pushEachLocked(l, i.views.of(l.options.Lists), notification{kind: added, initial: true})
	if i.HasSynced() {
		l.push(notification{kind: mark, reached: l.synced.finish})
	}
	if i.listening {
		i.startLocked(l)
	}
	return l, nil
}

// pushEachLocked sends a notification for each object in ranges. An update is from the object to itself.
func (i *Informer) pushEachLocked(l *Listener, ranges shard.Set, n notification) {
	for obj := range i.store.In(ranges) {
		n.object = obj.(runtime.Object)
		n.old = n.object
		l.push(n)
	}
}

func (i *Informer) startLocked(l *Listener) {
	period := ptr.Deref(l.options.ResyncPeriod, i.resync)
	if period > 0 {
		period = max(period, minResync)
	}
	i.running.Go(func() { l.run(period, i.resyncListener) })
}

// resyncListener skips a handler that is still behind, so that resyncs cannot pile up.
func (i *Informer) resyncListener(l *Listener) {
	i.mu.Lock()
	defer i.mu.Unlock()
	l.mu.Lock()
	isBehind := l.live.len() > i.size
	l.mu.Unlock()
	if !isBehind && slices.Contains(i.listeners, l) {
		i.pushEachLocked(l, i.views.of(l.options.Lists), notification{kind: updated})
	}
}

func (i *Informer) startListeners() {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.listening = true
	for _, l := range i.listeners {
		i.startLocked(l)
	}
}

func (i *Informer) stopListeners() {
	i.mu.Lock()
	i.stopped.Store(true)
	for _, l := range i.listeners {
		close(l.stop)
	}
	i.listeners = nil
	i.mu.Unlock()
	i.running.Wait()
}

// RemoveEventHandler implements cache.SharedInformer.
func (i *Informer) RemoveEventHandler(registration cache.ResourceEventHandlerRegistration) error {
	l, ok := registration.(*Listener)
	if !ok {
		return errors.New("the registration is not one of a sharded informer")
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if at := slices.Index(i.listeners, l); at >= 0 {
		i.listeners = slices.Delete(i.listeners, at, at+1)
		close(l.stop)
		if !i.listening {
			l.discard()
		}
	}
	return nil
}

// WaitForHandlers returns once every handler has had the events that have reached the store, or has been removed.
func (i *Informer) WaitForHandlers(ctx context.Context) error {
	var behind []cache.DoneChecker
	i.mu.Lock()
	i.applyViewsLocked()
	for _, l := range i.listeners {
		if i.listening {
			reached := newChecker(l.synced.name)
			behind = append(behind, reached)
			l.push(notification{kind: mark, reached: reached.finish})
		}
	}
	i.mu.Unlock()
	if !cache.WaitFor(ctx, "", behind...) {
		return fmt.Errorf("waiting for the event handlers of %s: %w", i.Feed.Source.Resource.GroupResource(), ctx.Err())
	}
	return nil
}
