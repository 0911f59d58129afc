package main

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const generatedFile = "cmd/main.go"

// newRebaseFixture adds a generated patch, which changes line 30 of generatedFile.
func newRebaseFixture(t *testing.T) fixture {
	f := newFixture(t)
	f.edit(inTree(generatedFile), "line 30.", "stale output")
	f.ok(f.tree.script(t.Context(), []string{"commit", "-qam", generatedMessage}))
	f.ok(f.refresh(t.Context(), ""))
	return f
}

// rebaseTo takes v1.0.N for the release that changes line N.
func (f fixture) rebaseTo(version string) error {
	return f.rebase(f.t.Context(), version, fakePin, func(context.Context) error {
		lines := strings.Split(f.read(inTree(generatedFile)), "\n")
		lines[29] = "fresh output"
		f.write(inTree(generatedFile), strings.Join(lines, "\n"))
		return nil
	})
}

func fakePin(_ context.Context, version, _, dir string) error {
	return errors.Join(
		writeFile(filepath.Join(dir, "go.mod"), "line "+strings.TrimPrefix(version, "v1.0.")+"."),
		writeFile(filepath.Join(dir, "go.sum"), version))
}

// rebased checks that staging/ alone gives the same commit as the rebase left.
func (f fixture) rebased(version string, patches int) {
	f.t.Helper()
	f.holds("staging/v1.37/go.sum", version)
	names, err := filepath.Glob(filepath.Join(f.root, f.patchDir, "*"))
	if err != nil || len(names) != patches {
		f.t.Fatalf("got %v, %v; want %d patches", names, err, patches)
	}
	f.holds(f.patchDir+"/"+filepath.Base(names[patches-1]), "+fresh output")
	f.ok(f.assembleWithoutEdits(f.t.Context()))
	want, err := f.tree.git(f.t.Context(), "rev-parse", "HEAD")
	f.ok(errors.Join(err, os.RemoveAll(f.output), f.assemble(f.t.Context(), keepEdits), f.verifySeries(f.t.Context())))
	if got, err := f.tree.git(f.t.Context(), "rev-parse", "HEAD"); err != nil || got != want {
		f.t.Errorf("a fresh tree is at %s, the rebased one at %s (%v)", got, want, err)
	}
}

func TestRebaseMergesAndRegenerates(t *testing.T) {
	// Line 7 is context of the first patch, which no longer applies as text. Line 30 conflicts with generated code alone.
	for _, line := range []string{"7", "30"} {
		t.Run(line, func(t *testing.T) {
			f := newRebaseFixture(t)
			f.ok(f.rebaseTo("v1.0." + line))
			f.rebased("v1.0."+line, 3)
			for _, want := range []string{"new line " + line + ".", "five", "twenty"} {
				f.holds(inTree(upstreamFile), want)
			}
		})
	}
}

func TestRebaseStopsOnAConflict(t *testing.T) {
	for name, then := range map[string]func(fixture){
		"resolve": func(f fixture) {
			f.ok(f.tree.script(f.t.Context(), []string{"checkout", "--ours", upstreamFile}))
			f.edit(inTree(upstreamFile), "new line 20.", "new twenty")
			f.ok(f.tree.script(f.t.Context(), []string{"add", upstreamFile}))
			f.ok(f.rebaseTo(""))
			f.rebased("v1.0.20", 3)
			f.holds("staging/v1.37/patches/0002-Second.patch", "-new line 20.\n+new twenty")
		},
		"drop the patch": func(f fixture) {
			f.ok(f.tree.script(f.t.Context(), []string{"rebase", "--skip"}))
			f.ok(f.rebaseTo("v1.0.20"))
			f.rebased("v1.0.20", 2)
		},
		"abort in git": func(f fixture) {
			f.ok(f.tree.script(f.t.Context(), []string{"rebase", "--abort"}))
			f.fails(f.rebaseTo(""), "conflicts with v1.0.20")
		},
		"give up": func(f fixture) {
			f.ok(f.assemble(f.t.Context(), discardEdits))
			f.ok(f.verifySeries(f.t.Context()))
			f.ok(f.rebaseTo("v1.0.7"))
			f.rebased("v1.0.7", 3)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newRebaseFixture(t)
			before, err := f.readSources()
			f.ok(err)
			for _, version := range []string{"v1.0.20", ""} {
				f.fails(f.rebaseTo(version), "\"Second\" conflicts with v1.0.20 in:\n  "+upstreamFile)
			}
			for _, err := range []error{f.rebaseTo("v1.0.7"), f.refresh(t.Context(), ""), f.export(t.Context(), t.TempDir())} {
				f.fails(err, "a rebase to v1.0.20 is under way")
			}
			if after, err := f.readSources(); err != nil || !maps.Equal(before, after) ||
				f.read("staging/v1.37/go.mod") != "pin" {
				t.Fatalf("staging/ changed (%v)", err)
			}
			then(f)
		})
	}
}

