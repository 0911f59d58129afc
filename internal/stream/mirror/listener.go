package mirror

import (
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/utils/buffer"
)

// Evicter is an event handler that wants to know when an object leaves the shard without being deleted.
type Evicter interface{ OnEvict(runtime.Object) }

type notificationKind uint8

const (
	added notificationKind = iota
	updated
	deleted
	vanished
	evicted
	// mark is not for the handler. It shows that the handler has had everything before it.
	mark
)

type notification struct {
	kind        notificationKind
	initial     bool
	object, old runtime.Object
	reached     func() // of a mark; it is called even if the listener stops first
}

// isChange is false for an initial list, a resync and an eviction.
func (n notification) isChange() bool {
	return n.kind == added && !n.initial || n.kind == updated && n.old != n.object ||
		n.kind == deleted || n.kind == vanished
}

// Listener gives one handler its notifications, on a goroutine of its own. It is the handler's registration.
type Listener struct {
	handler cache.ResourceEventHandler
	options ListenerOptions
	synced  *checker
	wakeUp  chan struct{}
	stop    chan struct{}
	stopped chan struct{}
	// cleared counts the next notifications that BeforeChanges has been called for. Only run uses it.
	cleared int

	mu sync.Mutex // guards the queues; no other lock is taken under it
	// live holds the notifications in order. repeats holds calls that take turns with them, so that a long series of
	// either does not hold up the other.
	live    queue[notification]
	repeats queue[func()]
}

// queue gives its memory back whenever it runs empty.
type queue[T any] struct{ ring *buffer.TypedRingGrowing[T] }

func (q *queue[T]) push(value T) {
	if q.ring == nil {
		q.ring = buffer.NewTypedRingGrowing[T](buffer.RingGrowingOptions{InitialSize: 2})
	}
	q.ring.WriteOne(value)
}

func (q *queue[T]) len() int {
	if q.ring == nil {
		return 0
	}
	return q.ring.Len()
}

func (q *queue[T]) pop() (value T, ok bool) {
	if q.ring == nil {
		return value, false
	}
	if value, ok = q.ring.ReadOne(); q.ring.Len() == 0 {
		q.ring = nil
	}
	return value, ok
}

// HasSynced implements cache.ResourceEventHandlerRegistration.
func (l *Listener) HasSynced() bool { return cache.IsDone(l.synced) }

// HasSyncedChecker implements cache.ResourceEventHandlerRegistration.
func (l *Listener) HasSyncedChecker() cache.DoneChecker { return l.synced }

// ShutdownChan is for cache.ShutDownEventHandler.
func (l *Listener) ShutdownChan() <-chan struct{} { return l.stopped }

func (l *Listener) push(n notification) { l.enqueue(func() { l.live.push(n) }) }

// Repeat runs a call on the listener's goroutine, so never at the same time as its handler.
func (l *Listener) Repeat(call func()) { l.enqueue(func() { l.repeats.push(call) }) }

func (l *Listener) enqueue(push func()) {
	l.mu.Lock()
	push()
	l.mu.Unlock()
	select {
	case l.wakeUp <- struct{}{}:
	default:
	}
}

func (l *Listener) next() (n notification, hasLive bool, repeat func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	n, hasLive = l.live.pop()
	repeat, _ = l.repeats.pop()
	return n, hasLive, repeat
}

// run calls resync in each period, unless that is zero.
func (l *Listener) run(period time.Duration, resync func(*Listener)) {
	defer l.discard()
	resyncs := time.Tick(period)
	for {
		select {
		case <-l.stop:
			return
		case <-resyncs:
			resync(l)
		default:
		}
		n, hasLive, repeat := l.next()
		if hasLive {
			l.prepare(n)
			l.protect(func() { l.deliver(n) })
		}
		if repeat != nil {
			l.protect(repeat)
		}
		if hasLive || repeat != nil {
			continue
		}
		select {
		case <-l.stop:
		case <-l.wakeUp:
		case <-resyncs:
			resync(l)
		}
	}
}

// prepare calls BeforeChanges, if a notification that has just left the queue needs that.
func (l *Listener) prepare(n notification) {
	switch {
	case l.cleared > 0:
		l.cleared--
	case l.options.BeforeChanges != nil && n.isChange():
		l.mu.Lock()
		l.cleared = l.live.len()
		l.mu.Unlock()
		l.options.BeforeChanges()
	}
}

// protect treats a panic as client-go's informers do.
func (l *Listener) protect(call func()) {
	logger := klog.Background()
	if l.options.Logger != nil {
		logger = *l.options.Logger
	}
	defer utilruntime.HandleCrashWithLogger(logger)
	call()
}

func (l *Listener) deliver(n notification) {
	switch n.kind {
	case added:
		l.handler.OnAdd(n.object, n.initial)
	case updated:
		l.handler.OnUpdate(n.old, n.object)
	case deleted:
		l.handler.OnDelete(n.object)
	case vanished:
		l.handler.OnDelete(tombstone(n.object))
	case evicted:
		if evicter, wants := l.handler.(Evicter); wants {
			evicter.OnEvict(n.object)
		}
	case mark:
		n.reached()
	}
}

// discard drops what is left. Nothing is pushed to a listener that has been stopped.
func (l *Listener) discard() {
	defer close(l.stopped)
	for n, hasLive, repeat := l.next(); hasLive || repeat != nil; n, hasLive, repeat = l.next() {
		if n.kind == mark {
			n.reached()
		}
	}
}
