// Package replica makes every decision of one member of a group. It does no I/O, starts no goroutine and
// reads no clock of its own: its Host does all that, so a simulation can run the code that production runs.
//
// docs/coordinator.md describes the protocol, and says why it is safe.
package replica

import (
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/load"
	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// The errors that end a replica.
var (
	ErrIncompatible = errors.New("cannot join the group")
	ErrStuck        = errors.New("work goes on although it was cancelled")
)

// Config is what a replica is told at its start.
type Config struct {
	Group, Identity string
	Key             shard.Key
	Hash            shard.Hash
	Resources       map[string]shard.Key
	MaxShare        float64
	// CountsObjects is set if the load is measured in objects, so that a Survey can stand in for measurements.
	CountsObjects bool
	Timings
}

// Timings has the fields of coordinator.Timings, which describes them.
type Timings struct {
	RenewPeriod     time.Duration
	RenewDeadline   time.Duration
	LeaseDuration   time.Duration
	DrainTimeout    time.Duration
	ShutdownTimeout time.Duration
	SyncTimeout     time.Duration
	SkipFirstWait   bool
}

// RequestTimeout is how long a Host waits for the answer to a request, or to a check. Leader election waits as long.
func (t Timings) RequestTimeout() time.Duration { return t.RenewDeadline / 2 }

// resendAfter is how long a renewal may go unanswered before another is sent beside it. It is short enough that a write
// whose answer is lost can be read back and repeated within RenewDeadline.
func (t Timings) resendAfter() time.Duration { return t.RenewDeadline / 3 }

// Host does all I/O for a replica, and connects it to the program. It must call the replica from one goroutine, never
// from within one of these methods, and must call Step after it has run callbacks. It must not run the callback of a
// watch that was stopped, or of a call that was cancelled. No method may run the program's code, or wait for it.
type Host interface {
	ownership.Clock
	// Wake asks for a Step. It is the one method that other goroutines call.
	Wake()
	Random() uint64

	// Send makes an API request asynchronously, and does not modify its argument. A request that fails may still take
	// effect, at any later time.
	Send(verb Verb, lease *coordinationv1.Lease, done func(*coordinationv1.Lease, error))
	// Watch follows the Lease of that name or, if the name is empty, all Leases that have the group's label.
	Watch(name string, sink Sink) (stop func())

	// Call starts an operation of the program that may take long, and does not wait for it.
	Call(call Call, ranges shard.Set, done func(error)) (cancel func())
	// Duties returns a name for each of the program's guarded work queues, sorted.
	Duties() []string
	// Scopes returns the leases.Member.Scopes, which say which objects the program would work on.
	Scopes() map[string]string
	// Watches returns a digest for each of the program's watches that other replicas may lack, sorted.
	Watches() []string
	// Balance returns the replica's latest input for balancing by load, or nil if that is off. The value that it points
	// to is never modified.
	Balance() *leases.Balance
	// Survey counts objects asynchronously.
	Survey(extent load.Extent, done func(load.Survey))
	Memory() memory.Use
	// Reserve keeps garbage out of a part of the memory limit.
	Reserve(part float64)
	// Report returns what the replica's Lease should tell people.
	Report() leases.Report
	// Record must not block.
	Record(Event)
	// HasMail reports whether work-queue requests have been forwarded between replicas lately.
	HasMail() bool

	// UseAdmitter gives the program the Admitter that admits work under a new Lease.
	UseAdmitter(*ownership.Admitter)
	SetRanges(shard.Set)
	// Gained is called once work is admitted in the ranges. waited is the time since they were first claimed.
	Gained(ranges shard.Set, waited time.Duration)
	// Resumed is called once work is admitted again in ranges that were about to be lost.
	Resumed(ranges shard.Set)
	// Lost is called once all work in the ranges has ended. They stay claimed and cached until done is called.
	Lost(ranges shard.Set, done func())
}

// Verb is a kind of request. Update and Delete are conditional on the Lease's UID and resourceVersion.
type Verb int

// The verbs.
const (
	Get Verb = iota
	Create
	Update
	Delete
)

// Call is an operation that Host.Call can start.
type Call int

// The calls. Check fails if the program could not work now. Collect frees the memory of the ranges that SetRanges has
// taken from the cache, and brings Memory up to date.
const (
	Check Call = iota
	WaitForSync
	CatchUp
	Collect
)

// Sink receives a watch, in the server's order. It begins with Replace, which a relist calls again.
type Sink interface {
	Replace(list []*coordinationv1.Lease, now time.Time)
	Put(lease *coordinationv1.Lease, now time.Time)
	Remove(lease *coordinationv1.Lease, now time.Time)
}
