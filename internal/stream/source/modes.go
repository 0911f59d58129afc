package source

import (
	"context"
	"errors"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"
)

// Modes is the metric that counts sources by their Mode.
type Modes struct{ gauge *prometheus.GaugeVec }

// NewModes registers the metric, or finds it registered. The default is Prometheus' default registry.
func NewModes(registerer prometheus.Registerer) Modes {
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
			return Modes{existing}
		}
	} else if err != nil {
		klog.Background().Error(err, "Cannot register kubeshard_informers")
	}
	return Modes{gauge}
}

// Count counts a source under its current mode, until the function that it returns is called.
func (m Modes) Count(s *Source) (stop func()) {
	t := &modeTracker{gauge: m.gauge, source: s, logged: map[Mode]bool{}}
	s.OnMode = t.set
	return func() { t.set(context.Background(), "") }
}

// modeTracker counts one informer under its current mode, and logs each mode once.
type modeTracker struct {
	gauge  *prometheus.GaugeVec
	source *Source

	mu     sync.Mutex // guards the fields below; no other lock of ours is taken under it
	mode   Mode
	logged map[Mode]bool
}

func (t *modeTracker) set(ctx context.Context, mode Mode) {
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
