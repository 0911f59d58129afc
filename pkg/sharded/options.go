package sharded

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Options says what is sharded. Group and For are required.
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
	// Whole lists types in For, Owns or Keys that are cached whole from the start. A For type is still
	// reconciled in shards.
	Whole []client.Object
	// Fallback says whether to read from the API server, or cache a type whole, when the shard is not enough.
	Fallback Fallback

	// Key is the shard key of the For types: shard.NamespacedName (the default), shard.Namespace or shard.UID. Under
	// shard.Namespace, a cluster-scoped type is sharded by its name.
	Key shard.Key
	// Hash applies to all types. The default is that of Key.
	Hash shard.Hash

	// Balancing, if set, divides the objects by load and not by hash, and allows weights and pools.
	Balancing *coordinator.Balancing

	// OnRelease is called for each For object that the replica gives up, after its last reconcile here.
	// The object still exists: drop local state, and touch nothing external. It must be quick,
	// and must not change the object.
	OnRelease func(client.Object)

	// RequireServerFiltering refuses to fall back to filtering in this process.
	RequireServerFiltering bool
	Timings                coordinator.Timings
}

const podNamespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

func (o *Options) complete(managerOptions manager.Options) error {
	if len(o.For) == 0 {
		return errors.New("sharded.Options.For must list the type that is reconciled")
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
	o.Namespace = cmp.Or(o.Namespace, managerOptions.LeaderElectionNamespace)
	if o.Namespace == "" {
		data, err := os.ReadFile(podNamespaceFile)
		if err != nil {
			return fmt.Errorf("outside a pod, set sharded.Options.Namespace for the group's Leases: %w", err)
		}
		o.Namespace = strings.TrimSpace(string(data))
	}
	return nil
}
