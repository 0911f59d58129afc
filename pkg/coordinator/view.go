package coordinator

import (
	"context"
	"fmt"
	"maps"
	"strconv"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/leases"
)

// observed is one version of a Lease. It never changes.
type observed[Record any] struct {
	lease  *coordinationv1.Lease
	record Record
	err    error     // why there is no record
	seenAt time.Time // when this version was first seen here, which is after it was written
	// renewed is set if an earlier version was seen too.
	renewed bool
}

type peer = observed[leases.Member]

func revisionOf(lease *coordinationv1.Lease) uint64 {
	revision, _ := strconv.ParseUint(lease.ResourceVersion, 10, 64)
	return revision
}

func observe[Record leases.Member | leases.Plan](before *observed[Record], lease *coordinationv1.Lease) *observed[Record] {
	if before != nil && before.lease.ResourceVersion == lease.ResourceVersion {
		return before
	}
	after := &observed[Record]{lease: lease, seenAt: time.Now(), renewed: before != nil}
	same := before != nil && before.lease.UID == lease.UID && leases.Fingerprint(before.lease) == leases.Fingerprint(lease)
	switch {
	case same && before.err == nil:
		after.record = before.record
	case before != nil && !same && lease.Spec.RenewTime.Before(before.lease.Spec.RenewTime):
		after.err = fmt.Errorf("the record in Lease %s was replaced by an older one", lease.Name)
	default:
		after.record, after.err = leases.Read[Record](lease)
	}
	return after
}

// snapshot is the group's Leases as they all stood at one revision.
type snapshot struct {
	peers map[string]*peer
	plan  *observed[leases.Plan] // nil if there is none
	// damagedAt is when information was last seen to be lost: at the first list, or when a Lease went or broke.
	damagedAt time.Time
	changedAt time.Time
	// longestLease is the longest duration that any Lease has shown, even one that is gone.
	longestLease time.Duration
}

func (s snapshot) planned() map[string]leases.Share {
	if s.plan == nil {
		return nil
	}
	return s.plan.record.Members
}

func (s snapshot) hasPlan() bool { return s.plan != nil && s.plan.err == nil }

// view follows the group's Leases. It is the store of a Reflector, and not an informer's,
// because a relist must replace everything at once.
type view struct {
	group string
	wake  func()

	mu      sync.Mutex
	current snapshot
}

func newView(group string, wake func()) *view { return &view{group: group, wake: wake} }

func (v *view) run(ctx context.Context, client coordinationclient.LeaseInterface) {
	selectors := metav1.ListOptions{LabelSelector: leases.GroupLabel + "=" + v.group}
	cache.NewReflectorWithOptions(leases.ListWatch(client, selectors), &coordinationv1.Lease{}, v, cache.ReflectorOptions{
		Name: "leases of " + v.group,
		// No range changes hands while the view is behind, so the usual 30 seconds are too long.
		Backoff: &wait.Backoff{Duration: 100 * time.Millisecond, Factor: 2, Jitter: 1, Steps: 5, Cap: time.Second},
	}).RunWithContext(ctx)
}

func (v *view) snapshot() snapshot {
	v.mu.Lock()
	defer v.mu.Unlock()
	copied := v.current
	copied.peers = maps.Clone(copied.peers)
	return copied
}

func (v *view) change(apply func()) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	apply()
	v.current.changedAt = time.Now()
	v.wake()
	return nil
}

func (v *view) put(lease *coordinationv1.Lease) {
	var broken bool
	if lease.Name == leases.PlanName(v.group) {
		before := v.current.plan
		v.current.plan = observe(before, lease)
		broken = v.current.plan != before && v.current.plan.err != nil
		for _, share := range v.current.planned() {
			v.current.longestLease = max(v.current.longestLease, share.Duration.Duration)
		}
	} else {
		before := v.current.peers[lease.Name]
		after := observe(before, lease)
		v.current.peers[lease.Name], broken = after, after != before && after.err != nil
		v.current.longestLease = max(v.current.longestLease, after.record.Duration.Duration)
	}
	if broken {
		v.current.damagedAt = time.Now()
	}
}

func (v *view) remove(name string) {
	if name == leases.PlanName(v.group) {
		v.current.plan = nil
	}
	delete(v.current.peers, name)
	v.current.damagedAt = time.Now()
}

func (v *view) Add(obj any) error { return v.Update(obj) }
func (v *view) Resync() error     { return nil }

func (v *view) Update(obj any) error {
	return v.change(func() { v.put(obj.(*coordinationv1.Lease)) })
}

func (v *view) Delete(obj any) error {
	return v.change(func() { v.remove(obj.(*coordinationv1.Lease).Name) })
}

// Replace counts as damage, since Leases may have come and gone unseen.
func (v *view) Replace(objs []any, _ string) error {
	return v.change(func() {
		if v.current.peers == nil {
			v.current.peers = map[string]*peer{}
		}
		listed := map[string]bool{}
		for _, obj := range objs {
			lease := obj.(*coordinationv1.Lease)
			listed[lease.Name] = true
			v.put(lease)
		}
		maps.DeleteFunc(v.current.peers, func(name string, _ *peer) bool { return !listed[name] })
		if !listed[leases.PlanName(v.group)] {
			v.current.plan = nil
		}
		v.current.damagedAt = time.Now()
	})
}
