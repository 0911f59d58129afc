package main

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

// A patch's message ends with trailers. Each "Brings:" is a prefix of the files of ours that the
// patch needs, as a path below staging/src. "Status:" says what is to become of the patch.
var (
	bringsTrailer = regexp.MustCompile(`(?m)^Brings: (.+)\n`)
	statusTrailer = regexp.MustCompile(`\nStatus: (for upstream|carried|dropped at v1\.\d+)\s*$`)
)

const licenceHeader = "hack/boilerplate/boilerplate.go.txt"

// A step is a patch as it is exported: its edits of upstream's files, and the files of ours that it brings.
type step struct {
	commit, subject, message string
	files                    []string
}

// export writes the series for git am.
func (f *fork) export(ctx context.Context, dir string) error {
	if err := f.assembleWithoutEdits(ctx); err != nil {
		return err
	}
	head, err := f.commitSteps(ctx)
	if err != nil {
		return err
	}
	patches, err := f.formatPatches(ctx, upstreamRef, head)
	if err != nil {
		return err
	}
	stale, err := filepath.Glob(filepath.Join(dir, "[0-9][0-9][0-9][0-9]-*.patch"))
	if err != nil {
		return err
	}
	for _, name := range stale {
		if err := os.Remove(name); err != nil {
			return err
		}
	}
	for name, content := range patches {
		if err := writeFile(filepath.Join(dir, name), content); err != nil {
			return err
		}
	}
	f.logf("Wrote %d patches. In a Kubernetes checkout, run: git am %s/*.patch", len(patches), dir)
	return nil
}

// planSteps gives each file of ours to the patch with the longest prefix of it.
func (f *fork) planSteps(ctx context.Context) ([]*step, error) {
	commits, err := f.tree.lines(ctx, "rev-list", "--reverse", upstreamRef+"..HEAD")
	if err != nil {
		return nil, err
	}
	var steps []*step
	claims := map[string]*step{}
	for _, commit := range commits[1:] { // The first commit adds all of our files.
		message, err := f.tree.git(ctx, "log", "-1", "--format=%B", commit)
		if err != nil {
			return nil, err
		}
		s := &step{commit: commit, message: bringsTrailer.ReplaceAllString(message, "")}
		s.subject, _, _ = strings.Cut(message, "\n")
		if !statusTrailer.MatchString(message) {
			return nil, fmt.Errorf("the message of %q must end with "+
				`"Status: for upstream", "Status: carried" or "Status: dropped at v1.N"`, s.subject)
		}
		for _, match := range bringsTrailer.FindAllStringSubmatch(message, -1) {
			claims[treePath("staging/src/"+match[1])] = s
		}
		steps = append(steps, s)
	}

	own, err := f.tree.changed(ctx, upstreamRef, "HEAD", "A")
	if err != nil {
		return nil, err
	}
	prefixes := slices.SortedFunc(maps.Keys(claims), func(a, b string) int { return len(b) - len(a) })
	for _, file := range own {
		i := slices.IndexFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(file, prefix) })
		if i < 0 {
			return nil, fmt.Errorf(`no patch brings %s: add a "Brings:" line to the message of the first that needs it`,
				f.repoPath(file))
		}
		owner := claims[prefixes[i]]
		owner.files = append(owner.files, file)
	}
	return steps, nil
}

// commitSteps makes the history that is exported, without touching the tree, and returns its last commit.
func (f *fork) commitSteps(ctx context.Context) (string, error) {
	steps, err := f.planSteps(ctx)
	if err != nil {
		return "", err
	}
	indexFile := filepath.Join(f.tree.dir, ".git", "kubeshard.index")
	defer os.Remove(indexFile)
	scratch := f.tree.with("GIT_INDEX_FILE=" + indexFile)
	if _, err := scratch.git(ctx, "read-tree", upstreamRef); err != nil {
		return "", err
	}
	head := upstreamRef
	for _, s := range steps {
		if err := applyDiff(ctx, scratch, s.commit+"^", s.commit, []string{"."}); err != nil {
			return "", err
		}
		for _, file := range s.files {
			if err := f.addWithLicence(ctx, scratch, file); err != nil {
				return "", err
			}
		}
		author, err := authorOf(ctx, scratch, s.commit)
		if err != nil {
			return "", err
		}
		head, err = commitIndex(ctx, scratch.with(author...), head, s.message)
		if err != nil {
			return "", err
		}
	}
	return head, nil
}

// addWithLicence adds a file of ours to the index, under the header that upstream requires of Go files.
func (f *fork) addWithLicence(ctx context.Context, scratch repository, file string) error {
	content, err := scratch.pipe(ctx, "", "show", "HEAD:"+file)
	if err != nil {
		return err
	}
	if strings.HasSuffix(file, ".go") {
		header, err := scratch.pipe(ctx, "", "show", upstreamRef+":"+licenceHeader)
		if err != nil {
			return err
		}
		header = strings.ReplaceAll(header, "YEAR", time.Now().Format("2006"))
		content = strings.TrimSpace(header) + "\n\n" + content
	}
	blob, err := scratch.pipe(ctx, content, "hash-object", "-w", "--stdin")
	if err != nil {
		return err
	}
	_, err = scratch.git(ctx, "update-index", "--add", "--cacheinfo", "100644", strings.TrimSpace(blob), file)
	return err
}

// buildSteps checks out each exported patch in turn. It compiles the packages that the patch
// changes, their tests, and the packages in also.
func (f *fork) buildSteps(ctx context.Context, also []string) error {
	if err := f.assembleWithoutEdits(ctx); err != nil {
		return err
	}
	head, err := f.commitSteps(ctx)
	if err != nil {
		return err
	}
	commits, err := f.tree.lines(ctx, "log", "--reverse", "--format=%H %s", upstreamRef+".."+head)
	if err != nil {
		return err
	}
	checkout := repository{dir: filepath.Join(f.output, "steps")}
	if err := os.RemoveAll(checkout.dir); err != nil {
		return err
	}
	if _, err := f.tree.git(ctx, "worktree", "add", "--force", "--detach", checkout.dir, upstreamRef); err != nil {
		return err
	}
	for i, line := range commits {
		commit, subject, _ := strings.Cut(line, " ")
		f.logf("Compiling %04d %s", i+1, subject)
		if _, err := checkout.git(ctx, "checkout", "--force", commit); err != nil {
			return err
		}
		files, err := checkout.changed(ctx, "HEAD^", "HEAD", "AM")
		if err != nil {
			return err
		}
		// With -export, go list compiles what it lists, and links nothing. Nothing runs, so nothing is optimized.
		args := slices.Concat([]string{"list", "-test", "-export", "-gcflags=all=-N -l -dwarf=false"},
			packagesOf(files), also)
		if err := goCommand(ctx, checkout.dir, args...).Run(); err != nil {
			return fmt.Errorf("%q does not compile, as you can see in _output/steps: %w", subject, err)
		}
	}
	_, err = f.tree.git(ctx, "worktree", "remove", "--force", checkout.dir)
	return err
}
