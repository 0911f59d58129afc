package mailbox

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/internal/shrink"
)

// The first letter after a quiet time goes at once. While letters keep coming, the pause between two Leases doubles
// from minGap to maxGap, since each Lease costs a write for every replica that has a letter in it.
const minGap, maxGap = 50 * time.Millisecond, time.Second

// outbox is the state of sending. One Lease is created at a time.
type outbox struct {
	// backlog is the letters that have been taken from unsent, the most urgent first.
	backlog []Letter
	busy    bool
	gap     time.Duration
	nextAt  time.Time
	// retryAt is set while the last attempt has failed.
	retryAt time.Time
}

type unsentKey struct {
	Letter
	delayed bool
}

// Post forwards letters. Of two that differ only in their delays, the earlier is kept, as in a queue.
func (m *Mailbox) Post(letters ...Letter) {
	if len(letters) == 0 {
		return
	}
	m.mu.Lock()
	for _, l := range letters {
		key := unsentKey{l, !l.Due.IsZero()}
		key.Due = time.Time{}
		if earlier, found := m.unsent.Get(key); !found || l.Due.Before(earlier.Due) {
			m.unsent.Set(key, l)
		}
	}
	m.mu.Unlock()
	m.host.Wake()
}

// Announce tells every replica a fact that may invalidate their earlier work, such as that an index is not what it was
// taken for. Each notice is kept in a Lease until someone deletes that.
func (m *Mailbox) Announce(notice string) {
	m.mu.Lock()
	m.unposted = append(m.unposted, notice)
	m.mu.Unlock()
	m.host.Wake()
}

func (m *Mailbox) send(o orders) {
	out := &m.outbox
	m.mu.Lock()
	waiting, notices := m.unsent.Len()+len(out.backlog), m.unposted
	m.mu.Unlock()
	switch {
	case out.busy, waiting == 0 && len(notices) == 0, !m.isDue(out.retryAt):
	case len(notices) > 0:
		m.sendNotice(notices[0])
	case o.closing || len(out.backlog) > 0 || m.isDue(out.nextAt):
		m.sendLetters()
	}
}

func (m *Mailbox) newLease(name string) *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
		Name: m.group + "." + name, Labels: map[string]string{Label: m.group},
	}}
}

func (m *Mailbox) sendLetters() {
	out := &m.outbox
	if len(out.backlog) == 0 {
		out.backlog = m.takeUnsent()
		if m.now.Sub(out.nextAt) > maxGap {
			out.gap = 0
		}
		out.gap = min(max(2*out.gap, minGap), maxGap)
		out.nextAt = m.now.Add(out.gap)
	}
	var texts []string
	count, size := 0, 0
	for _, l := range out.backlog {
		text := encode(l, m.now)
		if len(text) > maxLetterBytes {
			m.logger.Error(nil, "Dropping a request that is too long to forward", "queue", l.Queue, "bytes", len(text))
		} else if size += len(text) + 1; size > maxLetterBytes+1 {
			break
		} else {
			texts = append(texts, string(text))
		}
		count++
	}
	if len(texts) == 0 {
		out.backlog = nil
		return
	}
	lease := m.newLease("requests-" + strconv.FormatUint(m.host.Random(), 36))
	setLetters(lease, texts, m.Compress)
	setCauses(lease, m.host.Causes())
	m.create(lease, func(err error) {
		if err != nil {
			m.Post(out.backlog...)
			count = len(out.backlog)
		}
		if out.backlog = out.backlog[count:]; len(out.backlog) == 0 {
			out.backlog = nil
		}
	})
}

func (m *Mailbox) takeUnsent() (letters []Letter) {
	m.mu.Lock()
	unsent := m.unsent
	m.unsent = shrink.Map[unsentKey, Letter]{}
	m.mu.Unlock()
	for _, l := range unsent.All() {
		letters = append(letters, l)
	}
	slices.SortFunc(letters, func(a, b Letter) int {
		// In the order of their points, the letters of one Lease are for few replicas, and so it is rewritten less often.
		return cmp.Or(a.Due.Compare(b.Due), cmp.Compare(b.Priority, a.Priority), cmp.Compare(a.Point, b.Point),
			cmp.Compare(a.Name, b.Name))
	})
	return letters
}

func (m *Mailbox) sendNotice(notice string) {
	lease := m.newLease(fmt.Sprintf("notice-%08x", crc32.ChecksumIEEE([]byte(notice))))
	lease.Annotations = map[string]string{noticeAnnotation: notice}
	m.create(lease, func(err error) {
		if err == nil {
			m.logger.Info("Told the group a notice; delete its Lease once it is no longer true",
				"notice", notice, "lease", lease.Name)
			m.mu.Lock()
			defer m.mu.Unlock()
			m.unposted = m.unposted[1:]
		}
	})
}

// create stores a Lease, and makes it known when that starts to fail.
func (m *Mailbox) create(lease *coordinationv1.Lease, done func(error)) {
	out := &m.outbox
	out.busy = true
	m.host.Send(replica.Create, lease, func(_ *coordinationv1.Lease, err error) {
		if apierrors.IsAlreadyExists(err) {
			err = nil // It is the same notice, or client-go has repeated our request.
		}
		done(err)
		wasFailing, stuck := !out.retryAt.IsZero(), 0
		out.busy, out.retryAt = false, time.Time{}
		m.mu.Lock()
		if err != nil {
			out.retryAt, stuck = m.host.Now().Add(retryPause), m.unsent.Len()
		}
		m.stuck = stuck
		m.mu.Unlock()
		if err != nil && !wasFailing {
			m.logger.Error(err, "Cannot forward requests to other replicas; trying again until it works", "requests", stuck)
			m.host.Record(replica.Event{
				Reason: "CannotForward", Message: "cannot forward requests to other replicas: " + err.Error(), Warning: true,
			})
		}
	})
}
