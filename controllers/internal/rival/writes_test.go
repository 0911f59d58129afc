package rival

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
)

func TestAlarmCountsARivalsNewWritesInTheMetricThatTheAlertReads(t *testing.T) {
	registry := prometheus.NewRegistry()
	alarm := NewAlarm(klog.Logger{}, registry)
	before, after := &metav1.Time{Time: time.Now()}, &metav1.Time{Time: time.Now().Add(time.Minute)}
	alarm.Observe(&appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{ManagedFields: []metav1.ManagedFieldsEntry{
		{Manager: stock, Subresource: "status", Time: before},
		{Manager: stock, Subresource: "scale", Time: after},
		{Manager: "kubeshard-controller-manager", Subresource: "status", Time: after},
		{Manager: stock, Subresource: "status", Time: after},
	}}})
	families, err := registry.Gather()
	if err != nil || len(families) != 1 || families[0].GetMetric()[0].GetCounter().GetValue() != 1 {
		t.Fatalf("want one write, got %v and %v", families, err)
	}
	alerts, err := os.ReadFile("../../../monitoring/alerts.yaml")
	if name := families[0].GetName(); err != nil || !strings.Contains(string(alerts), "increase("+name+"[") {
		t.Errorf("no alert reads %s: %v", name, err)
	}
}
