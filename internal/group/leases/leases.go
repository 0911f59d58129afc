// Package leases is the stored form of a group of replicas: one Lease for each member, one for the plan,
// and one for the planner's bulletin.
//
// A Lease holds its record as JSON in an annotation, beside the format's version and a checksum. A record that was
// edited by hand fails the checksum and is treated as corrupt, which is safer than believing it.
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
)

const (
	// GroupLabel is on the Leases of the members and the plan, with the group's name.
	GroupLabel = "kubeshard.io/group"
	// Format is the latest version. A record is written in format 1 if that can hold it.
	Format = 2

	formatAnnotation   = "kubeshard.io/format"
	recordAnnotation   = "kubeshard.io/record"
	checksumAnnotation = "kubeshard.io/checksum"
)

// ErrFormat is the error for a Lease in a later format than this program reads. Any other error of Read means that the
// Lease is corrupt.
var ErrFormat = errors.New("unknown format")

// PlanName names the plan's Lease. Members' Leases are named GROUP.RANDOM, and a group's name has no dot.
func PlanName(group string) string { return group + ".plan" }

type record interface {
	Member | Plan | Bulletin
	format() int
}

// Listed is a record whose Lease has GroupLabel, and so appears in a list of the group's Leases.
type Listed interface {
	record
	Member | Plan
}

func (Bulletin) format() int { return 1 }

func (m Member) format() int {
	if m.Claims.IsWholeSlots() && m.NoRoom.IsWholeSlots() {
		return 1
	}
	return 2
}

func (p Plan) format() int {
	for _, share := range p.Members {
		if !share.Slots.IsWholeSlots() {
			return 2
		}
	}
	if p.Balanced {
		return 2
	}
	return 1
}

// checksum covers the UID, so a Lease that is recreated from a backup has a new UID, fails the checksum, and is treated
// as corrupt. The UID is not known before the Lease is created, so the first record is summed without one.
func checksum(name string, uid types.UID, record string) string {
	return fmt.Sprintf("%08x", crc32.ChecksumIEEE([]byte(name+string(uid)+"\n"+record)))
}

// Write puts a record into a Lease that already has its name.
func Write[Record Listed](lease *coordinationv1.Lease, group string, record Record) {
	metav1.SetMetaDataLabel(&lease.ObjectMeta, GroupLabel, group)
	put(lease, record)
}

func put[Record record](lease *coordinationv1.Lease, record Record) {
	data, err := json.Marshal(record)
	if err != nil {
		panic(err) // Every record encodes.
	}
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, formatAnnotation, strconv.Itoa(record.format()))
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, recordAnnotation, string(data))
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, checksumAnnotation, checksum(lease.Name, lease.UID, string(data)))
}

// Read returns a Lease's record, or an empty one with an error.
func Read[Record record](lease *coordinationv1.Lease) (Record, error) {
	var record, none Record
	text, sum := lease.Annotations[recordAnnotation], lease.Annotations[checksumAnnotation]
	switch format, err := strconv.Atoi(lease.Annotations[formatAnnotation]); {
	case err == nil && format > Format:
		return none, fmt.Errorf("%w: Lease %s has format %d, and this program reads up to format %d",
			ErrFormat, lease.Name, format, Format)
	case format < 1 || sum != checksum(lease.Name, lease.UID, text) && sum != checksum(lease.Name, "", text):
		return none, fmt.Errorf("the record in Lease %s is missing or has been changed", lease.Name)
	}
	if err := json.Unmarshal([]byte(text), &record); err != nil {
		return none, fmt.Errorf("the record in Lease %s is corrupt: %w", lease.Name, err)
	}
	return record, nil
}

// Fingerprint identifies a Lease's record, or is empty if the Lease has none.
func Fingerprint(lease *coordinationv1.Lease) string {
	return lease.Annotations[formatAnnotation] + lease.Annotations[checksumAnnotation] +
		lease.Annotations[recordAnnotation]
}

// SpecDuration returns the duration in a Lease's spec, which every format sets.
func SpecDuration(lease *coordinationv1.Lease) time.Duration {
	if lease.Spec.LeaseDurationSeconds == nil {
		return 0
	}
	return time.Duration(*lease.Spec.LeaseDurationSeconds) * time.Second
}

// IsAsCreated reports whether a Lease still holds the record that it was created with.
func IsAsCreated(lease *coordinationv1.Lease) bool {
	return lease.UID != "" && lease.Annotations[checksumAnnotation] == checksum(lease.Name,
		"", lease.Annotations[recordAnnotation])
}

// Placeholder returns the empty Lease that is created before a plan is written. A Create cannot be made conditional and
// may take effect late, so it must carry no record. The plan follows in an update, which is conditional.
func Placeholder(group string) *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
		Name:        PlanName(group),
		Labels:      map[string]string{GroupLabel: group},
		Annotations: map[string]string{formatAnnotation: "1"},
	}}
}

// IsPlaceholder reports whether a Lease is as Placeholder made it.
func IsPlaceholder(lease *coordinationv1.Lease) bool {
	return Fingerprint(lease) == "1"
}

// Revision returns a Lease's resourceVersion as a number. The protocol relies on later writes having larger ones.
func Revision(lease *coordinationv1.Lease) uint64 {
	revision, _ := strconv.ParseUint(lease.ResourceVersion, 10, 64)
	return revision
}

// SameRecord reports whether two Leases have the same fingerprint.
func SameRecord(a, b *coordinationv1.Lease) bool {
	same := func(key string) bool { return a.Annotations[key] == b.Annotations[key] }
	return same(checksumAnnotation) && same(formatAnnotation) && same(recordAnnotation)
}
