package leases

import (
	"encoding/json"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// reportAnnotation is separate from the record, so that other replicas treat a write that changes only the report as a
// plain renewal.
const reportAnnotation = "kubeshard.io/report"

// Filtering says where the objects of other shards are filtered out.
type Filtering string

// The values of Filtering. If a replica's caches differ, it reports the one that costs most.
const (
	FilteredByServer Filtering = "server"
	FilteredInClient Filtering = "client"
	// CachedWhole means that some sharded type is cached in full.
	CachedWhole Filtering = "whole"
	// OwnsAll means that there is nothing to leave out.
	OwnsAll Filtering = "none"
)

// Report is the status that a member publishes for people to read. No replica's decision depends on it.
type Report struct {
	Version string `json:"version"`
	// Share is the fraction of the hash space that the member owned when it measured the other fields.
	Share float64 `json:"share"`
	// Objects is nil if the member does not know its program's caches.
	Objects *int `json:"objects,omitempty"`
	// Waiting counts the requests that wait for a worker.
	Waiting int `json:"waiting"`
	// Load is in the same unit as the type Load, in which one cached object counts as 1.
	Load      float64   `json:"load"`
	Filtering Filtering `json:"filtering,omitempty"`
	// Memory is the fraction of its limit that the process needs, or zero if it has none.
	Memory float64 `json:"memory,omitempty"`
	// Whole holds the largest of the types that the member caches for all shards, largest first.
	Whole []WholeCache `json:"whole,omitempty"`
}

// WholeCache is the size of a type that is cached for all shards.
type WholeCache struct {
	Resource string `json:"resource"`
	Objects  int    `json:"objects"`
	// Bytes is an estimate, of the objects as JSON.
	Bytes int `json:"bytes"`
}

// WriteReport puts a report into a member's Lease.
func WriteReport(lease *coordinationv1.Lease, report Report) {
	data, _ := json.Marshal(report) // Only a number that is not finite fails, and the report is then left empty.
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, reportAnnotation, string(data))
}

// ReadReport returns nil if a Lease has no report that can be read.
func ReadReport(lease *coordinationv1.Lease) *Report {
	var report *Report
	if json.Unmarshal([]byte(lease.Annotations[reportAnnotation]), &report) == nil {
		return report
	}
	return nil
}
