package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const upstreamFile = "staging/src/k8s.io/lib/lib.go"

// fakeUpstream has two files of forty numbered lines. A pin of "line 7." is a release that has changed that line.
func fakeUpstream(_ context.Context, staging, dir string) error {
	pin, err := os.ReadFile(filepath.Join(staging, "go.mod"))
	if err != nil {
		return err
	}
	var text strings.Builder
	for i := 1; i <= 40; i++ {
		line := fmt.Sprintf("line %d.", i)
		if line == string(pin) {
			line = "new " + line
		}
		fmt.Fprintln(&text, line)
	}
	if err := writeFile(filepath.Join(dir, licenceHeader), "// Licence\n"); err != nil {
		return err
	}
	if err := writeFile(filepath.Join(dir, "cmd/main.go"), text.String()); err != nil {
		return err
	}
	return writeFile(filepath.Join(dir, upstreamFile), text.String())
}

type fixture struct {
	*fork
	t *testing.T
}

// newFixture has one file of ours and two patches of upstreamFile.
func newFixture(t *testing.T) fixture {
	f := fixture{newFork(t.TempDir(), defaultMinor, fakeUpstream, io.Discard), t}
	f.write("staging/v1.37/go.mod", "pin")
	f.write("staging/v1.37/go.sum", "sums")
	f.write("staging/src/k8s.io/lib/ours.go", "ours\n")
	f.ok(f.assemble(t.Context(), keepEdits))
	f.edit(inTree(upstreamFile), "line 5.", "five")
	f.edit(inTree(upstreamFile), "line 35.", "thirty-five")
	f.ok(f.tree.script(t.Context(), []string{"commit", "-qam", "First\n\nWhy."}))
	f.edit(inTree(upstreamFile), "line 20.", "twenty")
	f.ok(f.tree.script(t.Context(), []string{"commit", "-qam", "Second"}))
	f.ok(f.refresh(t.Context(), ""))
	return f
}

func inTree(name string) string { return "_output/kubernetes/" + name }

func (f fixture) ok(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f fixture) fails(err error, want string) {
	f.t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		f.t.Fatalf("got %v, want an error with %q", err, want)
	}
}

func (f fixture) write(name, content string) { f.ok(writeFile(filepath.Join(f.root, name), content)) }

func (f fixture) read(name string) string {
	f.t.Helper()
	data, err := os.ReadFile(filepath.Join(f.root, name))
	f.ok(err)
	return string(data)
}

func (f fixture) edit(name, from, to string) {
	f.write(name, strings.Replace(f.read(name), from, to, 1))
}

func (f fixture) holds(name, want string) {
	f.t.Helper()
	if got := f.read(name); !strings.Contains(got, want) {
		f.t.Fatalf("%s lacks %q:\n%s", name, want, got)
	}
}

func TestRefreshSurvivesLosingTheTree(t *testing.T) {
	f := newFixture(t)
	f.edit(inTree(upstreamFile), "line 10.", "ten")
	f.write(inTree("cmd/new.go"), "new\n")
	f.write(inTree("staging/src/k8s.io/apiserver/pkg/sharding/keyspace/shared.go"), "shared\n")
	f.ok(os.Remove(filepath.Join(f.root, inTree("staging/src/k8s.io/lib/ours.go"))))
	f.fails(f.refresh(t.Context(), ""), "fits 2 patches")
	f.ok(f.refresh(t.Context(), "0001"))
	f.holds("staging/v1.37/patches/0001-First.patch", "+ten")
	f.holds("staging/v1.37/patches/0001-First.patch", "Why.")
	f.holds("staging/src/k8s.io/kubernetes/cmd/new.go", "new")
	f.holds("internal/keyspace/shared.go", "shared")
	want := f.read(inTree(upstreamFile))

	f.ok(os.RemoveAll(f.output))
	f.ok(f.assemble(t.Context(), keepEdits))
	f.ok(f.verifySeries(t.Context()))
	f.holds(inTree(upstreamFile), want)
	f.holds(inTree("cmd/new.go"), "new")
	if _, err := os.Stat(filepath.Join(f.root, inTree("staging/src/k8s.io/lib/ours.go"))); err == nil {
		t.Error("a removed file came back")
	}
}

