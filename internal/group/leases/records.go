package leases

import (
	"hash/crc32"
	"maps"
	"slices"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// State says whether a member wants a share. Standing says more, and Left is what only State can say.
type State string

// A member with an empty State wants a share.
const (
	Leaving State = "leaving" // It wants no share, and keeps working until others are ready for its ranges.
	Left    State = "left"    // It has stopped all work for good.
)

// Standing says whether a member can work. With any standing but Able, the member's State is Leaving or Left.
type Standing string

// The standings.
const (
	Able     Standing = "able"
	Reserve  Standing = "reserve" // It was unable a short while ago, and wants a share only if nobody else can take it.
	Unable   Standing = "unable"  // It is starting, or unhealthy.
	Stopping Standing = "stopping"
)

// AllResources is in the Resources of a group that shards every type: by namespace, or if it has none by name.
const AllResources = "*"

// Member is the record in one replica's own Lease.
type Member struct {
	Identity string     `json:"identity"`
	Key      shard.Key  `json:"key"`
	Hash     shard.Hash `json:"hash"`
	// Duration is how long after a renewal the member may still be working.
	Duration metav1.Duration `json:"duration"`
	// Claims are the ranges that the member works on, or is ready to work on once nobody else claims them.
	Claims Ranges `json:"claims"`
	State  State  `json:"state,omitempty"`
	// Replaces names this process's previous Lease, under which it has stopped all work.
	Replaces string `json:"replaces,omitempty"`
	// Resources gives the key of each sharded resource, for people and tools. It may have AllResources.
	Resources map[string]shard.Key `json:"resources,omitempty"`

	// Standing is empty in a Lease that release 0.1.0 wrote, which has none of the fields below.
	Standing Standing `json:"standing,omitempty"`
	// Reason explains the standings Unable and Reserve.
	Reason string `json:"reason,omitempty"`
	// Slow is set if the member is Unable only because its cache is slow to sync or catch up, and nothing has failed.
	Slow bool `json:"slow,omitempty"`
	// Duties says which controllers the member runs: a name for each guarded work queue, sorted. A name may repeat.
	Duties []string `json:"duties,omitempty"`
	// Scopes holds, by the Digest of a duty, that of the namespaces and selectors which limit the objects it works on.
	Scopes map[string]string `json:"scopes,omitempty"`
	// Watches holds a digest for each watch of the member's that others may lack, sorted.
	Watches []string `json:"watches,omitempty"`
	// Target and Standby acknowledge the member's latest order, so that the planner can stop repeating it.
	Target  Ranges `json:"target,omitzero"`
	Standby bool   `json:"standby,omitempty"`
	// Idle is the part of Claims in which the member starts no work, because it is still waiting or already draining.
	Idle Ranges `json:"idle,omitzero"`
	// Had is the share that the member lost a short while ago, and would like back.
	Had Ranges `json:"had,omitzero"`
	// Balance is nil unless the member asks for the hash space to be divided by load.
	Balance *Balance `json:"balance,omitempty"`
	// NoRoom is the ranges that the member must not be given. If it is Full, that is all that it does not have.
	NoRoom Ranges `json:"noRoom,omitzero"`
	Full   bool   `json:"full,omitempty"`
	// MaxShare, if set, is the most of the group's load that it may be given.
	MaxShare float64  `json:"maxShare,omitempty"`
	Memory   Pressure `json:"memory,omitempty"`
	// Preparing is set while a member that has a memory limit caches a share that no plan has given it yet.
	Preparing bool `json:"preparing,omitempty"`
}

// Digest is a short stand-in for a text that members only compare. Each renewal repeats the whole record.
func Digest(text string) string {
	return strconv.FormatUint(uint64(crc32.ChecksumIEEE([]byte(text))), 36)
}

// IsObsolete reports whether release 0.1.0 wrote the record. Such a replica follows another protocol, so it cannot be a
// member beside today's.
func (m Member) IsObsolete() bool { return m.Standing == "" }

// Plan says who should own what, by the names of members' Leases. It also lists everyone who
// may hold a claim, so that a member whose Lease was deleted is not overlooked.
type Plan struct {
	Members map[string]Share `json:"members"`
	// Balanced is set if the shares are by load. Waiting names the empty pools that pinned key values are waiting for.
	Balanced bool     `json:"balanced,omitempty"`
	Waiting  []string `json:"waiting,omitempty"`
	// Withheld is the points of those key values, and what members have beyond their MaxShare. Their present owners must
	// give them up, although there is no next owner.
	Withheld Ranges   `json:"withheld,omitzero"`
	Shortage Shortage `json:"shortage,omitzero"`
	// Size is how many members had shares of late. If several have just stopped, successors may be on their way.
	Size int `json:"size,omitempty"`
	// Load is that of the whole hash space, as it was known when shares last moved. It outlasts those who measured it.
	Load Pieces `json:"load,omitempty"`
}

// Equal reports whether two plans say the same, but for their Load.
func (p Plan) Equal(other Plan) bool {
	return p.Balanced == other.Balanced && slices.Equal(p.Waiting, other.Waiting) &&
		p.Withheld.Equal(other.Withheld.Set) && p.Shortage.Equal(other.Shortage) && p.Size == other.Size &&
		maps.EqualFunc(p.Members, other.Members, Share.Equal)
}

// Share is one member's entry in the plan.
type Share struct {
	Slots    Ranges          `json:"slots"`
	Duration metav1.Duration `json:"duration"`
	// Standby says why a member that could work has no share.
	Standby string `json:"standby,omitempty"`
	// Refused is set if that reason is permanent, so that the member should exit with an error.
	Refused bool `json:"refused,omitempty"`
	// Kills counts the processes of this identity that seem to have been killed for their memory.
	Kills int `json:"kills,omitempty"`
	// Pool and Weight are copied from the member's Lease, in case that is lost. A weight of 1 is left out.
	Pool   string  `json:"pool,omitempty"`
	Weight float64 `json:"weight,omitempty"`
}

// Equal reports whether two entries say the same.
func (s Share) Equal(other Share) bool {
	return s.Slots.Equal(other.Slots.Set) && s.Duration == other.Duration && s.Standby == other.Standby &&
		s.Refused == other.Refused && s.Kills == other.Kills && s.Pool == other.Pool && s.Weight == other.Weight
}
