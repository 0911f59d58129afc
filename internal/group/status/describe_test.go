package status

import (
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

func TestReplicaIsJoiningOnlyWhileItStarts(t *testing.T) {
	now := time.Unix(1000, 0)
	for _, c := range []struct {
		name   string
		age    time.Duration
		claims shard.Set
		want   string
	}{
		{"just started", time.Second, shard.None(), Joining},
		{"slow to start", 6 * time.Second, shard.None(), Unable},
		{"failed soon after it got a share", time.Second, shard.All(), Unable},
	} {
		lease := &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.NewTime(now.Add(-c.age))},
			Spec:       coordinationv1.LeaseSpec{RenewTime: &metav1.MicroTime{Time: now}},
		}
		member := leases.Member{
			Standing: leases.Unable, State: leases.Leaving,
			Duration: metav1.Duration{Duration: 15 * time.Second}, Claims: leases.Ranges{Set: c.claims},
		}
		if got := replicaOf(lease, member, leases.Share{}, now).State; got != c.want {
			t.Errorf("%s: the state is %s, want %s", c.name, got, c.want)
		}
	}
}