func TestAssembleKeepsUnsavedWork(t *testing.T) {
	for name, work := range map[string]func(fixture){
		"edit":     func(f fixture) { f.edit(inTree("cmd/main.go"), "line 1.", "one") },
		"new file": func(f fixture) { f.write(inTree("cmd/new.go"), "new") },
		"commit": func(f fixture) {
			f.edit(inTree("cmd/main.go"), "line 1.", "one")
			f.ok(f.tree.script(t.Context(), []string{"commit", "-qam", "Third"}))
		},
	} {
		for _, changed := range []string{"staging/src/k8s.io/lib/ours.go", "staging/v1.37/go.mod"} {
			t.Run(name+" and "+filepath.Base(changed), func(t *testing.T) {
				f := newFixture(t)
				work(f)
				f.ok(f.assemble(t.Context(), keepEdits))
				f.write(changed, "changed\n")
				f.fails(f.assemble(t.Context(), keepEdits), "unsaved edits")
				f.ok(f.assemble(t.Context(), discardEdits))
				f.ok(f.requireNoEdits(t.Context()))
			})
		}
	}
}

func TestRefreshKeepsEditsOnBothSides(t *testing.T) {
	const ours = "staging/src/k8s.io/lib/ours.go"
	f := newFixture(t)
	f.write(ours, "from the repository\n")
	f.write(inTree(ours), "from the tree\n")
	f.fails(f.refresh(t.Context(), ""), ours)
	f.holds(inTree(ours), "from the tree")

	f.write(inTree(ours), "ours\n")
	f.write(inTree("cmd/new.go"), "new\n")
	f.ok(f.refresh(t.Context(), ""))
	f.ok(f.assemble(t.Context(), keepEdits))
	f.holds(inTree(ours), "from the repository")
	f.holds(inTree("cmd/new.go"), "new")
}

func TestFailedPatchNamesFileAndHunk(t *testing.T) {
	const patch = "staging/v1.37/patches/0001-First.patch"
	f := newFixture(t)
	f.edit(patch, "-line 35.", "-line 53.")
	for range 2 {
		f.fails(f.assemble(t.Context(), keepEdits), patch+" does not apply to "+upstreamFile+": hunk 2 (@@ -32,7")
	}
	f.fails(f.refresh(t.Context(), ""), "does not hold the whole series")
	f.edit(patch, "-line 53.", "-line 35.")
	f.ok(f.assemble(t.Context(), keepEdits))
}

func TestOurFilesCannotShadowUpstream(t *testing.T) {
	f := newFixture(t)
	f.write(upstreamFile, "copy")
	f.fails(f.assemble(t.Context(), keepEdits), "would replace upstream's")
}

func TestVerifyNoticesAHandEditedPatch(t *testing.T) {
	f := newFixture(t)
	f.edit("staging/v1.37/patches/0002-Second.patch", "+twenty", "+twenty\r")
	f.ok(f.assemble(t.Context(), keepEdits))
	f.fails(f.verifySeries(t.Context()), "0002-Second.patch")
}

func TestChecksumMustBePinned(t *testing.T) {
	const sums = "k8s.io/api v0.1.0 h1:good=\nk8s.io/api v0.1.0/go.mod h1:other=\n"
	for sum, want := range map[string]bool{"h1:good=": true, "h1:other=": false, "": false} {
		if err := checkSum(sums, module{Path: "k8s.io/api", Version: "v0.1.0", Sum: sum}); (err == nil) != want {
			t.Errorf("%q: %v", sum, err)
		}
	}
}

func TestMinorReleasesShareOnlyWhatIsNotTheirOwn(t *testing.T) {
	const (
		shared, own = "staging/src/k8s.io/lib/ours.go", "staging/v1.99/src/k8s.io/lib/next.go"
		file        = "/staging/src/k8s.io/lib/"
	)
	f := newFixture(t)
	f.write("staging/v1.99/go.mod", "pin")
	f.write("staging/v1.99/go.sum", "sums")
	f.write(own, "next\n")
	next := newFork(f.root, "v1.99", fakeUpstream, io.Discard)
	f.ok(next.assemble(t.Context(), keepEdits))
	f.edit(next.treeDir+file+"next.go", "next", "only here")
	f.edit(next.treeDir+file+"ours.go", "ours", "everywhere")
	f.ok(next.refresh(t.Context(), ""))
	f.holds(own, "only here")
	f.holds(shared, "everywhere")

	f.ok(f.assemble(t.Context(), keepEdits))
	f.holds(f.treeDir+file+"ours.go", "everywhere")
	if _, err := os.Stat(filepath.Join(f.root, f.treeDir+file+"next.go")); err == nil {
		t.Error("one release has got another's file")
	}
	f.write("staging/v1.99/src/k8s.io/lib/ours.go", "twice\n")
	f.fails(next.assemble(t.Context(), keepEdits), "keep it in one place")
}
