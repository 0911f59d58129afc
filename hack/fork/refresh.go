package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// A patch is one commit of the series, reduced to its edits of upstream's files.
type patch struct {
	commit, name string
	files        []string
	unsaved      []string // files whose uncommitted edits join this patch
}

// refresh saves the tree to staging/. New files become files of ours, commits
// become patches, and an uncommitted edit of an upstream file joins the patch that
// into names, or else the one patch that already changes that file.
func (f *fork) refresh(ctx context.Context, into string) error {
	was, err := f.readState()
	if err != nil {
		return err
	}
	if was.Sources == nil {
		return fmt.Errorf("%s does not hold the whole series: run `make assemble` first", f.treeDir)
	}
	if err := was.requireNoRebase(); err != nil {
		return err
	}
	saved, err := f.saveSeries(ctx, into, was.Sources)
	if err != nil {
		return err
	}
	return f.writeState(state{Pin: was.Pin, Sources: saved.digests()})
}

// saveSeries brings the tree's history into normal form, and writes what has changed since base.
func (f *fork) saveSeries(ctx context.Context, into string, base map[string]string) (sources, error) {
	head, saved, err := f.rewriteSeries(ctx, into)
	if err != nil {
		return nil, err
	}
	if err := f.saveSources(saved, base); err != nil {
		return nil, err
	}
	return saved, f.tree.script(ctx, []string{"reset", "-q", head}, []string{"update-ref", assembledRef, head})
}

// rewriteSeries builds a history in normal form that ends at the working tree's
// contents. It uses a scratch index, so a failure leaves the user's work as it was.
func (f *fork) rewriteSeries(ctx context.Context, into string) (head string, saved sources, err error) {
	indexFile := filepath.Join(f.tree.dir, ".git", "kubeshard.index")
	index, err := os.ReadFile(filepath.Join(f.tree.dir, ".git", "index"))
	if err != nil {
		return "", nil, err
	}
	if err := writeFile(indexFile, string(index)); err != nil {
		return "", nil, err
	}
	defer os.Remove(indexFile)
	scratch := f.tree.with("GIT_INDEX_FILE=" + indexFile)
	if _, err := scratch.git(ctx, "add", "--all"); err != nil {
		return "", nil, err
	}
	working, err := scratch.git(ctx, "write-tree")
	if err != nil {
		return "", nil, err
	}
	own, err := f.tree.changed(ctx, upstreamRef, working, "A")
	if err != nil {
		return "", nil, err
	}
	patches, err := f.planPatches(ctx, working, own, into)
	if err != nil {
		return "", nil, err
	}

	if _, err := scratch.git(ctx, "read-tree", upstreamRef); err != nil {
		return "", nil, err
	}
	if err := applyDiff(ctx, scratch, upstreamRef, working, own); err != nil {
		return "", nil, err
	}
	filesCommit, err := commitIndex(ctx, scratch, upstreamRef, filesMessage)
	if err != nil {
		return "", nil, err
	}
	head = filesCommit
	for _, p := range patches {
		head, err = replay(ctx, scratch, p, head, working)
		if err != nil {
			return "", nil, fmt.Errorf(
				"cannot fold the edits into the series at %s; commit them in the tree, or name a later patch with PATCH=: %w",
				p.name, err)
		}
	}
	if lost, err := f.tree.changed(ctx, head, working, "ADMT"); err != nil || len(lost) > 0 {
		return "", nil, errors.Join(fmt.Errorf("the series would not reproduce %v; commit those edits in the tree", lost),
			err)
	}

	formatted, err := f.formatPatches(ctx, filesCommit, head)
	if err != nil {
		return "", nil, err
	}
	saved = sources{}
	for name, content := range formatted {
		saved[path.Join(f.patchDir, name)] = content
	}
	for _, file := range own {
		content, err := os.ReadFile(filepath.Join(f.tree.dir, file))
		if err != nil {
			return "", nil, err
		}
		saved[f.repoPath(file)] = string(content)
	}
	return head, saved, nil
}

