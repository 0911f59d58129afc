package main

import (
	"path/filepath"
	"strings"
	"testing"
)

// withTrailers ends the messages of the fixture's two patches with these lines.
func withTrailers(t *testing.T, first, second string) fixture {
	f := newFixture(t)
	f.write("staging/src/k8s.io/lib/ours_too.go", "more\n")
	f.edit(f.patchDir+"/0001-First.patch", "Why.\n", "Why.\n\n"+first+"\n")
	f.edit(f.patchDir+"/0002-Second.patch", "Second\n\n", "Second\n\n"+second+"\n")
	return f
}

func TestExportedPatchesBringTheirFiles(t *testing.T) {
	f := withTrailers(t,
		"Brings: k8s.io/lib/\nStatus: carried",
		"Brings: k8s.io/lib/ours_too.go\nStatus: dropped at v1.38")
	series, checkout := t.TempDir(), repository{dir: t.TempDir()}
	f.ok(f.export(t.Context(), series))
	patches, err := filepath.Glob(filepath.Join(series, "*"))
	f.ok(err)
	f.ok(fakeUpstream(t.Context(), f.staging, checkout.dir))
	f.ok(checkout.script(t.Context(), []string{"init"}, []string{"add", "."}, []string{"commit", "-m", "upstream"},
		append([]string{"am"}, patches...)))

	const lib = "staging/src/k8s.io/lib/"
	for command, want := range map[string]string{
		"show --format= --name-only HEAD^":  lib + "lib.go\n" + lib + "ours.go",
		"show --format= --name-only HEAD":   lib + "lib.go\n" + lib + "ours_too.go",
		"show --format=%B --no-patch HEAD^": "First\n\nWhy.\n\nStatus: carried",
		"show HEAD:" + lib + "ours.go":      "// Licence\n\nours",
		"show HEAD:" + upstreamFile:         f.read(inTree(upstreamFile)),
	} {
		got, err := checkout.git(t.Context(), strings.Fields(command)...)
		if err != nil || strings.TrimSpace(got) != strings.TrimSpace(want) {
			t.Errorf("git %s: got %q, %v; want %q", command, got, err, want)
		}
	}
}

func TestExportRefusesAnIncompleteSeries(t *testing.T) {
	f := withTrailers(t, "Brings: k8s.io/lib/\nStatus: carried", "Status: undecided")
	f.fails(f.export(t.Context(), t.TempDir()), `the message of "Second" must end with`)
	f = withTrailers(t, "Brings: k8s.io/lib/ours.go\nStatus: carried", "Status: for upstream")
	f.fails(f.export(t.Context(), t.TempDir()), "no patch brings staging/src/k8s.io/lib/ours_too.go")
}
