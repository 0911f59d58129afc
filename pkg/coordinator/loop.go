package coordinator

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/internal/memory"
)

// loop is the one goroutine that calls a replica, or its mailbox. Requests, watches and calls run beside it, and post
// their results to it.
type loop struct {
	wakeUp  chan struct{}
	running sync.WaitGroup

	mu     sync.Mutex // guards posted; no other lock is taken under it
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

// run calls step whenever there is something to do, until it reports that it is done or ctx ends.
func (l *loop) run(ctx context.Context, step func() (next time.Time, done bool)) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-l.wakeUp:
		case <-timer.C:
		}
		l.callPosted()
		next, done := step()
		if done {
			return
		}
		timer.Reset(time.Until(next))
	}
}

// takePart runs the replica until it has ended. Closing stop asks it to leave the group.
func (c *Coordinator) takePart(logger klog.Logger, events *recorder, stop <-chan struct{}) (err error) {
	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), logger))
	defer c.loop.running.Wait()
	defer cancel()
	o, h := c.options, &host{link: link{Coordinator: c, loop: c.loop, ctx: ctx}, recorder: events}
	r := replica.New(replica.Config{
		Group: o.Group, Identity: o.Identity, Key: o.Key, Hash: o.Hash, Resources: o.Resources,
		MaxShare: o.MaxShare, CountsObjects: o.Balancing != nil && o.Balancing.Measure == nil,
		Timings: replica.Timings(o.Timings),
	}, h, logger)
	if err := memory.Adopt(); err != nil {
		logger.Error(err, "Cannot read the memory limit of the cgroup", "fix", "set GOMEMLIMIT")
	}
	go c.measure(ctx) // It is not waited for, since it calls the program's Measure.
	defer context.AfterFunc(wait.ContextForChannel(stop), func() { c.loop.post(ctx, r.Stop) })()
	c.loop.run(ctx, func() (next time.Time, done bool) {
		next = r.Step()
		status := r.Status()
		c.publish(status)
		h.tellAdapter(status)
		done, err = r.Done()
		return next, done
	})
	c.metrics.owned.Set(0)
	return err
}

func (c *Coordinator) publish(status replica.Status) {
	c.status.Store(&status)
	c.metrics.owned.Set(status.Owned.Fraction())
	c.metrics.unowned.Set(status.Unowned)
	c.metrics.noRoom.Set(status.NoRoom)
	c.metrics.unownedFor.Set(status.UnownedFor.Seconds())
	if status.NotReady == nil {
		c.metrics.ready.Set(1)
	} else {
		c.metrics.ready.Set(0)
	}
	if status.Unowned == 0 {
		c.coveredAt.Store(new(time.Now()))
	}
	c.mail.box.Listen(status.WantsMail)
}
