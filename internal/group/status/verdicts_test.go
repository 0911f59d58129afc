package status

import (
	"testing"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

func TestWhoCanTakeOverFromADrain(t *testing.T) {
	for _, tc := range []struct {
		from, to                   string
		unbalanced, waits, lacking bool
		want                       bool
	}{
		{want: true},
		{lacking: true},
		{from: "gold", to: "gold", waits: true, want: true},
		{from: "gold", want: true},
		{from: "gold", waits: true},
		{to: "gold"},
		{from: "gold", to: "silver"},
		{to: "gold", unbalanced: true, want: true},
	} {
		drained := Replica{Lease: "a", State: Active, Pool: tc.from}
		other := Replica{Lease: "b", State: Active, Pool: tc.to}
		other.record.Balance = &leases.Balance{Pins: []leases.Pin{{Pool: "gold", Wait: tc.waits}}}
		if tc.lacking {
			drained.record = leases.Member{Key: shard.UID, Resources: map[string]shard.Key{"pods": shard.UID}}
		}
		group := Group{Balanced: !tc.unbalanced, Replicas: []Replica{drained, other}}
		if got := group.HasSuccessor(drained); got != tc.want {
			t.Errorf("%+v: got %v", tc, got)
		}
	}
}
