package coordinator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/validation"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/kubeshard/kubeshard/internal/version"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Cache is the cache that must hold a range before work on the range starts. *informer.Shard implements it.
//
// Three more methods are optional. Check(context.Context) error is called along with Options.Check, to the same effect.
// WaitForHandlers(context.Context) error lets a handoff forward the requests that event handlers are late to add.
// The result of FiltersLocally() bool is shown by `kubectl shard status`.
type Cache interface {
	// SetRanges must not block.
	SetRanges(shard.Set)
	// WaitForSync returns once the cache holds the ranges.
	WaitForSync(context.Context, shard.Set) error
	// CatchUp returns once the cache shows every earlier write in the ranges.
	CatchUp(context.Context, shard.Set) error
}

// Timings may differ between replicas. A zero value takes its default.
type Timings struct {
	// RenewPeriod is the time between renewals. The default is 2s.
	RenewPeriod time.Duration
	// RenewDeadline is how long a replica keeps working without a successful renewal. The default is 10s.
	RenewDeadline time.Duration
	// LeaseDuration is how long the others wait before they take over. The default is 15s.
	// The difference from RenewDeadline is the time that cancelled work has to stop.
	LeaseDuration time.Duration
	// DrainTimeout is how long work may hold up a handoff before it is cancelled. The default is 30s.
	DrainTimeout time.Duration
	// ShutdownTimeout is how long a stopping replica waits for its successors. The default is 20s.
	// It starts no work in the last quarter of that, and cancels what is left at the end.
	ShutdownTimeout time.Duration
	// SyncTimeout is how long the Cache may take to sync a share before the replica gives that up. The default is 2m.
	SyncTimeout time.Duration
	// SkipFirstWait lets a new group start at once, for tests and local runs. Otherwise it waits one LeaseDuration, in
	// case the group is not new: its Leases may have been deleted while a partitioned replica is still working.
	SkipFirstWait bool
}

// Options configures a Coordinator. Namespace and Group are required.
type Options struct {
	// Namespace holds the Leases.
	Namespace string
	// Group names the replicas that share the work. It must be a DNS label.
	Group string
	// Identity names this replica to people. It need not be unique. The default is the host name.
	Identity string
	// Version is shown beside it in `kubectl shard status`. The default is the version of this library.
	Version string
	// Key and Hash say how the points given to Begin are computed. Replicas that
	// differ refuse to work together. The default is shard.NamespacedName, with its default hash.
	Key  shard.Key
	Hash shard.Hash
	// Resources tells `kubectl shard which` the key of each sharded resource, by names such as "deployments.apps".
	Resources map[string]shard.Key

	// Cache, if set, is given the ranges that the replica owns or is about to. Start it with none.
	Cache Cache
	// Check, if set, says whether the program could work now. It is called once in each RenewPeriod, more often at the
	// start, and must return when its context ends. While it fails, the replica gives its share to any other that can
	// take it.
	Check func(context.Context) error
	// OnGain is called when Begin starts to succeed for some ranges: enqueue their objects.
	// OnLoss is called when all work on some ranges has ended, before the Cache drops them.
	// They are called one at a time and in order. They may be slow, but the next owner waits for OnLoss.
	OnGain, OnLoss func(shard.Set)

	// Balancing, if set, divides the objects by load and not by hash, once every replica has it set.
	Balancing *Balancing
	// MaxShare, if set, is the most that this replica takes, as a fraction of the group's load, or without Balancing of
	// the hash space. What no replica has room for has no worker. A memory limit bounds the share without it.
	MaxShare float64

	Timings Timings
	// Metrics defaults to Prometheus' default registry.
	Metrics prometheus.Registerer
	// Events, if set, receives an Event for each step in the replica's life, as far as RBAC allows. Pass
	// clientset.CoreV1().
	Events corev1client.EventsGetter
}

// These keep a replica's Lease, and the bulletin, within the size limit on annotations.
const maxNameBytes, maxResourcesBytes = 512, 64 << 10

func (o *Options) complete() error {
	var problems []error
	for what, name := range map[string]string{"Namespace": o.Namespace, "Group": o.Group} {
		if len(validation.IsDNS1123Label(name)) > 0 {
			problems = append(problems,
				fmt.Errorf("%s is %q, and must be 1 to 63 lower-case letters, digits and inner hyphens", what, name))
		}
	}
	if o.Identity == "" {
		host, err := os.Hostname()
		o.Identity, problems = host, append(problems, err)
	}
	o.Version = cmp.Or(o.Version, version.Release)
	if size := len(o.Identity) + len(o.Version); size > maxNameBytes {
		problems = append(problems,
			fmt.Errorf("the Identity and the Version have %d bytes, and the limit is %d", size, maxNameBytes))
	}
	if size := len(fmt.Sprint(o.Resources)); size > maxResourcesBytes {
		problems = append(problems, fmt.Errorf("the Resources have %d bytes, and the limit is %d", size, maxResourcesBytes))
	}
	if o.MaxShare != 0 && !(o.MaxShare >= 0.001 && o.MaxShare <= 1) {
		problems = append(problems, fmt.Errorf("MaxShare is %v, and must be a fraction from 0.001 to 1", o.MaxShare))
	}
	locator, err := shard.NewLocator(cmp.Or(o.Key, shard.NamespacedName), o.Hash)
	o.Key, o.Hash = locator.Key(), locator.Hash()
	if o.Cache == nil {
		o.Cache = noCache{}
	}
	if o.Check == nil {
		o.Check = func(context.Context) error { return nil }
	}
	for _, hook := range []*func(shard.Set){&o.OnGain, &o.OnLoss} {
		if *hook == nil {
			*hook = func(shard.Set) {}
		}
	}
	if o.Metrics == nil {
		o.Metrics = prometheus.DefaultRegisterer
	}
	return errors.Join(append(problems, err, o.Timings.complete(), o.Balancing.validate())...)
}

func (t *Timings) complete() error {
	t.RenewPeriod = cmp.Or(t.RenewPeriod, 2*time.Second)
	t.RenewDeadline = cmp.Or(t.RenewDeadline, 10*time.Second)
	t.LeaseDuration = cmp.Or(t.LeaseDuration, 15*time.Second)
	t.DrainTimeout = cmp.Or(t.DrainTimeout, 30*time.Second)
	t.ShutdownTimeout = cmp.Or(t.ShutdownTimeout, 20*time.Second)
	t.SyncTimeout = cmp.Or(t.SyncTimeout, 2*time.Minute)
	var problems []error
	if min(t.RenewPeriod, t.RenewDeadline, t.LeaseDuration, t.DrainTimeout, t.ShutdownTimeout, t.SyncTimeout) < 0 {
		problems = append(problems, errors.New("no timing may be negative"))
	}
	if t.RenewDeadline < 3*t.RenewPeriod {
		problems = append(problems,
			fmt.Errorf("RenewDeadline (%v) must be at least three times RenewPeriod (%v), to survive one failed renewal",
				t.RenewDeadline, t.RenewPeriod))
	}
	if t.LeaseDuration < t.RenewDeadline+t.RenewDeadline/5 {
		problems = append(problems,
			fmt.Errorf("LeaseDuration (%v) must be at least 1.2 times RenewDeadline (%v), "+
				"for work to stop before another replica starts", t.LeaseDuration, t.RenewDeadline))
	}
	return errors.Join(problems...)
}

type noCache struct{}

func (noCache) SetRanges(shard.Set)                          {}
func (noCache) WaitForSync(context.Context, shard.Set) error { return nil }
func (noCache) CatchUp(context.Context, shard.Set) error     { return nil }
