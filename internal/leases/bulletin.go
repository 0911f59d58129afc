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
	// bulletinLabel is there in place of GroupLabel, so that no replica takes the bulletin for a member.
	bulletinLabel = "kubeshard.io/bulletin"
	// ordersAnnotation has a line for each order: a member's name, a space, and JSON. A member decodes only its own.
	ordersAnnotation = "kubeshard.io/orders"
	// maxOrdersSize keeps a bulletin under the 256 KiB that an object's annotations may take.
	maxOrdersSize = 200 << 10
)

// BulletinName names the bulletin's Lease.
func BulletinName(group string) string { return group + ".bulletin" }

// Bulletin is what the planner tells the members that do not watch the group. Writing it is also the
// planner's heartbeat.
type Bulletin struct {
	// Planner and Deputies are the members that watch every Lease, by name.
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
	// Mail is set while requests are being passed between replicas.
	Mail   bool   `json:"mail,omitempty"`
	Memory Memory `json:"memory,omitzero"`

	OrdersChecksum uint32 `json:"ordersChecksum"`
}

// Memory is what a planner passes on to the next. Clocks do not agree, so each time is a countdown.
type Memory struct {
	// Newest is the last member that made the group grow, and SizeBefore the number that had shares until then.
	Newest     string        `json:"newest,omitempty"`
	NewestFor  time.Duration `json:"newestFor,omitempty"`
	SizeBefore int           `json:"sizeBefore,omitempty"`
	// While RolloutFor lasts, a rolling update is replacing RolloutSize members.
	RolloutFor  time.Duration `json:"rolloutFor,omitempty"`
	RolloutSize int           `json:"rolloutSize,omitempty"`
	// While RecoveryFor lasts, all members were unable a moment ago.
	RecoveryFor time.Duration `json:"recoveryFor,omitempty"`
	Crashes     []Crashes     `json:"crashes,omitempty"`
}

// Crashes counts the Leases of one identity that have expired.
type Crashes struct {
	Identity string        `json:"identity"`
	Count    int           `json:"count"`
	Last     string        `json:"last"`
	For      time.Duration `json:"for"`
}

// Order is all that one member needs to know of the others. It is harmless however late it arrives.
type Order struct {
	// Share, Standby and Refused are the member's entry in the plan of this revision. It is zero if there is none.
	Plan    uint64 `json:"plan,omitempty"`
	Share   Ranges `json:"share,omitzero"`
	Standby string `json:"standby,omitempty"`
	Refused bool   `json:"refused,omitempty"`
	// Give is what the member claims and its next owner is ready for.
	Give Ranges `json:"give,omitzero"`
	// Clear is what nobody else claimed, at some moment when the member's Lease was at the revision AsOf.
	Clear Ranges `json:"clear,omitzero"`
	AsOf  uint64 `json:"asOf,omitempty"`
	// WaitsFor names, for people, those who still hold some of what the member is ready for.
	WaitsFor string `json:"waitsFor,omitempty"`
}

// WriteBulletin puts a bulletin into a Lease that already has its name, with as many
// of the orders as fit. It returns their size. The others fit once these have been obeyed.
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
