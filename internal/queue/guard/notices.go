package guard

import (
	"context"
	"fmt"
	"hash/crc32"
	"sync"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
)

// noticeKey is the annotation that holds a notice's text.
const noticeKey = "kubeshard.io/notice"

// A notice is a fact that one replica has discovered and that may invalidate the earlier work of all replicas, such as
// that an index is not what it was taken for. Each notice is kept in a Lease until someone deletes that. A replica that
// hears of one enqueues all its objects again. notices holds those that this replica knows.
type notices struct {
	mu sync.RWMutex
	// known has an entry for each notice that was announced or heard here. Its value is true once the objects have been
	// enqueued again.
	known map[string]bool
}

func (n *notices) note(notice string, enqueued bool) (wasKnown, wasEnqueued bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.known == nil {
		n.known = map[string]bool{}
	}
	wasEnqueued, wasKnown = n.known[notice]
	n.known[notice] = wasEnqueued || enqueued
	return wasKnown, wasEnqueued
}

// Announce publishes a notice to the group. It does not block and reads no store, so an index function may call it.
func (s *Set) Announce(notice string) {
	if wasKnown, _ := s.notices.note(notice, false); !wasKnown {
		s.mailbox.announce(notice)
	}
}

// Knows reports whether any replica is known to have announced a notice.
func (s *Set) Knows(notice string) bool {
	s.notices.mu.RLock()
	defer s.notices.mu.RUnlock()
	_, known := s.notices.known[notice]
	return known
}

func (s *Set) hear(notice string) {
	if _, wasEnqueued := s.notices.note(notice, true); !wasEnqueued {
		s.Gained(s.admitter().Opened())
	}
}

func (m *mailbox) announce(notice string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unposted.Insert(notice)
	m.wake()
}

func (m *mailbox) postNotices(ctx context.Context) error {
	m.mu.Lock()
	unposted := m.unposted.UnsortedList()
	m.mu.Unlock()
	for _, notice := range unposted {
		lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
			Name:        fmt.Sprintf("%s.notice-%08x", m.group, crc32.ChecksumIEEE([]byte(notice))),
			Labels:      map[string]string{RequestsKey: m.group},
			Annotations: map[string]string{noticeKey: notice},
		}}
		if _, err := m.client.Create(ctx, lease, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return fmt.Errorf("telling the group that %s: %w", notice, err)
		}
		klog.FromContext(ctx).Info("Told the group a notice; delete its Lease once it is no longer true", "notice", notice,
			"lease", lease.Name)
		m.mu.Lock()
		m.unposted.Delete(notice)
		m.mu.Unlock()
	}
	return nil
}
