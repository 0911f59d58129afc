package coordinator

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/replica"
)

func (h *host) Watch(name string, sink replica.Sink) (stop func()) {
	if name == "" {
		return h.watchLabel(leases.GroupLabel, sink)
	}
	// The API server indexes watchers by metadata.name, so renewals of other Leases cost nothing for this watch.
	selectors := metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", name).String()}
	return h.watch(selectors, func(lease *coordinationv1.Lease) bool { return lease.Name == name }, sink)
}

// watchLabel follows the Leases on which a label has the group's name.
func (h *link) watchLabel(label string, sink replica.Sink) (stop func()) {
	group := h.options.Group
	return h.watch(metav1.ListOptions{LabelSelector: label + "=" + group},
		func(lease *coordinationv1.Lease) bool { return lease.Labels[label] == group }, sink)
}

func (h *link) watch(
	selectors metav1.ListOptions, selects func(*coordinationv1.Lease) bool, sink replica.Sink,
) (stop func()) {
	ctx, stop := context.WithCancel(h.ctx)
	store := &watchStore{ctx: ctx, loop: h.loop, sink: sink, selects: selects}
	reflector := cache.NewReflectorWithOptions(leases.ListWatch(h.client, selectors), &coordinationv1.Lease{}, store,
		cache.ReflectorOptions{
			Name: "leases of " + h.options.Group,
			// No handoff can proceed while this watch is down, so the default back-off of up to 30 seconds is too long.
			Backoff: &wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 1, Steps: 5, Cap: time.Second},
		})
	h.running.Go(func() { reflector.RunWithContext(ctx) })
	return stop
}

// watchStore posts a Reflector's changes to the loop. An informer would not do, because a relist must replace
// everything at once.
type watchStore struct {
	ctx  context.Context
	loop *loop
	sink replica.Sink
	// selects applies the selector again in the client, because a fake client ignores it.
	selects func(*coordinationv1.Lease) bool
}

func (s *watchStore) Add(obj any) error    { return s.apply(obj, s.sink.Put) }
func (s *watchStore) Update(obj any) error { return s.apply(obj, s.sink.Put) }
func (s *watchStore) Delete(obj any) error { return s.apply(obj, s.sink.Remove) }
func (s *watchStore) Resync() error        { return nil }

func (s *watchStore) apply(obj any, change func(*coordinationv1.Lease, time.Time)) error {
	if lease, now := obj.(*coordinationv1.Lease), time.Now(); s.selects(lease) {
		s.loop.post(s.ctx, func() { change(lease, now) })
	}
	return nil
}

func (s *watchStore) Replace(objs []any, _ string) error {
	var list []*coordinationv1.Lease
	for _, obj := range objs {
		if lease := obj.(*coordinationv1.Lease); s.selects(lease) {
			list = append(list, lease)
		}
	}
	now := time.Now()
	s.loop.post(s.ctx, func() { s.sink.Replace(list, now) })
	return nil
}
