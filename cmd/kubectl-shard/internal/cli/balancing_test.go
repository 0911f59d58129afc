package cli

import (
	"strings"
	"testing"

	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
)

func TestHotKeyIsNamed(t *testing.T) {
	var output strings.Builder
	a := &app{out: newPrinter(&output)}
	a.printNotes(groupstatus.Replica{Identity: "a", State: groupstatus.Active, HotKey: "payments"})
	if want := `Hot key: "payments", on a,`; !strings.HasPrefix(output.String(), want) {
		t.Errorf("got %q, want %q", output.String(), want)
	}
}
