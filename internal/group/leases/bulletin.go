package leases

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// The bulletin has bulletinLabel instead of GroupLabel, so that no replica mistakes it for a member's Lease.
	bulletinLabel = "kubeshard.io/bulletin"
	// ordersAnnotation has a line for each order: a member's name, a space, and JSON. A member decodes only its own.
	ordersAnnotation = "kubeshard.io/orders"
	// maxOrdersSize keeps a bulletin under the 256 KiB that an object's annotations may take.
	maxOrdersSize = 200 << 10
)

// BulletinName names the bulletin's Lease.
func BulletinName(group string) string { return group + ".bulletin" }

// Bulletin is what the planner tells the members, most of which watch no other Lease. Writing it is also the planner's
// heartbeat.
type Bulletin struct {
	// Planner and Deputies are the Lease names of the members that watch all of the group's Leases.
	Planner  string     `json:"planner"`
	Deputies []string   `json:"deputies,omitempty"`
	Key      shard.Key  `json:"key"`
	Hash     shard.Hash `json:"hash"`
	// Period is the longest time between two bulletins.
	Period time.Duration `json:"period"`
	// LongestLease is the longest Duration that any member has had.
	LongestLease time.Duration `json:"longestLease"`
	Members      int           `json:"members"`
	// Unowned is the share of the hash space that nobody works on.
	Unowned float64 `json:"unowned"`
	// NoRoom is the part of that which nobody has room for.
	NoRoom float64 `json:"noRoom,omitempty"`
	// Mail is set while work-queue requests are being forwarded between replicas. It tells every member to watch for
	// them.
	Mail   bool   `json:"mail,omitempty"`
	Memory Memory `json:"memory,omitzero"`
	// Lapsed is set while the events of some range may be reaching no replica, as after a crash. Recovered takes a new
	// value each time that has ended.
	Lapsed    bool   `json:"lapsed,omitempty"`
	Recovered uint64 `json:"recovered,omitempty"`
	// Unwatched holds, for an entry of some member's Watches, the shares of the members that lack it.
	Unwatched Unwatched `json:"unwatched,omitempty"`

	OrdersChecksum uint32 `json:"ordersChecksum"`
}

// Unwatched is by the digest of a watch.
type Unwatched map[string]Ranges

// Equal reports whether both say the same.
func (u Unwatched) Equal(other Unwatched) bool {
	return maps.EqualFunc(u, other, func(a, b Ranges) bool { return a.Equal(b.Set) })
}

// Memory is the state that a planner passes on to its successor. Their clocks may not agree, so each deadline is stored
// as the time that remains.
type Memory struct {
	// Newest is the last member whose joining made the group grow, and SizeBefore is how many members had shares before
	// that. Both are forgotten when NewestFor runs out.
	Newest     string        `json:"newest,omitempty"`
	NewestFor  time.Duration `json:"newestFor,omitempty"`
	SizeBefore int           `json:"sizeBefore,omitempty"`
	// While RolloutFor lasts, a rolling update is replacing RolloutSize members.
	RolloutFor  time.Duration `json:"rolloutFor,omitempty"`
	RolloutSize int           `json:"rolloutSize,omitempty"`
	// RecoveryFor starts when all members are unable to work at once. While it lasts, unable members keep their shares.
	RecoveryFor time.Duration `json:"recoveryFor,omitempty"`
	// While GatherFor lasts, the plan keeps its Size.
	GatherFor time.Duration `json:"gatherFor,omitempty"`
	Crashes   []Crashes     `json:"crashes,omitempty"`
}

// Crashes counts the Leases of one identity that have expired, and Kills those of them whose process may have run out
// of memory. Last names the latest of them, and For is how much longer the counts are remembered.
type Crashes struct {
	Identity string        `json:"identity"`
	Count    int           `json:"count"`
	Kills    int           `json:"kills,omitempty"`
	Last     string        `json:"last"`
	For      time.Duration `json:"for"`
}

// Order is the planner's instruction to one member, and all that the member needs to know about the others. Obeying it
// is safe however late it arrives.
type Order struct {
	// Plan is the revision of the plan from which Share, Standby, Refused and Kills are copied. It is zero if no plan
	// lists the member.
	Plan    uint64 `json:"plan,omitempty"`
	Share   Ranges `json:"share,omitzero"`
	Standby string `json:"standby,omitempty"`
	Refused bool   `json:"refused,omitempty"`
	Kills   int    `json:"kills,omitempty"`
	// Prepare is the share that a new group's first plan is likely to give. The member may cache it, but not claim it.
	// Kills then comes from the same draft.
	Prepare Ranges `json:"prepare,omitzero"`
	// Keep is the ranges that the plan has taken away after the member claimed them. Their last owner may have let go
	// already, so the member goes on to work on them until their next owner claims them.
	Keep Ranges `json:"keep,omitzero"`
	// Give is the ranges that the member should stop working on, usually because their next owner is ready for them.
	Give Ranges `json:"give,omitzero"`
	// Clear is the ranges that the member may start on: no other member claimed them at some moment when this member's
	// Lease was at the revision AsOf.
	Clear Ranges `json:"clear,omitzero"`
	AsOf  uint64 `json:"asOf,omitempty"`
	// WaitsFor names the members that still claim ranges which this one is waiting for. It is for logs and Events.
	WaitsFor string `json:"waitsFor,omitempty"`
}

// WriteBulletin puts a bulletin into a Lease that already has its name, with as many of the orders as fit, and returns
// their size in bytes. Orders that are left out will fit in a later bulletin, once these have been obeyed.
func WriteBulletin(lease *coordinationv1.Lease, group string, bulletin Bulletin, orders map[string]Order) int {
	lines := []byte("\n")
	for _, name := range slices.Sorted(maps.Keys(orders)) {
		order, _ := json.Marshal(orders[name]) // Every order encodes.
		if len(lines)+len(order) < maxOrdersSize {
			lines = fmt.Appendf(lines, "%s %s\n", name, order)
		}
	}
	bulletin.OrdersChecksum = crc32.ChecksumIEEE(lines)
	metav1.SetMetaDataLabel(&lease.ObjectMeta, bulletinLabel, group)
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, ordersAnnotation, string(lines))
	put(lease, bulletin)
	return len(lines)
}

// ReadBulletin returns a bulletin, and a member's order or nil.
func ReadBulletin(lease *coordinationv1.Lease, member string) (Bulletin, *Order, error) {
	bulletin, err := Read[Bulletin](lease)
	if err != nil {
		return Bulletin{}, nil, err
	}
	lines := lease.Annotations[ordersAnnotation]
	if crc32.ChecksumIEEE([]byte(lines)) != bulletin.OrdersChecksum {
		return Bulletin{}, nil, fmt.Errorf("the orders in Lease %s have been changed", lease.Name)
	}
	_, rest, found := strings.Cut(lines, "\n"+member+" ")
	if !found {
		return bulletin, nil, nil
	}
	line, _, _ := strings.Cut(rest, "\n")
	var order Order
	if err := json.Unmarshal([]byte(line), &order); err != nil {
		return Bulletin{}, nil, fmt.Errorf("an order in Lease %s is corrupt: %w", lease.Name, err)
	}
	return bulletin, &order, nil
}
