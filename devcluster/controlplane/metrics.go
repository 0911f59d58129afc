package controlplane

import (
	"bytes"
	"context"
	"slices"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"k8s.io/client-go/kubernetes"
)

// Metrics is one scrape.
type Metrics map[string]*dto.MetricFamily

// Get returns the body of a GET as the administrator.
func (e *Endpoint) Get(ctx context.Context, uri string) ([]byte, error) {
	client, err := kubernetes.NewForConfig(e.Config())
	if err != nil {
		return nil, err
	}
	return client.RESTClient().Get().RequestURI(uri).DoRaw(ctx)
}

// Metrics scrapes the program.
func (e *Endpoint) Metrics(ctx context.Context) (Metrics, error) {
	body, err := e.Get(ctx, "/metrics")
	if err != nil {
		return nil, err
	}
	return ParseMetrics(body)
}

// ParseMetrics reads Prometheus' text format.
func ParseMetrics(body []byte) (Metrics, error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	return parser.TextToMetricFamilies(bytes.NewReader(body))
}

// Sum adds up the series that have all the labels, each given as "name=value".
// A histogram counts with the sum of its observations.
func (m Metrics) Sum(name string, labels ...string) (sum float64) {
	for _, series := range m[name].GetMetric() {
		matched := 0
		for _, pair := range series.GetLabel() {
			if slices.Contains(labels, pair.GetName()+"="+pair.GetValue()) {
				matched++
			}
		}
		if matched == len(labels) {
			sum += series.GetCounter().GetValue() + series.GetGauge().GetValue() + series.GetHistogram().GetSampleSum()
		}
	}
	return sum
}

// CollectGarbage runs a collection in the program.
func (e *Endpoint) CollectGarbage(ctx context.Context) error {
	_, err := e.Get(ctx, "/debug/pprof/heap?gc=1")
	return err
}

// LiveHeap returns the bytes in use. It collects twice, to empty the pools too.
func (e *Endpoint) LiveHeap(ctx context.Context) (float64, error) {
	for range 2 {
		if err := e.CollectGarbage(ctx); err != nil {
			return 0, err
		}
	}
	metrics, err := e.Metrics(ctx)
	return metrics.Sum("go_gc_heap_live_bytes"), err
}
