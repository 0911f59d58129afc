package guard

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"
)

const (
	// RequestsKey names both a label and an annotation on the Leases that carry forwarded requests. The label holds the
	// group's name, and the annotation the requests. These Leases do not have leases.GroupLabel, so no replica mistakes
	// one for a member's.
	RequestsKey = "kubeshard.io/requests"
	// lettersPerLease keeps a Lease within the size limit on annotations, even with the longest names.
	lettersPerLease = 300
	// batchPeriod is the least time between two rounds of API requests. retryPeriod replaces it after a failure.
	batchPeriod, retryPeriod = 100 * time.Millisecond, time.Second
)

// A letter is a work-queue request that is forwarded to whichever replica owns its point.
type letter struct {
	Queue     string `json:"queue"`
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	Point     uint64 `json:"point,string"`
	// Unlocated is set if the object's point is unknown, and Point is only the hash of its name.
	Unlocated bool `json:"unlocated,omitempty"`
}

type recipient interface {
	accepts(letter) bool
	deliver(letter)
	hear(notice string)
}

// mailbox forwards work-queue requests between replicas. The sender stores them in a new Lease. Each owner removes its
// own from that Lease, and the last one deletes it. A request may be delivered twice. Once delivered it is only in
// memory, like any other request in a queue.
type mailbox struct {
	client    coordinationclient.LeaseInterface
	group     string
	recipient recipient
	wakeUp    chan struct{}
	onMail    func()
	// listen says whether to watch for letters. lastMail is when that watch last held a Lease.
	listen   atomic.Bool
	lastMail atomic.Pointer[time.Time]
	// delivered holds, for each Lease that the watch still shows, the letters that were delivered from it. It belongs to
	// run.
	delivered map[string]sets.Set[letter]

	mu       sync.Mutex
	unsent   sets.Set[letter]
	unposted sets.Set[string] // notices
}

func newMailbox(client coordinationclient.LeaseInterface, group string, to recipient, onMail func()) *mailbox {
	return &mailbox{
		client: client, group: group, recipient: to, onMail: onMail, wakeUp: make(chan struct{}, 1),
		unsent: sets.New[letter](), unposted: sets.New[string](), delivered: map[string]sets.Set[letter]{},
	}
}

func (m *mailbox) wake() {
	select {
	case m.wakeUp <- struct{}{}:
	default:
	}
}

func (m *mailbox) send(letters ...letter) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unsent.Insert(letters...)
	m.wake()
}

func (m *mailbox) run(ctx context.Context) {
	var inbox inbox
	defer inbox.close()
	for {
		select {
		case <-m.wakeUp:
		case <-time.After(mailMemory / 2):
		case <-ctx.Done():
			return
		}
		if m.listen.Load() {
			inbox.open(ctx, m)
		} else {
			inbox.close()
		}
		pause := batchPeriod
		if err := m.exchange(ctx, inbox.list()); err != nil && ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Passing requests between replicas failed; trying again")
			pause = retryPeriod
			m.wake()
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

func (m *mailbox) exchange(ctx context.Context, inbox []*coordinationv1.Lease) error {
	if len(inbox) > 0 {
		m.noteMail()
	}
	maps.DeleteFunc(m.delivered, func(name string, _ sets.Set[letter]) bool {
		return !slices.ContainsFunc(inbox, func(lease *coordinationv1.Lease) bool { return lease.Name == name })
	})
	ctx, cancel := context.WithTimeout(ctx, handOverTimeout)
	defer cancel()
	err := errors.Join(m.flush(ctx), m.postNotices(ctx))
	for _, lease := range inbox {
		if notice := lease.Annotations[noticeKey]; notice != "" {
			m.recipient.hear(notice)
		} else {
			err = errors.Join(err, m.collect(ctx, lease))
		}
	}
	return err
}

// flush stores the unsent letters.
func (m *mailbox) flush(ctx context.Context) error {
	m.mu.Lock()
	letters := m.unsent.UnsortedList()
	clear(m.unsent)
	m.mu.Unlock()
	for len(letters) > 0 {
		batch := letters[:min(len(letters), lettersPerLease)]
		lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
			GenerateName: m.group + ".requests-", Labels: map[string]string{RequestsKey: m.group},
		}}
		if _, err := m.client.Create(ctx, withLetters(lease, batch), metav1.CreateOptions{}); err != nil {
			m.send(letters...)
			return fmt.Errorf("storing %d requests: %w", len(letters), err)
		}
		letters = letters[len(batch):]
	}
	return nil
}

func withLetters(lease *coordinationv1.Lease, letters []letter) *coordinationv1.Lease {
	text, _ := json.Marshal(letters) // Strings and numbers always encode.
	lease = lease.DeepCopy()
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, RequestsKey, string(text))
	return lease
}

// collect takes this replica's letters out of a Lease.
func (m *mailbox) collect(ctx context.Context, lease *coordinationv1.Lease) error {
	var letters, mine []letter
	if err := json.Unmarshal([]byte(lease.Annotations[RequestsKey]), &letters); err != nil {
		klog.FromContext(ctx).Error(err, "Ignoring a Lease whose requests cannot be read; delete it", "lease", lease.Name)
		return nil
	}
	others := slices.DeleteFunc(letters, func(l letter) bool {
		accepted := m.recipient.accepts(l)
		if accepted {
			mine = append(mine, l)
		}
		return accepted
	})
	var err error
	switch {
	case len(mine) == 0:
		return nil
	case len(others) == 0:
		err = m.client.Delete(ctx, lease.Name,
			metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &lease.ResourceVersion}})
	default:
		_, err = m.client.Update(ctx, withLetters(lease, others), metav1.UpdateOptions{})
	}
	// Whatever the error, the letters may be gone from the Lease. Even a conflict can be with our own first attempt,
	// since client-go retries some requests by itself.
	for _, l := range mine {
		if !m.delivered[lease.Name].Has(l) {
			m.recipient.deliver(l)
		}
	}
	m.delivered[lease.Name] = sets.New(mine...).Union(m.delivered[lease.Name])
	if apierrors.IsConflict(err) || apierrors.IsNotFound(err) {
		return nil // The watch will bring the Lease as it is now.
	}
	return err
}
