package coordinator

import (
	"context"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/group/replica"
)

// loop is the one goroutine that calls the replica. Requests, watches and calls run beside it, and post their
// results to it.
type loop struct {
	wakeUp  chan struct{}
	running sync.WaitGroup

	mu     sync.Mutex
	posted []func()
}

func newLoop() *loop { return &loop{wakeUp: make(chan struct{}, 1)} }

// Wake implements replica.Host.
func (l *loop) Wake() {
	select {
	case l.wakeUp <- struct{}{}:
	default:
	}
}

// post has the loop call a function, unless ctx has ended by then.
func (l *loop) post(ctx context.Context, call func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.posted = append(l.posted, func() {
		if ctx.Err() == nil {
			call()
		}
	})
	l.Wake()
}

func (l *loop) callPosted() {
	l.mu.Lock()
	posted := l.posted
	l.posted = nil
	l.mu.Unlock()
	for _, call := range posted {
		call()
	}
}

// takePart runs the replica until it has ended. Closing stop asks it to leave the group.
func (c *Coordinator) takePart(logger klog.Logger, stop <-chan struct{}) error {
	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), logger))
	defer c.loop.running.Wait()
	defer cancel()
	o := c.options
	events := newRecorder(&o)
	defer events.start(logger)()
	r := replica.New(replica.Config{
		Group: o.Group, Identity: o.Identity, Key: o.Key, Hash: o.Hash, Resources: o.Resources,
		Timings: replica.Timings(o.Timings),
	}, &host{Coordinator: c, loop: c.loop, recorder: events, ctx: ctx}, logger)
	c.loop.running.Go(func() { c.measure(ctx) })
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-stop:
			stop = nil
			r.Stop()
		case <-c.loop.wakeUp:
		case <-timer.C:
		}
		c.loop.callPosted()
		timer.Reset(time.Until(r.Step()))
		c.publish(r.Status())
		if done, err := r.Done(); done {
			c.metrics.owned.Set(0)
			return err
		}
	}
}

func (c *Coordinator) publish(status replica.Status) {
	c.status.Store(&status)
	c.metrics.owned.Set(status.Owned.Fraction())
	c.metrics.unowned.Set(status.Unowned)
	c.metrics.unownedFor.Set(status.UnownedFor.Seconds())
	if status.NotReady == nil {
		c.metrics.ready.Set(1)
	} else {
		c.metrics.ready.Set(0)
	}
	c.guards.Listen(status.WantsMail)
}
