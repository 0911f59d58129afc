package sharded

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/kubeshard/kubeshard/internal/objectcache"
	"github.com/kubeshard/kubeshard/internal/pod"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Options says what is sharded. Only Group is required.
//
// With no type listed in For, a replica owns namespaces, and caches every namespaced type for those alone. List types
// to divide the objects within a namespace.
type Options struct {
	// Group names the replicas that share the work. It must be a DNS label.
	Group string
	// Namespace holds the group's Leases. The default is the manager's LeaderElectionNamespace, or the pod's.
	Namespace string
	// Identity names this replica to people. The default is the host name.
	Identity string
	// Version is shown beside it in `kubectl shard status`. The default is the version of this library.
	Version string

	// For lists the types that sharded controllers reconcile.
	For []client.Object
	// Owns lists child types. Each object is in the same shard as the For object that controls it.
	Owns []client.Object
	// Keys shards further types, each by the key given.
	Keys map[client.Object]shard.Key
	// Whole lists sharded types that are cached whole from the start. They are still reconciled in shards.
	Whole []client.Object
	// Fallback says whether to read from the API server, or cache a type whole, when the shard is not enough.
	Fallback Fallback

	// Key is the shard key of the For types: shard.NamespacedName (the default), shard.Namespace or shard.UID. Under
	// shard.Namespace, a cluster-scoped type is sharded by its name. Without For, it is shard.Namespace.
	Key shard.Key
	// Hash applies to all types. The default is that of Key. Without For it is shard.FNV1a, the one that
	// stock API servers filter by.
	Hash shard.Hash

	// Balancing, if set, divides the objects by load and not by hash, and allows weights and pools. Without For, the
	// division is always by load.
	Balancing *coordinator.Balancing
	// MaxShare, if set, is the most that this replica takes, as a fraction of the group's load. What no replica has room
	// for has no worker. A memory limit bounds the share without it.
	MaxShare float64

	// OnRelease is called for each reconciled object that the replica gives up, after its last reconcile here.
	// The object still exists: drop local state, and touch nothing external. It must not change the object, and
	// the next owner waits for it.
	OnRelease func(client.Object)

	// RequireServerFiltering refuses to fall back to filtering in this process.
	RequireServerFiltering bool
	// Timings that are not set follow the manager's LeaseDuration, RenewDeadline and RetryPeriod, if it has any.
	Timings coordinator.Timings
}

// Fallback says what a replica may do when its shard is not enough.
type Fallback int

const (
	// FallbackAny allows live reads and whole caches. It is the default.
	FallbackAny Fallback = iota
	// FallbackLiveOnly allows live reads, which cost requests, and loans of single namespaces. It refuses whole caches,
	// which cost memory.
	FallbackLiveOnly
	// FallbackNone refuses all of them.
	FallbackNone
)

// ErrFallback is the error of a read or a watch that Options.Fallback refuses.
var ErrFallback = objectcache.ErrFallback

// These are the defaults of controller-runtime, and of the coordinator.
const (
	defaultLeaseDuration, defaultRenewDeadline, defaultRetryPeriod = 15 * time.Second, 10 * time.Second, 2 * time.Second
	defaultGracePeriod, defaultShutdownTimeout                     = 30 * time.Second, 20 * time.Second
)

func (o *Options) complete(managerOptions manager.Options) error {
	if len(o.For) == 0 {
		if len(o.Owns)+len(o.Keys) > 0 || o.Key != "" && o.Key != shard.Namespace {
			return errors.New("sharded.Options.For must list the type that is reconciled, if Owns, Keys or Key is set; " +
				"with none of them, the replicas divide the namespaces")
		}
		o.Key, o.Hash = shard.Namespace, cmp.Or(o.Hash, shard.FNV1a)
		o.Balancing = cmp.Or(o.Balancing, &coordinator.Balancing{})
	}
	if o.Fallback < FallbackAny || o.Fallback > FallbackNone {
		return fmt.Errorf("sharded.Options.Fallback is %d, and must be FallbackAny, FallbackLiveOnly or FallbackNone",
			o.Fallback)
	}
	o.Key = cmp.Or(o.Key, shard.NamespacedName)
	if !slices.Contains([]shard.Key{shard.NamespacedName, shard.Namespace, shard.UID}, o.Key) {
		return fmt.Errorf("sharded.Options.Key is %q, and must be NamespacedName, Namespace or UID: with another, "+
			"an object could change owners without a handoff", o.Key)
	}
	locator, err := shard.NewLocator(o.Key, o.Hash)
	if err != nil {
		return err
	}
	o.Hash = locator.Hash()
	o.followTimings(managerOptions)
	o.Namespace = cmp.Or(o.Namespace, managerOptions.LeaderElectionNamespace)
	if o.Namespace == "" {
		if o.Namespace, err = pod.Namespace(); err != nil {
			return fmt.Errorf(
				"outside a pod, set the manager's LeaderElectionNamespace, or sharded.Options.Namespace, for the Leases: %w", err)
		}
	}
	return nil
}

// followTimings makes the replica as tolerant of an outage as the manager's leader election is told to be, and as quick
// to stop. Leader election allows ratios that the coordinator does not, and those are adjusted to the safe side.
func (o *Options) followTimings(m manager.Options) {
	t := &o.Timings
	if t.RenewPeriod == 0 && t.RenewDeadline == 0 && t.LeaseDuration == 0 {
		t.RenewDeadline = ptr.Deref(m.RenewDeadline, defaultRenewDeadline)
		t.RenewPeriod = min(ptr.Deref(m.RetryPeriod, defaultRetryPeriod), t.RenewDeadline/3)
		t.LeaseDuration = max(ptr.Deref(m.LeaseDuration, defaultLeaseDuration), t.RenewDeadline+t.RenewDeadline/5)
	}
	if t.ShutdownTimeout == 0 {
		t.ShutdownTimeout = defaultShutdownTimeout
		if grace := ptr.Deref(m.GracefulShutdownTimeout, defaultGracePeriod); grace >= 0 {
			t.ShutdownTimeout = min(max(grace, time.Millisecond), t.ShutdownTimeout)
		}
	}
}

func (o *Options) forCache() objectcache.Options {
	return objectcache.Options{
		Group: o.Group, For: o.For, Owns: o.Owns, Whole: o.Whole, Keys: o.Keys, Key: o.Key, Hash: o.Hash,
		RefuseLive: o.Fallback == FallbackNone, RefuseWhole: o.Fallback != FallbackAny,
		RequireServerFiltering: o.RequireServerFiltering, Metrics: metrics.Registry,
		Outage: cmp.Or(o.Timings.RenewDeadline, defaultRenewDeadline) + time.Second,
	}
}