// planPatches lists the commits that edit upstream, and gives each uncommitted edit to one of them.
func (f *fork) planPatches(ctx context.Context, working string, own []string, into string) ([]*patch, error) {
	added, err := f.tree.lines(ctx, "log", "--format=", "--name-only", "--diff-filter=A", upstreamRef+"..HEAD")
	if err != nil {
		return nil, err
	}
	upstreamEdits := func(from, to string) ([]string, error) {
		files, err := f.tree.changed(ctx, from, to, "MDT")
		return slices.DeleteFunc(files, func(file string) bool {
			return slices.Contains(own, file) || slices.Contains(added, file)
		}), err
	}
	commits, err := f.tree.lines(ctx, "log", "--reverse", "--format=%H %f", upstreamRef+"..HEAD")
	if err != nil {
		return nil, err
	}
	var patches []*patch
	for _, line := range commits {
		commit, subject, _ := strings.Cut(line, " ")
		files, err := upstreamEdits(commit+"^", commit)
		if err != nil {
			return nil, err
		}
		if len(files) > 0 {
			patches = append(patches, &patch{
				commit: commit, name: fmt.Sprintf("%04d-%s", len(patches)+1, subject), files: files,
			})
		}
	}
	unsaved, err := upstreamEdits("HEAD", working)
	if err != nil {
		return nil, err
	}
	for _, file := range unsaved {
		var names []string
		for _, p := range patches {
			if into != "" && strings.Contains(p.name, into) || into == "" && slices.Contains(p.files, file) {
				names = append(names, p.name)
				p.unsaved = append(p.unsaved, file)
			}
		}
		if len(names) != 1 {
			return nil, fmt.Errorf("the edit of %s fits %d patches %v: choose one with `make refresh PATCH=0003`, "+
				"or start a new patch with `git commit` in %s", file, len(names), names, f.treeDir)
		}
	}
	return patches, nil
}

// replay commits p on top of parent, under p's own author and message.
func replay(ctx context.Context, scratch repository, p *patch, parent, working string) (string, error) {
	if err := applyDiff(ctx, scratch, p.commit+"^", p.commit, p.files); err != nil {
		return "", err
	}
	if err := applyDiff(ctx, scratch, "HEAD", working, p.unsaved); err != nil {
		return "", err
	}
	if _, err := scratch.git(ctx, "diff-index", "--cached", "--quiet", parent); err == nil {
		return parent, nil // The edits undid the whole patch.
	}
	author, err := authorOf(ctx, scratch, p.commit)
	if err != nil {
		return "", err
	}
	message, err := scratch.git(ctx, "log", "-1", "--format=%B", p.commit)
	if err != nil {
		return "", err
	}
	return commitIndex(ctx, scratch.with(author...), parent, message)
}

// authorOf returns the environment in which git gives a new commit the same author and date.
func authorOf(ctx context.Context, r repository, commit string) ([]string, error) {
	return r.lines(ctx, "log", "-1", "--format=GIT_AUTHOR_NAME=%an%nGIT_AUTHOR_EMAIL=%ae%nGIT_AUTHOR_DATE=%aI", commit)
}

func applyDiff(ctx context.Context, scratch repository, from, to string, files []string) error {
	if len(files) == 0 {
		return nil
	}
	diff, err := scratch.pipe(ctx,
		"", slices.Concat([]string{"diff-tree", "-r", "-p", "--binary", from, to, "--"}, files)...)
	if err != nil {
		return err
	}
	_, err = scratch.pipe(ctx, diff, "apply", "--cached", "--3way", "--whitespace=nowarn")
	return err
}

// commitIndex makes a root commit if parent is empty.
func commitIndex(ctx context.Context, scratch repository, parent, message string) (string, error) {
	tree, err := scratch.git(ctx, "write-tree")
	if err != nil {
		return "", err
	}
	args := []string{"commit-tree", tree}
	if parent != "" {
		args = append(args, "-p", parent)
	}
	commit, err := scratch.pipe(ctx, message, args...)
	return strings.TrimSpace(commit), err
}

// saveSources writes what changed in the tree since base. It writes nothing if one
// of those files has also changed in the repository.
func (f *fork) saveSources(saved sources, base map[string]string) error {
	current, err := f.readSources()
	if err != nil {
		return err
	}
	want, have := saved.digests(), current.digests()
	var changed, conflicts []string
	for _, name := range differing(want, base) {
		switch have[name] {
		case want[name]:
		case base[name]:
			changed = append(changed, name)
		default:
			conflicts = append(conflicts, name)
		}
	}
	if len(conflicts) > 0 {
		return fmt.Errorf("changed both here and in %s; undo one side first:\n  %s",
			f.treeDir, strings.Join(conflicts, "\n  "))
	}
	for _, name := range changed {
		if content, ok := saved[name]; ok {
			f.logf("wrote %s", name)
			err = writeFile(filepath.Join(f.root, name), content)
		} else {
			f.logf("removed %s", name)
			err = os.Remove(filepath.Join(f.root, name))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// differing lists, in order, the keys that are missing from one map or differ between them.
func differing(a, b map[string]string) []string {
	names := slices.AppendSeq(slices.Collect(maps.Keys(a)), maps.Keys(b))
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return a[name] == b[name] })
}
