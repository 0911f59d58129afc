package guard

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/broadcast"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/internal/queue/mailbox"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Cache is the part of the coordinator's Cache that a Set drives.
type Cache interface {
	SetRanges(shard.Set)
	CatchUp(context.Context, shard.Set) error
}

// Host is a coordinator's Cache that creates guards of its own. Through it, the adapters get the coordinator's Set
// without the Set being part of the public API.
type Host interface {
	AttachGuards(*Set)
	// CatchUpForHandover returns once every cache shows all earlier writes.
	CatchUpForHandover(context.Context) error
	// Causes is for the sender of letters, and Reach for their receiver.
	Causes() map[string]uint64
	Reach(context.Context, map[string]uint64) error

	// Failures returns the errors of the informers whose requests are failing.
	Failures() error
	// Cached returns the caches whose objects count as the replica's load.
	Cached() []Cached
	// CountObjects asks the API server for those types' objects in all shards, or only for the reconciled ones. It goes on
	// if one cannot be listed.
	CountObjects(ctx context.Context, onlyReconciled bool, add func(point uint64, namespace string)) error
	// CachesWhole reports whether a type that could be cached in shards is held whole. WholeCaches returns every type that
	// is held whole, for whatever reason.
	CachesWhole() bool
	WholeCaches() []leases.WholeCache

	// Watches is that of replica.Host. SetUnwatched is given what the group makes of those, and must not block.
	Watches() []string
	SetUnwatched(leases.Unwatched)
	// Recover is called when events of other shards may have reached no replica, and so no object of the owned ranges.
	Recover(ctx context.Context, owned shard.Set)
}

// Mail is the part of a mailbox that a Set uses. Its methods do not block.
type Mail interface {
	Post(...mailbox.Letter)
	Announce(notice string)
	Recheck()
}

// member is a Guard of any item type.
type member interface {
	describe() description
	gained(Gain)
	lost(shard.Set) (release func())
	forward(shard.Set)
	forget(before time.Time)
	judge(mailbox.Letter) mailbox.Verdict
	receive(mailbox.Letter)
	cached() []Cached
	count(into *Waiting, gainedSince time.Time)
}

// Set is the guards of one replica. The coordinator sets its cache's ranges through the Set, so that a lost range stays
// cached until the guards have forwarded its requests.
type Set struct {
	admitter func() *ownership.Admitter
	cache    Cache
	host     Host // the cache again, or nil
	mail     Mail
	madeAt   time.Time
	log      atomic.Pointer[klog.Logger]
	// ctx ends when the Set stops waiting for its cache. handing counts the goroutines that may still post letters.
	ctx     context.Context
	stop    context.CancelFunc
	handing sync.WaitGroup
	handed  broadcast.Signal
	hurried context.Context
	hurry   context.CancelFunc
	// started is set once Check has passed.
	started atomic.Bool

	// mu guards the fields below. Of other code, only the cache's SetRanges runs under it.
	mu     sync.Mutex
	guards []member // replaced, and never changed
	ranges ranges
	// notices has an entry for each notice that was announced or heard here. It is true once it has been heard.
	notices map[string]bool
}

// NewSet returns an empty set. The first argument returns the Admitter of the replica's current Lease.
func NewSet(admitter func() *ownership.Admitter, cache Cache, mail Mail) *Set {
	s := &Set{admitter: admitter, cache: cache, mail: mail, madeAt: time.Now(), notices: map[string]bool{}}
	s.ranges.parkedInWhole = shard.All()
	s.SetLogger(klog.Background())
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.hurried, s.hurry = context.WithCancel(s.ctx)
	if host, ok := cache.(Host); ok {
		s.host = host
		host.AttachGuards(s)
	}
	return s
}

// SetLogger may be called at any time.
func (s *Set) SetLogger(logger klog.Logger) { s.log.Store(&logger) }

func (s *Set) logger() klog.Logger { return *s.log.Load() }

// Finish posts all requests that other replicas do not have, for a replica that has ended.
func (s *Set) Finish() {
	defer time.AfterFunc(finishTimeout, s.stop).Stop()
	defer s.stop()
	time.AfterFunc(hurryAfter, s.hurry)
	s.SetRanges(shard.None())
	s.handing.Wait()
	for _, g := range s.members() {
		g.forget(time.Now().Add(sharedLifetime))
	}
	s.forward(shard.All())
}

// Hurried is closed when a replica that has ended is about to stop waiting for its handlers.
func (s *Set) Hurried() <-chan struct{} { return s.hurried.Done() }

func (s *Set) add(g member) {
	s.mu.Lock()
	s.guards = append(slices.Clip(s.guards), g)
	s.mu.Unlock()
	s.mail.Recheck()
}

func (s *Set) remove(g member) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.guards = slices.DeleteFunc(slices.Clone(s.guards), func(other member) bool { return other == g })
}

func (s *Set) members() []member {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.guards
}

// Host returns the coordinator's Cache if that is one, and otherwise nil.
func (s *Set) Host() Host { return s.host }

// Admitter returns that of the replica's current Lease.
func (s *Set) Admitter() *ownership.Admitter { return s.admitter() }

// Owns reports whether work at the point is admitted now.
func (s *Set) Owns(point uint64) bool { return s.admitter().Owns(point) }
