package coordinator

import (
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
)

type metrics struct {
	owned, unowned prometheus.Gauge
	handoff        prometheus.Histogram
}

func newMetrics(group string) *metrics {
	labels := prometheus.Labels{"shard_group": group}
	m := &metrics{
		owned: prometheus.NewGauge(prometheus.GaugeOpts{
			Name: "kubeshard_owned_ratio", ConstLabels: labels,
			Help: "The share of the hash line that this replica works on.",
		}),
		unowned: prometheus.NewGauge(prometheus.GaugeOpts{
			Name: "kubeshard_unowned_ratio", ConstLabels: labels,
			Help: "The share of the hash line that, as this replica sees it, no healthy replica with a recent renewal works on.",
		}),
		handoff: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "kubeshard_handoff_seconds", ConstLabels: labels, Buckets: prometheus.ExponentialBuckets(0.01, 2, 14),
			Help: "The time from this replica being ready for a range to its starting work there.",
		}),
	}
	m.unowned.Set(1)
	return m
}

// Describe and Collect let the three register as one.
func (m *metrics) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(m, out) }

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	out <- m.owned
	out <- m.unowned
	out <- m.handoff
}

func (m *metrics) register(registerer prometheus.Registerer) (unregister func(), err error) {
	if err := registerer.Register(m); err != nil {
		return nil, fmt.Errorf("registering metrics; two replicas in one process need a registry each: %w", err)
	}
	return func() { registerer.Unregister(m) }, nil
}
