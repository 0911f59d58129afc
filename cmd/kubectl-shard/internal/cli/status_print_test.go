package cli

import (
	"strings"
	"testing"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
)

func TestEveryWholeCacheIsNamedWithItsLargestCopy(t *testing.T) {
	var output strings.Builder
	a := &app{out: newPrinter(&output)}
	a.printWholeCaches([]groupstatus.Replica{
		{Whole: []leases.WholeCache{{Resource: "secrets", Objects: 3, Bytes: 3000}, {Resource: "ingresses"}}},
		{Whole: []leases.WholeCache{{Resource: "secrets", Objects: 2, Bytes: 2000}}},
	})
	const want = "Whole in 2 replicas: 3 secrets, 3.0 kB\nWhole in 1 replica: 0 ingresses, 0 B\n"
	if got := output.String(); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
