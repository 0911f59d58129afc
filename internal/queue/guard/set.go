package guard

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// handOverTimeout bounds each step of forwarding requests: the catch-up after a range is lost, one round of API
// requests, and the last send at shutdown.
const handOverTimeout = 5 * time.Second

// Cache is the part of the coordinator's Cache that a Set drives.
type Cache interface {
	SetRanges(shard.Set)
	CatchUp(context.Context, shard.Set) error
}

// Host is a coordinator's Cache that creates guards of its own. Through it, the controller-runtime adapter gets the
// coordinator's Set without the Set being part of the public API.
type Host interface {
	AttachGuards(*Set)
	// CatchUpGuarded is CatchUp for the types that guarded queues name.
	CatchUpGuarded(context.Context, shard.Set) error
	// ShardedStores returns the caches of all sharded types.
	ShardedStores() []Stores
	// CachesWhole reports whether any of those holds every object.
	CachesWhole() bool
}

// member is a Guard of any item type.
type member interface {
	name() string
	duty() string
	// unservedSince is zero once the queue has a worker.
	unservedSince() time.Time
	gained(shard.Set)
	release(shard.Set)
	forwarder(ranges shard.Set, wereOwned bool) (forward func())
	receive(letter) bool
	stores() Stores
	countWaiting(into map[uint64]int, gainedSince time.Time) (backlog int)
	countQueued() int
}

// Set is the guards of one replica. The coordinator sets its cache's ranges through the Set, so that a lost range stays
// cached until the guards have forwarded its requests.
type Set struct {
	admitter func() *ownership.Admitter
	cache    Cache
	catchUp  func(context.Context, shard.Set) error
	mailbox  *mailbox
	ctx      context.Context
	stop     context.CancelFunc
	// started is set once Check has passed.
	started atomic.Bool
	handing sync.WaitGroup
	notices notices
	log     atomic.Pointer[klog.Logger]

	mu        sync.Mutex
	guards    []member
	wanted    shard.Set
	synced    shard.Set // the part of wanted that has been cached in full
	justLost  shard.Set // what Lost is catching up on, unless it has been synced again since
	lingering []*shard.Set
	cached    shard.Set
}

// NewSet returns an empty set. The first argument returns the Admitter of the replica's current Lease.
// onMail is called when HasMail may have become true.
func NewSet(
	admitter func() *ownership.Admitter,
	ranges Cache, leases coordinationclient.LeaseInterface, group string, onMail func(),
) *Set {
	s := &Set{admitter: admitter, cache: ranges, catchUp: ranges.CatchUp}
	s.log.Store(new(klog.Background()))
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.mailbox = newMailbox(leases, group, s, onMail)
	if host, ok := ranges.(Host); ok {
		s.catchUp = host.CatchUpGuarded
		host.AttachGuards(s)
	}
	return s
}

// Start runs the mailbox. The function that it returns sends what is left, and stops it.
func (s *Set) Start(logger klog.Logger) (stop func()) {
	s.log.Store(&logger)
	var running sync.WaitGroup
	running.Go(func() { s.mailbox.run(klog.NewContext(s.ctx, logger)) })
	return func() {
		deadline := time.AfterFunc(handOverTimeout, s.stop)
		defer deadline.Stop()
		s.handing.Wait()
		s.stop()
		running.Wait()
		ctx, cancel := context.WithTimeout(klog.NewContext(context.Background(), logger), handOverTimeout)
		defer cancel()
		if err := s.mailbox.flush(ctx); err != nil {
			logger.Error(err, "Some requests for objects that no longer exist could not be passed on")
		}
	}
}

func (s *Set) logger() klog.Logger { return *s.log.Load() }

func (s *Set) add(g member) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.guards = append(slices.Clip(s.guards), g)
	s.mailbox.wake()
}

func (s *Set) remove(g member) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.guards = slices.DeleteFunc(slices.Clone(s.guards), func(other member) bool { return other == g })
}

// members returns a slice that is never changed.
func (s *Set) members() []member {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.guards
}

// Owns reports whether work at the point is admitted now.
func (s *Set) Owns(point uint64) bool { return s.admitter().Owns(point) }

// Gained is called once work in the ranges is admitted.
func (s *Set) Gained(ranges shard.Set) {
	for _, g := range s.members() {
		g.gained(ranges)
	}
	s.mailbox.wake()
}

func (s *Set) accepts(l letter) bool {
	return s.Owns(l.Point) && slices.ContainsFunc(s.members(), func(g member) bool { return g.name() == l.Queue })
}

func (s *Set) deliver(l letter) {
	received := false
	for _, g := range s.members() {
		if g.name() == l.Queue && g.receive(l) {
			received = true
		}
	}
	if !received {
		s.mailbox.send(l)
	}
}
