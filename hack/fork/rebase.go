package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// nextRef is the release that a rebase is moving to.
const nextRef = "refs/tags/next-upstream"

var releaseVersion = regexp.MustCompile(`^v1\.\d+\.\d+(-(alpha|beta|rc)\.\d+)?$`)

// rebase moves the series to another release, or goes on after a conflict. All its
// work is in the tree until the last step, so staging/ never holds half a rebase.
func (f *fork) rebase(ctx context.Context, version string, pin pinSource, generate func(context.Context) error) error {
	was, err := f.readState()
	if err != nil {
		return err
	}
	if was.RebasingTo == "" {
		was, err = f.prepareRebase(ctx, version, pin)
		if err != nil {
			return err
		}
	} else if version != "" && version != was.RebasingTo {
		return was.requireNoRebase()
	}
	if err := f.mergeSeries(ctx, was.RebasingTo); err != nil {
		return err
	}
	if err := f.regenerate(ctx, generate); err != nil {
		return err
	}
	return f.finishRebase(ctx, was)
}

func (f *fork) nextPinDir() string { return filepath.Join(f.tree.dir, ".git", "kubeshard-pin") }

// prepareRebase commits the new release to the tree's repository, without checking it out.
func (f *fork) prepareRebase(ctx context.Context, version string, pin pinSource) (state, error) {
	if !releaseVersion.MatchString(version) {
		return state{}, fmt.Errorf("%q is not a Kubernetes release: run, for example, `make rebase VERSION=v1.37.3`", version)
	}
	if err := f.assembleWithoutEdits(ctx); err != nil {
		return state{}, err
	}
	f.logf("Fetching Kubernetes %s", version)
	if err := pin(ctx, version, f.staging, f.nextPinDir()); err != nil {
		return state{}, err
	}
	scratch, err := os.MkdirTemp(f.output, "rebase")
	if err != nil {
		return state{}, err
	}
	defer os.RemoveAll(scratch)
	release := repository{dir: filepath.Join(scratch, "release")}.with("GIT_DIR="+filepath.Join(f.tree.dir, ".git"),
		"GIT_INDEX_FILE="+filepath.Join(scratch, "index"))
	if err := f.upstream(ctx, f.nextPinDir(), release.dir); err != nil {
		return state{}, err
	}
	if err := commitUpstream(ctx, release, nextRef); err != nil {
		return state{}, err
	}
	if err := os.Rename(filepath.Join(release.dir, workSum), filepath.Join(f.tree.dir, workSum)); err != nil &&
		!errors.Is(err, os.ErrNotExist) {
		return state{}, err
	}
	s, err := f.readState()
	if err != nil {
		return state{}, err
	}
	s.RebasingTo = version
	return s, f.writeState(s)
}

// mergeSeries runs git's rebase to its end, from wherever the user left it.
func (f *fork) mergeSeries(ctx context.Context, version string) (err error) {
	tree := f.tree.with("GIT_EDITOR=true")
	if _, notYet := tree.git(ctx, "merge-base", "--is-ancestor", nextRef, "HEAD"); notYet != nil {
		_, err = tree.git(ctx, "rebase", "--merge", "--onto", nextRef, upstreamRef)
	}
	for f.merging() {
		conflicts, diffErr := tree.lines(ctx, "diff", "--name-only", "--diff-filter=U")
		if diffErr != nil || err != nil && len(conflicts) == 0 {
			return errors.Join(err, diffErr)
		}
		// There is no REBASE_HEAD once the user has committed.
		if subject, _ := tree.git(ctx, "log", "-1", "--format=%s",
			"REBASE_HEAD"); strings.HasPrefix(subject, generatedPatch) {
			if err := f.undoGeneratedPatch(ctx); err != nil {
				return err
			}
		} else if len(conflicts) > 0 {
			return fmt.Errorf(conflictHelp, subject, version, strings.Join(conflicts, "\n  "), f.treeDir)
		}
		_, err = tree.git(ctx, "rebase", "--continue")
	}
	return err
}

// undoGeneratedPatch settles a conflict in code that is about to be written again.
// Skipping the patch would discard the user's edits with it.
func (f *fork) undoGeneratedPatch(ctx context.Context) error {
	files, err := f.tree.changed(ctx, "REBASE_HEAD^", "REBASE_HEAD", "ADMT")
	if err != nil {
		return err
	}
	if _, err := f.tree.git(ctx, append([]string{"reset", "-q", "HEAD", "--"}, files...)...); err != nil {
		return err
	}
	for _, file := range files {
		// A file that upstream has removed is only in the working tree.
		if _, err := f.tree.git(ctx, "checkout", "--", file); err != nil {
			if err := os.RemoveAll(filepath.Join(f.tree.dir, file)); err != nil {
				return err
			}
		}
	}
	return f.requireCommitted(ctx)
}

func (f *fork) requireCommitted(ctx context.Context) error {
	if edits, err := f.tree.git(ctx, "status", "--porcelain"); err != nil || edits != "" {
		return errors.Join(err,
			fmt.Errorf("these edits would be taken for generated code:\n%s\nCommit them in %s, "+
				"and run `make rebase` again", edits, f.treeDir))
	}
	return nil
}

const conflictHelp = `the patch %q conflicts with %s in:
  %s
staging/ is unchanged. In %s, resolve each file and "git add" it, then run "make rebase" again.
To drop the patch, run "git rebase --skip" there first. To give up, run "make reset"`

// mergeDir exists while git is stopped in a rebase.
func (f *fork) mergeDir() string { return filepath.Join(f.tree.dir, ".git", "rebase-merge") }

func (f *fork) merging() bool {
	_, err := os.Stat(f.mergeDir())
	return err == nil
}

// regenerate runs the generators, and restores their patch if a conflict has dropped it.
func (f *fork) regenerate(ctx context.Context, generate func(context.Context) error) error {
	if err := f.requireCommitted(ctx); err != nil {
		return err
	}
	if err := generate(ctx); err != nil {
		return errors.Join(fmt.Errorf(
			"the patches have merged, but the generators failed: %w\nMend the cause, and run `make rebase` again",
			err), f.discardGenerated(ctx))
	}
	if output, err := f.tree.git(ctx, "status", "--porcelain"); err != nil || output == "" {
		return err
	}
	if merged, err := f.tree.git(ctx, "log", "--format=%H",
		"--grep=^"+generatedPatch, nextRef+"..HEAD"); err != nil || merged != "" {
		return err // Saving the series folds the output into that patch.
	}
	return f.tree.script(ctx, []string{"add", "--all"}, []string{"commit", "-q", "-m", generatedMessage})
}

func (f *fork) finishRebase(ctx context.Context, was state) error {
	if _, err := f.tree.git(ctx, "update-ref", upstreamRef, nextRef); err != nil {
		return err
	}
	saved, err := f.saveSeries(ctx, generatedPatch, was.Sources)
	if err != nil {
		return errors.Join(err, f.discardGenerated(ctx))
	}
	for _, name := range pinFiles {
		data, err := os.ReadFile(filepath.Join(f.nextPinDir(), name))
		if err != nil {
			return err
		}
		if err := writeFile(filepath.Join(f.staging, name), string(data)); err != nil {
			return err
		}
	}
	pin, err := pinDigest(f.staging)
	if err != nil {
		return err
	}
	f.logf("The series is on %s. Run `make test test-upstream`, then commit staging/.", was.RebasingTo)
	return f.writeState(state{Pin: pin, Sources: saved.digests()})
}
