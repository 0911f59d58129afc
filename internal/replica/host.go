// Package replica makes every decision of one member of a group. It does no I/O, starts no goroutine and
// reads no clock of its own: its Host does all that, so a simulation can run the code that production runs.
//
// docs/coordinator.md describes the protocol, and says why it is safe.
package replica

import (
	"errors"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/kubeshard/kubeshard/internal/leases"
	"github.com/kubeshard/kubeshard/internal/ownership"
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

// RequestTimeout is how long a Host waits for the answer to a request, or to a check.
// A write whose answer is lost can then be confirmed and repeated within the deadline.
func (t Timings) RequestTimeout() time.Duration { return t.RenewDeadline / 3 }

// Host is a replica's world. It calls the replica from one goroutine, never from within one of
// these methods, and calls Step after each callback. It calls none that has been stopped or cancelled.
type Host interface {
	ownership.Clock
	// Wake asks for a Step. It is the one method that other goroutines call.
	Wake()
	Random() uint64

	// Send makes a request, and does not change the Lease. One that fails may still take effect, at any later time.
	Send(verb Verb, lease *coordinationv1.Lease, done func(*coordinationv1.Lease, error))
	// Watch follows the Lease of that name, or for "" those that have the group's label.
	Watch(name string, sink Sink) (stop func())

	// Call asks something of the program that may take long.
	Call(call Call, ranges shard.Set, done func(error)) (cancel func())
	// Duties returns the names of what the program works on, in order.
	Duties() []string
	// Balance returns nil, or the latest that the replica has to say for a plan by load. The result never changes.
	Balance() *leases.Balance
	// Report returns what the replica's Lease should tell people.
	Report() leases.Report
	// Record must not block.
	Record(Event)
	// HasMail reports whether requests are being passed between replicas.
	HasMail() bool

	// UseGate gives the program the gate of a new Lease.
	UseGate(*ownership.Gate)
	SetRanges(shard.Set)
	// Gained is called once work is admitted in ranges that were first claimed so long ago.
	Gained(ranges shard.Set, waited time.Duration)
	// Lost is called once all work in the ranges has ended.
	Lost(ranges shard.Set)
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

// Call is a kind of call.
type Call int

// The calls. Check fails if the program could not work now.
const (
	Check Call = iota
	WaitForSync
	CatchUp
)

// Sink receives a watch, in the server's order. It begins with Replace, which a relist calls again.
type Sink interface {
	Replace(list []*coordinationv1.Lease, now time.Time)
	Put(lease *coordinationv1.Lease, now time.Time)
	Remove(lease *coordinationv1.Lease, now time.Time)
}
