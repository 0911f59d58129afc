package leases

import (
	"encoding/json"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// reportAnnotation is apart from the record, so that a renewal which changes only the report is news to no replica.
const reportAnnotation = "kubeshard.io/report"

// Filtering says where the objects of other shards are left out.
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

// Report is what a member says of itself to people. No decision depends on it.
type Report struct {
	Version string `json:"version"`
	// Share is the part of the hash space that the member owned when it measured the rest.
	Share float64 `json:"share"`
	// Objects is nil if the member does not know its program's caches.
	Objects *int `json:"objects,omitempty"`
	// Waiting counts the requests that wait for a worker.
	Waiting int `json:"waiting"`
	// Load is in the unit of Load's pieces.
	Load      float64   `json:"load"`
	Filtering Filtering `json:"filtering,omitempty"`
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
