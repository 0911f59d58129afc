package cli

import (
	"strings"
	"testing"

	"github.com/kubeshard/kubeshard/internal/groupstatus"
)

func TestHotKeyIsNamed(t *testing.T) {
	var output strings.Builder
	a := &app{out: newPrinter(&output)}
	a.printNotes(groupstatus.Replica{Identity: "a", State: groupstatus.Active, HotKey: "payments"})
	if want := `Hot key: "payments", on a,`; !strings.HasPrefix(output.String(), want) {
		t.Errorf("got %q, want %q", output.String(), want)
	}
}

func TestWhoCanTakeOverFromADrain(t *testing.T) {
	for _, tc := range []struct {
		from, to       string
		balanced, want bool
	}{
		{"", "", true, true},
		{"gold", "gold", true, true},
		{"gold", "", true, true},
		{"", "gold", true, false},
		{"gold", "silver", true, false},
		{"", "gold", false, true},
	} {
		drained := groupstatus.Replica{Lease: "a", State: groupstatus.Active, Pool: tc.from}
		other := groupstatus.Replica{Lease: "b", State: groupstatus.Active, Pool: tc.to}
		group := groupstatus.Group{Balanced: tc.balanced, Replicas: []groupstatus.Replica{drained, other}}
		if got := hasSuccessor(group, drained); got != tc.want {
			t.Errorf("%+v: got %v", tc, got)
		}
	}
}
