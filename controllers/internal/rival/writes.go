package rival

import (
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
)

// clockSkew is how far the API server's clock may be ahead of this one without causing a false alarm.
const clockSkew = 5 * time.Second

// Alarm notices when kube-controller-manager writes the status of a workload. That works on any cluster, but
// only after the fact.
type Alarm struct {
	logger  klog.Logger
	since   time.Time
	writes  prometheus.Counter
	logging rate.Sometimes
}

// NewAlarm ignores the writes that were made before now.
func NewAlarm(logger klog.Logger, metrics prometheus.Registerer) *Alarm {
	a := &Alarm{logger: logger, since: time.Now().Add(clockSkew), logging: rate.Sometimes{Interval: 10 * time.Second}}
	a.writes = prometheus.NewCounter(prometheus.CounterOpts{
		Name: "kubeshard_rival_writes_total",
		Help: "Versions of workloads whose status kube-controller-manager has written since this replica started.",
	})
	metrics.MustRegister(a.writes)
	return a
}

// Observe needs the object's managed fields, in which a program goes by the name of its file.
func (a *Alarm) Observe(obj metav1.Object) {
	switch obj.(type) {
	case *appsv1.Deployment, *appsv1.ReplicaSet, *appsv1.StatefulSet, *batchv1.Job, *batchv1.CronJob:
	default:
		return
	}
	for _, entry := range obj.GetManagedFields() {
		if strings.HasPrefix(entry.Manager, stock) && entry.Subresource == "status" && entry.Time != nil &&
			entry.Time.After(a.since) {
			a.writes.Inc()
			a.logging.Do(func() {
				a.logger.Error(nil, "kube-controller-manager is running the same controllers, so work is being done twice",
					"type", fmt.Sprintf("%T", obj), "object", klog.KObj(obj), "fix", fix)
			})
		}
	}
}
