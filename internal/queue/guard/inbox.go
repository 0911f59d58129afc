package guard

import (
	"context"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/group/leases"
)

// mailMemory is how long the whole group keeps watching for forwarded requests after the last one was seen.
const mailMemory = time.Minute

// Listen turns the watch for forwarded requests on or off. The server tests every Lease renewal in the namespace
// against that watch's label selector, which is costly. So only the planner and its deputies watch all the time, and
// the bulletin tells the other members when to.
func (s *Set) Listen(on bool) {
	if s.mailbox.listen.Swap(on) != on {
		s.mailbox.wake()
	}
}

// HasMail reports whether that watch has lately seen a Lease with forwarded requests or a notice.
func (s *Set) HasMail() bool {
	last := s.mailbox.lastMail.Load()
	return last != nil && time.Since(*last) < mailMemory
}

func (m *mailbox) noteMail() {
	m.lastMail.Store(new(time.Now()))
	m.onMail()
}

// inbox is an informer of the Leases that hold forwarded requests and notices. Its zero value is closed.
type inbox struct {
	store   cache.Store
	stop    context.CancelFunc
	running sync.WaitGroup
}

func (in *inbox) open(ctx context.Context, m *mailbox) {
	if in.store != nil {
		return
	}
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: leases.ListWatch(m.client, metav1.ListOptions{LabelSelector: RequestsKey + "=" + m.group}),
		ObjectType:    &coordinationv1.Lease{},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc: func(any) { m.wake() }, UpdateFunc: func(any, any) { m.wake() },
		},
	})
	in.store = store
	ctx, in.stop = context.WithCancel(ctx)
	in.running.Go(func() { informer.RunWithContext(ctx) })
}

func (in *inbox) close() {
	if in.store != nil {
		in.stop()
		in.running.Wait()
		in.store = nil
	}
}

func (in *inbox) list() (list []*coordinationv1.Lease) {
	if in.store == nil {
		return nil
	}
	for _, stored := range in.store.List() {
		// A fake client ignores the selector.
		if lease := stored.(*coordinationv1.Lease); lease.Labels[RequestsKey] != "" {
			list = append(list, lease)
		}
	}
	return list
}
