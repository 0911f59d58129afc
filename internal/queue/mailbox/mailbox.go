// Package mailbox forwards work-queue requests between the replicas of a group. The sender stores them in a new Lease.
// Each owner takes its own out of that Lease, and the last one deletes it.
//
// A request may be delivered twice. Once it is delivered it is only in memory, like any other request in a queue.
//
// Like package replica, it does no I/O and reads no clock of its own, so that the simulation runs this code.
package mailbox

import (
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/group/replica"
	"github.com/kubeshard/kubeshard/internal/shrink"
)

const (
	// mailMemory is how long the whole group keeps watching for letters after the last one was seen.
	mailMemory = time.Minute
	// retryPause follows a request that has failed.
	retryPause = time.Second
)

// Host does a Mailbox's I/O. It must call Step from one goroutine, after it has run callbacks and whenever it is woken.
type Host interface {
	Now() time.Time
	// Wake is the one method that other goroutines call.
	Wake()
	Random() uint64
	// Send and Record are those of replica.Host.
	Send(verb replica.Verb, lease *coordinationv1.Lease, done func(*coordinationv1.Lease, error))
	Record(replica.Event)
	// WatchMail follows the Leases whose Label has the group's name.
	WatchMail(replica.Sink) (stop func())

	// Judge says what is to become of a letter.
	Judge(Letter) Verdict
	// Deliver gives letters to their queues once the cache has reached the causes, and does not wait for that. If it
	// reports an error, it has delivered none.
	Deliver(letters []Letter, causes Causes, done func(error))
	// Causes returns those of the letters that have been posted so far.
	Causes() Causes
	// Hear is told each notice that any replica has announced, at least once.
	Hear(notice string)
}

// Verdict is a replica's answer to a letter.
type Verdict int

const (
	// Leave is for a letter that is another replica's.
	Leave Verdict = iota
	// Take is for a letter that one of this replica's queues can serve now.
	Take
	// Homeless is for a letter at a point of this replica's, which it has no queue or no object for.
	Homeless
)

// Mailbox is one replica's. Its exported methods other than Step and Done are safe for concurrent use, and do not
// block.
type Mailbox struct {
	// Compress allows a form of Lease that release 0.2.0 cannot read. It is set before the first Step.
	Compress bool

	group  string
	host   Host
	logger klog.Logger

	// These belong to Step. now is the time of the present one, and next is when the following one is due.
	now, next time.Time
	outbox    outbox
	inbox     inbox

	mu sync.Mutex // guards the fields below; no other lock is taken under it
	// unsent is by the letter without its Due, and by whether it has one.
	unsent shrink.Map[unsentKey, Letter]
	// unposted holds the notices that are yet to be stored.
	unposted []string
	// stuck is how many letters could not be stored at the last attempt.
	stuck    int
	lastMail time.Time
	orders   orders
}

// orders is what other goroutines have asked of Step.
type orders struct{ listen, recheck, closing bool }

// New returns a mailbox that does nothing before its first Step.
func New(group string, host Host) *Mailbox { return &Mailbox{group: group, host: host} }

// SetLogger must not be called after the first Step.
func (m *Mailbox) SetLogger(logger klog.Logger) { m.logger = logger }

func (m *Mailbox) order(change func(*orders)) {
	m.mu.Lock()
	before := m.orders
	change(&m.orders)
	changed := m.orders != before
	m.mu.Unlock()
	if changed {
		m.host.Wake()
	}
}

// Listen turns the watch for letters on or off. The server tests every Lease renewal in the namespace against that
// watch's label selector, which is costly. So only the planner and its deputies watch all the time, and the bulletin
// tells the other members when to.
func (m *Mailbox) Listen(on bool) { m.order(func(o *orders) { o.listen = on }) }

// Recheck is called when Judge may have changed its mind, as after a gain.
func (m *Mailbox) Recheck() { m.order(func(o *orders) { o.recheck = true }) }

// Close makes the mailbox finish its writes without pauses, and take no more letters.
func (m *Mailbox) Close() { m.order(func(o *orders) { o.closing = true }) }

// HasMail reports whether the watch has lately seen a Lease with letters or a notice.
func (m *Mailbox) HasMail() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return !m.lastMail.IsZero() && m.host.Now().Sub(m.lastMail) < mailMemory
}

// Stuck returns how many letters wait because they could not be stored.
func (m *Mailbox) Stuck() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.stuck
}

// Step does all that can be done now, and returns when to call it again at the latest.
func (m *Mailbox) Step() (next time.Time) {
	m.now = m.host.Now()
	m.next = m.now.Add(mailMemory / 2)
	m.mu.Lock()
	o := m.orders
	m.orders.recheck = false
	if len(m.inbox.parcels) > 0 {
		m.lastMail = m.now
	}
	m.mu.Unlock()
	m.send(o)
	m.collect(o)
	return m.next
}

// Done reports whether a mailbox that was closed has nothing left to write.
func (m *Mailbox) Done() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.orders.closing && m.unsent.Len()+len(m.outbox.backlog) == 0 && !m.outbox.busy && m.inbox.isIdle()
}

// isDue reports whether a time has come, and otherwise asks for a Step then.
func (m *Mailbox) isDue(t time.Time) bool {
	if t.After(m.now) && t.Before(m.next) {
		m.next = t
	}
	return !t.After(m.now)
}
