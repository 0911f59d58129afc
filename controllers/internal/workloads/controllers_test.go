package workloads

import (
	"testing"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/kubernetes/pkg/controller/statefulset/metrics"
)

func TestOnlyTheGaugesOfAStatefulSetThatLeftAreDropped(t *testing.T) {
	metrics.Register()
	for _, namespace := range []string{"left", "stays"} {
		metrics.MaxUnavailable.WithLabelValues(namespace, "db", "Parallel").Set(1)
		metrics.UnavailableReplicas.WithLabelValues(namespace, "db", "OrderedReady").Set(2)
	}
	dropStatefulSetGauges(types.NamespacedName{Namespace: "left", Name: "db"})
	families, err := legacyregistry.DefaultGatherer.Gather()
	series := map[string]int{}
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			for _, label := range metric.GetLabel() {
				series[label.GetValue()]++
			}
		}
	}
	if err != nil || series["left"] != 0 || series["stays"] != 2 {
		t.Errorf("%d and %d series are left: %v", series["left"], series["stays"], err)
	}
}
