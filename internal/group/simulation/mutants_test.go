package simulation

import (
	"cmp"
	"flag"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kubeshard/kubeshard/internal/mutant"
)

var allMutants = flag.Bool("mutants", false, "plant every bug, and not only the first")

var mutants = []struct {
	name           string
	file, old, new string
	want           error
}{
	{"a Create is retried under one name", "replica/lease.go", "r.host.Random()%tenDigits",
		"r.session.news.wave%tenDigits", errTwoOwners},
	{"a missing Lease is overlooked", "membership/snapshot.go",
		"c.Unknown = c.Unknown || c.Present[name]", "", errTwoOwners},
	{"other members' claims are overlooked", "membership/snapshot.go", "waiting.Difference(c.contested)",
		"waiting", errTwoOwners},
	{"a new plan does not wait", "replica/firstplan.go", "if c.AsOf.Before(end) {", "if false {", errTwoOwners},
	{"a range is kept without a plan", "membership/snapshot.go", "planned && !kept.IsEmpty()",
		"(planned || true) && !kept.IsEmpty()", errTwoOwners},
	{"a silent member is given half its time", "membership/snapshot.go", "p.SeenAt.Add(c.durationOf(p))",
		"p.SeenAt.Add(c.durationOf(p)/2)", errTwoOwners},
	{"the deadline counts from the answer", "replica/lease.go", "s.admitter.Extend(sent.sentAt.Add(",
		"s.admitter.Extend(r.host.Now().Add(", errTwoOwners},
	{"a dropped claim stays exclusive", "ownership/holdings.go", "h.exclusive.Intersect(claims), h.catchingUp",
		"h.exclusive, h.catchingUp", errTwoOwners},
	{"a range is released with work in flight", "replica/handoff.go", "s.holdings.Release(s.admitter.Busy())",
		"s.holdings.Release(shard.None())", errTwoOwners},
	{"the token is not the claim's", "replica/handoff.go", "claim.Ranges, claim.Revision",
		"claim.Ranges, r.session.lease.writes[0].revision", errToken},
	{"the cache does not catch up", "replica/handoff.go", "r.startCall(&s.catching, CatchUp, ranges)",
		"r.startCall(&s.catching, WaitForSync, ranges)", errStaleStart},
	{"nobody stands in for a silent planner", "replica/news.go", "case r.bulletinSilence() >= r.patience():",
		"case false:", errNoWorker},
	{"a letter that could not be stored is dropped", "../queue/mailbox/outbox.go", "m.Post(out.backlog...)", "",
		errLostLetter},
	{"a letter is taken although its delivery failed", "../queue/mailbox/inbox.go", "if err == nil {", "if true {",
		errLostLetter},
	{"a Lease is deleted with others' letters in it", "../queue/mailbox/inbox.go", "if len(left) > 0 {\n",
		"if false {\n", errLostLetter},
	{"a letter's delay is left out", "../queue/mailbox/letter.go", "if l.Due.After(now) {", "if false {",
		errChangedLetter},
}

// scripted names the scenario that finds a bug which random faults are unlikely to reach.
var scripted = map[string]string{
	"a Create is retried under one name":  "TestLateCreateHidesNoClaim",
	"a range is kept without a plan":      "TestKeptRangeIsNotClearedWithoutAPlan",
	"the deadline counts from the answer": "TestLateAnswerBuysNoTime",
}

func TestSimulationFindsPlantedBugs(t *testing.T) {
	for i, m := range mutants {
		t.Run(m.name, func(t *testing.T) {
			overlay, err := mutant.Overlay(t.TempDir(), filepath.Join("..", m.file), m.old, m.new)
			if err != nil {
				t.Fatal(err)
			}
			if !*allMutants && (i > 0 || testing.Short()) {
				t.Skip("the bug can still be planted; looking for it needs -mutants")
			}
			command := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-overlay", overlay, ".",
				"-failfast", "-run", cmp.Or(scripted[m.name], "^TestFaults$"), "-faults", "100000", "-look-for", m.want.Error())
			output, _ := command.CombinedOutput() // It is meant to fail.
			_, found, seen := strings.Cut(string(output), ": "+m.want.Error())
			if !seen {
				t.Fatalf("want %q, got:\n%s", m.want, output)
			}
			t.Log(m.want.Error() + strings.Join(strings.SplitN(found, "\n", 3)[:2], ";"))
		})
	}
}