func TestRebaseGoesOnAfterTheGeneratorsFail(t *testing.T) {
	f := newRebaseFixture(t)
	f.fails(f.rebase(t.Context(), "v1.0.7", fakePin, func(context.Context) error {
		f.write(inTree("cmd/half.go"), "half")
		return errors.New("no protoc")
	}), "no protoc")
	f.edit(inTree("staging/src/k8s.io/lib/ours.go"), "ours", "mended")
	f.fails(f.rebaseTo(""), "would be taken for generated code:\n M staging/src/k8s.io/lib/ours.go\n")
	f.ok(f.tree.script(t.Context(), []string{"commit", "-qam", "Mend"}))
	f.ok(f.rebaseTo(""))
	f.rebased("v1.0.7", 3)
	f.holds("staging/src/k8s.io/lib/ours.go", "mended")
}

func TestRebaseKeepsEditsMadeAtTheGeneratedPatch(t *testing.T) {
	const ours = "staging/src/k8s.io/lib/ours.go"
	f := newRebaseFixture(t)
	f.edit(inTree(generatedFile), "line 20.", "more stale output")
	f.ok(f.refresh(t.Context(), generatedPatch))
	f.fails(f.rebaseTo("v1.0.20"), "conflicts with")
	f.fails(f.tree.script(t.Context(), []string{"rebase", "--skip"}), generatedPatch)
	f.write(inTree(ours), "mended\n")
	for _, save := range [][]string{{"add", ours}, {"commit", "-m", "Mend"}} {
		f.fails(f.rebaseTo(""), "would be taken for generated code")
		f.ok(f.tree.script(t.Context(), save))
	}
	f.ok(f.rebaseTo(""))
	f.rebased("v1.0.20", 2)
	f.holds(ours, "mended")
}

func TestStashesOutliveThePin(t *testing.T) {
	f := newRebaseFixture(t)
	f.edit(inTree(upstreamFile), "line 12.", "stashed")
	f.ok(f.tree.script(t.Context(), []string{"stash"}))
	f.fails(f.rebaseTo("v1.0.20"), "conflicts with")
	f.ok(f.assemble(t.Context(), discardEdits))
	f.write("staging/v1.37/go.sum", "another pin")
	f.ok(f.assemble(t.Context(), keepEdits))
	f.ok(f.tree.script(t.Context(), []string{"stash", "pop"}))
	f.holds(inTree(upstreamFile), "stashed")
}

func TestRebaseRefuses(t *testing.T) {
	f := newRebaseFixture(t)
	for _, version := range []string{"", "1.37.3", "v0.37.3", "v1.37", "latest", "v1.37.3 x"} {
		f.fails(f.rebaseTo(version), "is not a Kubernetes release")
	}
	f.edit(inTree(upstreamFile), "line 1.", "one")
	f.fails(f.rebaseTo("v1.0.7"), "unsaved edits")
	f.holds(inTree(upstreamFile), "one")
}

// This uses the module cache that assembly has filled.
func TestDownloadPinReproducesOurs(t *testing.T) {
	staging, err := filepath.Abs("../../staging/" + defaultMinor)
	f := fixture{&fork{root: t.TempDir()}, t}
	f.ok(err)
	version, err := pinnedVersion(t.Context(), staging)
	f.ok(err)
	f.ok(downloadPin(t.Context(), version, staging, f.root))
	for _, name := range pinFiles {
		if want, err := os.ReadFile(filepath.Join(staging, name)); err != nil || f.read(name) != string(want) {
			t.Errorf("%s differs (%v):\n%s", name, err, f.read(name))
		}
	}
}
