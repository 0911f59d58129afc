// Package leases is the stored form of a group of replicas: one Lease for each member, and one for the plan.
//
// A Lease holds its record as JSON in an annotation, beside the format's version and a checksum.
// The checksum makes a hand edit count as corruption, which is safe, and not as a statement.
package leases

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"strconv"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kubeshard/kubeshard/internal/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

const (
	// GroupLabel is on every Lease of a group, with the group's name.
	GroupLabel = "kubeshard.io/group"
	// Format is the version that this code reads and writes.
	Format = 1

	formatAnnotation   = "kubeshard.io/format"
	recordAnnotation   = "kubeshard.io/record"
	checksumAnnotation = "kubeshard.io/checksum"
)

// ErrFormat is the error for a Lease of another version. Any other error of Read means corruption.
var ErrFormat = errors.New("unknown format")

// PlanName names the plan's Lease. Members' Leases are named GROUP.RANDOM, and a group's name has no dot.
func PlanName(group string) string { return group + ".plan" }

// State is how far a member is on its way out.
type State string

// A member with no state is staying.
const (
	Leaving State = "leaving" // It wants no slots, and works on until others are ready for them.
	Left    State = "left"    // It has stopped all work for good.
)

// Member is what one replica says of itself.
type Member struct {
	Identity string     `json:"identity"`
	Key      shard.Key  `json:"key"`
	Hash     shard.Hash `json:"hash"`
	// Duration is how long after a renewal the member may still be working.
	Duration metav1.Duration `json:"duration"`
	// Claims are the slots that it works on, or is ready to once nobody else claims them.
	Claims slots.Set `json:"claims"`
	State  State     `json:"state,omitempty"`
	// Replaces names this process's previous Lease, under which it has stopped all work.
	Replaces string `json:"replaces,omitempty"`
	// Resources gives the key of each sharded resource, for people and tools.
	Resources map[string]shard.Key `json:"resources,omitempty"`
}

// Plan says who should own what, by the names of members' Leases. It also lists everyone who
// may hold a claim, so that a member whose Lease was deleted is not overlooked.
type Plan struct {
	Members map[string]Share `json:"members"`
}

// Share is one member's entry in the plan.
type Share struct {
	Slots    slots.Set       `json:"slots"`
	Duration metav1.Duration `json:"duration"`
}

// checksum covers the UID, so that a copy restored from a backup is no statement either. A Lease has none until it is created.
func checksum(name string, uid types.UID, record string) string {
	return fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(name+string(uid)+"\n"+record)))
}

// Write puts a record into a Lease that already has its name.
func Write[Record Member | Plan](lease *coordinationv1.Lease, group string, record Record) {
	data, err := json.Marshal(record)
	if err != nil {
		panic(err) // Both types always encode.
	}
	metav1.SetMetaDataLabel(&lease.ObjectMeta, GroupLabel, group)
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, formatAnnotation, strconv.Itoa(Format))
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, recordAnnotation, string(data))
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, checksumAnnotation, checksum(lease.Name, lease.UID, string(data)))
}

// Read returns a Lease's record, or an empty one with an error.
func Read[Record Member | Plan](lease *coordinationv1.Lease) (Record, error) {
	var record, none Record
	text, sum := lease.Annotations[recordAnnotation], lease.Annotations[checksumAnnotation]
	switch format, err := strconv.Atoi(lease.Annotations[formatAnnotation]); {
	case err == nil && format > Format:
		return none, fmt.Errorf("%w: Lease %s has format %d, and this program reads format %d", ErrFormat, lease.Name, format, Format)
	case format != Format || sum != checksum(lease.Name, lease.UID, text) && sum != checksum(lease.Name, "", text):
		return none, fmt.Errorf("the record in Lease %s is missing or has been changed", lease.Name)
	}
	if err := json.Unmarshal([]byte(text), &record); err != nil {
		return none, fmt.Errorf("the record in Lease %s is corrupt: %w", lease.Name, err)
	}
	return record, nil
}

// Fingerprint identifies a Lease's record, or is empty if the Lease has none.
func Fingerprint(lease *coordinationv1.Lease) string {
	return lease.Annotations[formatAnnotation] + lease.Annotations[checksumAnnotation] + lease.Annotations[recordAnnotation]
}

// SpecDuration returns the duration in a Lease's spec, which every format sets.
func SpecDuration(lease *coordinationv1.Lease) time.Duration {
	if lease.Spec.LeaseDurationSeconds == nil {
		return 0
	}
	return time.Duration(*lease.Spec.LeaseDurationSeconds) * time.Second
}
