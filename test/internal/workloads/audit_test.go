package workloads

import (
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

// auditOf takes events such as "+1", "=1" and "-1": number 1 is added, becomes ready, and is deleted.
func auditOf(ownerKind, events string) *Audit {
	a := NewAudit()
	for event := range strings.FieldsSeq(events) {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{
			Name: "x-" + event[1:], Annotations: map[string]string{"batch.kubernetes.io/job-completion-index": event[1:]},
			OwnerReferences: []metav1.OwnerReference{{Kind: ownerKind, Name: "x", Controller: new(true)}},
		}}
		if event[0] == '=' {
			pod.Status.Phase = corev1.PodRunning
		}
		a.Observe(watch.Event{
			Type:   map[byte]watch.EventType{'+': watch.Added, '=': watch.Modified, '-': watch.Deleted}[event[0]],
			Object: pod,
		})
	}
	return a
}

func TestAudit(t *testing.T) {
	stock := auditOf("ReplicaSet", "+1 +2")
	for _, test := range []struct {
		kind, events string
		want         error
	}{
		{"ReplicaSet", "+1 +2 =2 -1 +3", nil},
		{"ReplicaSet", "+1 +2 +3 -3", ErrTooManyPods},
		{"Job", "+0 +1 =1", nil},
		{"Job", "+0 -0 +0", ErrRanTwice},
		{"CronJob", "+7 -7 +8", nil},
		{"CronJob", "+7 -7 +7", ErrSchedule},
		{"CronJob", "+7 +9", ErrSchedule},
		{"StatefulSet", "+0 =0 +1 =1 -1 +1 =1 -0 +0 =0 -1 -0", nil},
		{"StatefulSet", "+0 +1", ErrOrder},
		{"StatefulSet", "+0 =0 +1 -0", ErrOrder},
	} {
		if err := auditOf(test.kind, test.events).Check(stock); !errors.Is(err, test.want) {
			t.Errorf("%s, %s: got %v, want %v", test.kind, test.events, err, test.want)
		}
	}
}
