package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

type editPolicy bool

const (
	keepEdits    editPolicy = true
	discardEdits editPolicy = false
)

// assemble makes the tree match staging/. While staging/ is unchanged the tree is
// left alone, so edits in it are what gets built.
func (f *fork) assemble(ctx context.Context, policy editPolicy) error {
	pin, err := pinDigest(f.staging)
	if err != nil {
		return err
	}
	src, err := f.readSources()
	if err != nil {
		return err
	}
	was, err := f.readState()
	if err != nil {
		return err
	}
	if policy == keepEdits && was.Pin != "" {
		if was.Pin == pin && was.Sources != nil && maps.Equal(was.Sources, src.digests()) {
			return nil
		}
		if err := f.requireNoEdits(ctx); err != nil {
			return fmt.Errorf("staging/ has changed, but %w", err)
		}
	}
	if was.Pin != pin || was.RebasingTo != "" {
		if err := f.importUpstream(ctx); err != nil {
			return err
		}
	}
	if err := f.writeState(state{Pin: pin}); err != nil {
		return err
	}
	applyErr := f.applySeries(ctx, src)
	// A half-applied series is no edit of the user's, so it is marked as well.
	if err := f.tree.script(context.WithoutCancel(ctx), []string{"reset", "-q", "--hard"},
		[]string{"update-ref", assembledRef, "HEAD"}); err != nil || applyErr != nil {
		return errors.Join(applyErr, err)
	}
	return f.writeState(state{Pin: pin, Sources: src.digests()})
}

func (f *fork) assembleWithoutEdits(ctx context.Context) error {
	if err := f.assemble(ctx, keepEdits); err != nil {
		return err
	}
	return f.requireNoEdits(ctx)
}

// requireNoEdits fails if the tree holds work that staging/ does not.
func (f *fork) requireNoEdits(ctx context.Context) error {
	if s, err := f.readState(); err != nil || s.RebasingTo != "" {
		return errors.Join(err, s.requireNoRebase())
	}
	edits, err := f.tree.lines(ctx, "status", "--porcelain", "--untracked-files=all")
	if err != nil {
		return err
	}
	commits, err := f.tree.lines(ctx, "log", "--format=commit: %s", assembledRef+"...HEAD")
	if err != nil {
		return err
	}
	edits = append(edits, commits...)
	if len(edits) > 0 {
		return fmt.Errorf("%s has unsaved edits:\n  %s\nSave them with `make refresh`, "+
			"or drop them with `make reset`", f.treeDir, strings.Join(edits, "\n  "))
	}
	return nil
}

func (f *fork) importUpstream(ctx context.Context) error {
	f.logf("Laying out Kubernetes in %s", f.treeDir)
	if err := f.emptyTree(); err != nil {
		return err
	}
	if err := f.upstream(ctx, f.staging, f.tree.dir); err != nil {
		return err
	}
	if _, err := f.tree.git(ctx, "init", "-q"); err != nil {
		return err
	}
	if err := writeFile(filepath.Join(f.tree.dir, ".git", "info", "exclude"), "/"+workSum+"\n"); err != nil {
		return err
	}
	if err := commitUpstream(ctx, f.tree, upstreamRef); err != nil {
		return err
	}
	return f.tree.script(ctx, []string{"symbolic-ref", "HEAD", "refs/heads/kubeshard"},
		[]string{"update-ref", "HEAD", upstreamRef}, []string{"update-ref", assembledRef, "HEAD"})
}

// emptyTree keeps the repository, which may hold the user's stashes and branches.
func (f *fork) emptyTree() error {
	entries, err := os.ReadDir(f.tree.dir)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	err = errors.Join(os.RemoveAll(f.statePath()), os.RemoveAll(f.mergeDir()))
	for _, entry := range entries {
		if entry.Name() != ".git" {
			err = errors.Join(err, os.RemoveAll(filepath.Join(f.tree.dir, entry.Name())))
		}
	}
	return err
}

// commitUpstream points ref at a commit of the release's files. It has no parent,
// so a rebased tree and a fresh one have the same history.
func commitUpstream(ctx context.Context, release repository, ref string) error {
	if err := release.script(ctx, []string{"add", "--force", "--all"},
		[]string{"rm", "-q", "--cached", "--ignore-unmatch", workSum}); err != nil {
		return err
	}
	commit, err := commitIndex(ctx, release, "", "Kubernetes, as pinned\n")
	if err != nil {
		return err
	}
	_, err = release.git(ctx, "update-ref", ref, commit)
	return err
}

func (f *fork) applySeries(ctx context.Context, src sources) error {
	if err := f.tree.script(ctx, []string{"reset", "-q", "--hard", upstreamRef}, []string{"clean", "-fdq"}); err != nil {
		return err
	}
	var patches []string
	add := []string{"add", "--force", "--"}
	for _, name := range slices.Sorted(maps.Keys(src)) {
		if path.Dir(name) == f.patchDir {
			patches = append(patches, name)
			continue
		}
		target := filepath.Join(f.tree.dir, f.treePath(name))
		if _, err := os.Stat(target); err == nil {
			return fmt.Errorf("%s would replace upstream's %s: change that file with a patch instead", name, f.treePath(name))
		}
		if slices.Contains(add, f.treePath(name)) {
			return fmt.Errorf("%s is in %s too: keep it in one place", name, sharedDir)
		}
		add = append(add, f.treePath(name))
	}
	for name, content := range src {
		if path.Dir(name) != f.patchDir {
			if err := writeFile(filepath.Join(f.tree.dir, f.treePath(name)), content); err != nil {
				return err
			}
		}
	}
	if err := f.tree.script(ctx, add, []string{"commit", "-q", "--allow-empty", "-m", filesMessage}); err != nil {
		return err
	}
	for _, name := range patches {
		if _, err := f.tree.pipe(ctx, src[name], "am", "-q", "--keep-cr", "--whitespace=nowarn"); err != nil {
			_, abortErr := f.tree.git(context.WithoutCancel(ctx), "am", "--quit")
			return errors.Join(explainFailedPatch(name, src[name], err), abortErr)
		}
	}
	return nil
}

var failedHunk = regexp.MustCompile(`patch failed: (.+):(\d+)`)

// explainFailedPatch turns git's "file:line" into the hunk that a reader can find in the patch.
func explainFailedPatch(name, patch string, err error) error {
	if match := failedHunk.FindStringSubmatch(err.Error()); match != nil {
		file, line := match[1], match[2]
		_, section, _ := strings.Cut(patch, "\n+++ b/"+file+"\n")
		number := 0
		for text := range strings.Lines(section) {
			if !strings.HasPrefix(text, "@@ -") {
				continue
			}
			number++
			if strings.HasPrefix(text, "@@ -"+line+",") || strings.HasPrefix(text, "@@ -"+line+" ") {
				return fmt.Errorf("%s does not apply to %s: hunk %d (%s) does not match",
					name, file, number, strings.TrimSpace(text))
			}
		}
	}
	return fmt.Errorf("%s does not apply: %w", name, err)
}

// formatPatches renders the commits after from, by file name.
func (f *fork) formatPatches(ctx context.Context, from, to string) (sources, error) {
	dir, err := os.MkdirTemp("", "kubeshard-patches")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	files, err := f.tree.lines(ctx, "format-patch", "--zero-commit", "--no-signature", "--no-numbered",
		"--filename-max-length=80", "-o", dir, from+".."+to)
	if err != nil {
		return nil, err
	}
	patches := sources{}
	for _, file := range files {
		data, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		patches[filepath.Base(file)] = string(data)
	}
	return patches, nil
}
