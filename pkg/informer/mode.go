package informer

import (
	"context"
	"errors"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/stream/source"
)

func modeGauge(registerer prometheus.Registerer) *prometheus.GaugeVec {
	if registerer == nil {
		registerer = prometheus.DefaultRegisterer
	}
	gauge := prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "kubeshard_informers",
		Help: "Sharded informers, by who filtered their latest response: server, unproven (the server seems to) or local.",
	}, []string{"group", "resource", "mode"})
	var registered prometheus.AlreadyRegisteredError
	if err := registerer.Register(gauge); errors.As(err, &registered) {
		if existing, ok := registered.ExistingCollector.(*prometheus.GaugeVec); ok {
			return existing
		}
	} else if err != nil {
		klog.Background().Error(err, "Cannot register kubeshard_informers")
	}
	return gauge
}

// modeTracker counts one informer under its current mode, and logs each mode once.
type modeTracker struct {
	gauge  *prometheus.GaugeVec
	source *source.Source

	mu     sync.Mutex
	mode   source.Mode
	logged map[source.Mode]bool
}

func (t *modeTracker) set(ctx context.Context, mode source.Mode) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if mode == t.mode {
		return
	}
	resource := t.source.Resource
	if t.mode != "" {
		t.gauge.WithLabelValues(resource.Group, resource.Resource, string(t.mode)).Dec()
	}
	t.mode = mode
	if mode == "" {
		return
	}
	t.gauge.WithLabelValues(resource.Group, resource.Resource, string(mode)).Inc()
	if !t.logged[mode] {
		t.logged[mode] = true
		klog.FromContext(ctx).Info("Sharded informer is filtering", "mode", mode,
			"resource", resource.GroupResource().String(), "key", t.source.Locator.Key(), "hash", t.source.Locator.Hash())
	}
}
