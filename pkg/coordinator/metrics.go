package coordinator

import (
	"errors"
	"strconv"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kubeshard/kubeshard/internal/group/leases"
)

type metrics struct {
	owned, objects, waiting, ready   prometheus.Gauge
	unowned, unownedFor, unforwarded prometheus.Gauge
	noRoom, memory                   prometheus.Gauge
	handoff                          prometheus.Histogram

	wholeObjects, wholeBytes *prometheus.Desc
	whole                    atomic.Pointer[[]leases.WholeCache]
}

func newMetrics(group string) *metrics {
	labels := prometheus.Labels{"shard_group": group}
	gauge := func(name, help string) prometheus.Gauge {
		return prometheus.NewGauge(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: labels})
	}
	m := &metrics{
		owned:   gauge("kubeshard_owned_ratio", "The share of the hash space that this replica works on."),
		objects: gauge("kubeshard_owned_objects", "The cached objects of sharded types in this replica's share."),
		waiting: gauge("kubeshard_waiting_requests", "The requests in this replica's share that wait for a worker."),
		ready: gauge("kubeshard_replica_ready",
			"1 if this replica has joined its group and is able to work, and otherwise 0."),
		unowned: gauge("kubeshard_unowned_ratio",
			"The share of the hash space that, as this replica sees it, no healthy replica with a recent renewal works on."),
		unownedFor: gauge("kubeshard_unowned_seconds",
			"For how long kubeshard_unowned_ratio has been above zero without a break."),
		noRoom: gauge("kubeshard_no_room_ratio",
			"The share of the hash space that has no worker because no replica has room for it."),
		memory: gauge("kubeshard_memory_ratio",
			"The part of its memory limit that this process needs, or 0 if it has none. A replica is full at 0.8."),
		unforwarded: gauge("kubeshard_unforwarded_requests",
			"The requests for other replicas' objects that wait because this replica cannot store them in a Lease."),
		handoff: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "kubeshard_handoff_seconds", ConstLabels: labels, Buckets: prometheus.ExponentialBuckets(0.01, 2, 14),
			Help: "The time from this replica being ready for a range to its starting work there.",
		}),
		wholeObjects: prometheus.NewDesc("kubeshard_whole_cache_objects",
			"The objects of a type that this replica caches for all shards.", []string{"group", "resource"}, labels),
		wholeBytes: prometheus.NewDesc("kubeshard_whole_cache_bytes",
			"An estimate of the size of those objects as JSON.", []string{"group", "resource"}, labels),
	}
	m.unowned.Set(1)
	m.whole.Store(new([]leases.WholeCache))
	return m
}

// Describe and Collect let them all register as one.
func (m *metrics) Describe(out chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(m, out)
	out <- m.wholeObjects
	out <- m.wholeBytes
}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	for _, metric := range []prometheus.Metric{
		m.owned, m.objects, m.waiting, m.ready, m.unowned, m.unownedFor, m.unforwarded, m.noRoom, m.memory, m.handoff,
	} {
		out <- metric
	}
	for _, w := range *m.whole.Load() {
		r := schema.ParseGroupResource(w.Resource)
		out <- prometheus.MustNewConstMetric(m.wholeObjects, prometheus.GaugeValue, float64(w.Objects), r.Group, r.Resource)
		out <- prometheus.MustNewConstMetric(m.wholeBytes, prometheus.GaugeValue, float64(w.Bytes), r.Group, r.Resource)
	}
}

// register allows for several replicas of one group name in a process, as when it manages several clusters. The metrics
// of all but the first get the label shard_replica.
func (m *metrics) register(registerer prometheus.Registerer) (unregister func(), err error) {
	err = registerer.Register(m)
	if !errors.As(err, &prometheus.AlreadyRegisteredError{}) {
		return func() { registerer.Unregister(m) }, err
	}
	label := prometheus.Labels{"shard_replica": strconv.FormatInt(furtherReplicas.Add(1)+1, 10)}
	further := &furtherMetrics{}
	further.shown.Store(new(prometheus.WrapCollectorWith(label, m)))
	return func() { further.shown.Store(nil) }, registerer.Register(further)
}

var furtherReplicas atomic.Int64

// furtherMetrics describes nothing, since a registry refuses to describe one name with two sets of labels. For the same
// reason it cannot be unregistered, and only falls silent.
type furtherMetrics struct {
	shown atomic.Pointer[prometheus.Collector]
}

func (*furtherMetrics) Describe(chan<- *prometheus.Desc) {}

func (f *furtherMetrics) Collect(out chan<- prometheus.Metric) {
	if shown := f.shown.Load(); shown != nil {
		(*shown).Collect(out)
	}
}
