package library

import (
	"flag"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kubeshard/kubeshard/internal/mutant"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var withMutants = flag.Bool("mutants", false, "plant bugs in the library, and want the differential test to find each")

var mutants = []struct {
	name           string
	file, old, new string
	want           error
}{
	{"a forwarded request loses its delay", "internal/queue/guard/requests.go", "l.Due = r.due", "", errMissing},
	{"a forwarded request loses its priority", "internal/queue/guard/requests.go",
		"\tPriority: r.priority, Backoff: r.backoff, Gained", "\tBackoff: r.backoff, Gained", errPriority},
	{"a gain's request takes the place of a delayed one", "internal/queue/guard/guard.go",
		"g.config.Merges && !ready.gained", "g.config.Merges", errMissing},
	{"unserved requests are not handed over", "internal/queue/guard/handoff.go", "g.set.post(letters...)", "_ = letters",
		errMissing},
	{"a renamed controller takes no requests", "internal/queue/guard/mail.go", "g.describe().duty != l.Duty()", "true",
		errMissing},
	{"a late watch is taken to be in every replica", "pkg/sharded/sources.go", `kind == "Kind" && s.late`,
		`kind == "Kind" && false`, errMissing},
	{"a request overtakes its cause", "internal/objectcache/handoff.go", "ctx, causes[p.resource()],",
		"ctx, 0,", errFalseRead},
	{"an adoption is a creation", "internal/stream/mirror/sink.go", "max(s.peak, s.size), event.Previous",
		"max(s.peak, s.size), nil", errMissing},
	{"gained objects are no initial list", "internal/stream/mirror/sink.go", "initial: event.Initial", "initial: false",
		errUnasked},
	{"a type that is not sharded is not caught up", "internal/objectcache/reads.go",
		"max(r.needed, r.scope.gained)", "r.needed", errStaleRead},
	{"a Get trusts the shard for any name", "internal/objectcache/reads.go",
		"case where.IsIn(before.synced) && before.asOf >= r.needed:", "case before.asOf >= r.needed:", errFalseRead},
	{"an event's home forwards nothing", "internal/queue/guard/requests.go", "origin.SharedAt != nil &&", "false &&",
		errMissing},
	{"a range is released with work in flight", "internal/group/replica/handoff.go",
		"s.holdings.Release(s.admitter.Busy())", "s.holdings.Release(shard.None())", errOverlap},
}

func TestDifferentialTestFindsPlantedBugs(t *testing.T) {
	for _, m := range mutants {
		t.Run(m.name, func(t *testing.T) {
			overlay := Must(mutant.Overlay(t.TempDir(), filepath.Join(Root(), m.file), m.old, m.new))(t)
			if !*withMutants {
				t.Skip("the bug can still be planted; looking for it needs -mutants")
			}
			output, _ := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-ldflags", "-s -w", "-overlay", overlay,
				".", "-run", "^TestReplicasReconcileAs", "-failfast", "-wirings", "60", "-look-for", m.want.Error(),
			).CombinedOutput() // It is meant to fail.
			if !strings.Contains(string(output), m.want.Error()) {
				t.Fatalf("want %q, got:\n%s", m.want, output)
			}
			t.Log(strings.TrimSpace(strings.Split(string(output), "\n")[1]))
		})
	}
}
