package coordinator

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/internal/queue/mailbox"
)

// lastMailTimeout is how long a replica that has ended goes on trying to forward its requests.
const lastMailTimeout = 5 * time.Second

// mailHost is the mailbox.Host of a real process. It has a loop of its own, so that no amount of mail delays a renewal.
type mailHost struct {
	link
	*recorder
	box *mailbox.Mailbox
}

func newMailHost(c *Coordinator) *mailHost {
	h := &mailHost{link: link{Coordinator: c, loop: newLoop()}}
	h.box = mailbox.New(c.options.Group, h)
	_, h.box.Compress = c.options.Resources[leases.AllResources] // Release 0.2.0 has no such groups.
	return h
}

// start runs the mailbox. The function that it returns sends what is left, and stops it.
func (h *mailHost) start(logger klog.Logger, events *recorder) (stop func()) {
	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), logger))
	h.ctx, h.recorder = ctx, events
	h.box.SetLogger(logger)
	h.running.Go(func() {
		defer cancel()
		hadMail := false
		h.run(ctx, func() (time.Time, bool) {
			next := h.box.Step()
			h.metrics.unforwarded.Set(float64(h.box.Stuck()))
			if hasMail := h.box.HasMail(); hasMail != hadMail {
				hadMail = hasMail
				h.Coordinator.loop.Wake() // The planner tells the others at once.
			}
			return next, h.box.Done()
		})
	})
	return func() {
		defer time.AfterFunc(lastMailTimeout, cancel).Stop()
		h.box.Close()
		h.running.Wait()
		if !h.box.Done() {
			logger.Error(nil, "Some unserved requests could not be passed on to other replicas")
		}
	}
}

func (h *mailHost) WatchMail(sink replica.Sink) (stop func()) {
	return h.watchLabel(mailbox.Label, sink)
}
func (h *mailHost) Judge(l mailbox.Letter) mailbox.Verdict { return h.guards.Judge(l) }
func (h *mailHost) Causes() mailbox.Causes                 { return h.guards.Causes() }
func (h *mailHost) Hear(notice string)                     { go h.guards.Hear(notice) }

func (h *mailHost) Deliver(letters []mailbox.Letter, causes mailbox.Causes, done func(error)) {
	go func() {
		ctx, cancel := context.WithTimeout(h.ctx, h.options.Timings.LeaseDuration)
		defer cancel()
		err := h.guards.Deliver(ctx, letters, causes)
		h.post(h.ctx, func() { done(err) })
	}()
}
