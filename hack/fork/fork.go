package main

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
)

// The tree is a git repository with this history: upstream, one commit that adds
// our own files, and one commit for each patch.
const (
	upstreamRef  = "refs/tags/upstream"
	assembledRef = "refs/tags/assembled" // the commit that staging/ describes
	filesSubject = "Add the sharding implementation"
	filesMessage = filesSubject + "\n\nThese files are new. The patches that follow hook them into existing code.\n"
	workSum      = "go.work.sum" // The go command may add to it, which is nobody's edit.
)

// defaultMinor is the minor release whose directories in _output have no suffix.
const defaultMinor = "v1.37"

// sharedDir holds the files of ours that every minor release gets. Each has a like directory for the rest.
const sharedDir = "staging/src"

// A mount places a directory of this repository in the tree.
type mount struct{ repo, tree string }

// mounts is ordered from the most specific tree directory to the least.
var mounts = []mount{
	{"internal/keyspace", "staging/src/k8s.io/apiserver/pkg/sharding/keyspace"},
	{"staging/src/k8s.io/kubernetes", ""},
	{"staging/src", "staging/src"},
}

// treePath says where one of our files goes in the tree.
func treePath(repoPath string) string {
	for _, m := range mounts {
		if rest, ok := strings.CutPrefix(repoPath, m.repo+"/"); ok {
			return path.Join(m.tree, rest)
		}
	}
	return ""
}

// repoPath says where a file of the tree is kept in this repository, if all minor releases share it.
func repoPath(treePath string) string {
	for _, m := range mounts {
		if rest, ok := strings.CutPrefix(treePath, m.tree+"/"); ok {
			return path.Join(m.repo, rest)
		}
	}
	return path.Join("staging/src/k8s.io/kubernetes", treePath)
}

// An upstreamSource writes the pinned release into dir.
type upstreamSource func(ctx context.Context, staging, dir string) error

// fork is the series for one minor release.
type fork struct {
	// staging holds its pin, and output is _output. The others are relative to root.
	root, staging, output     string
	patchDir, ownDir, treeDir string
	// suffix tells the directories of this minor release in output from those of others.
	suffix   string
	tree     repository
	upstream upstreamSource
	log      io.Writer
}

func newFork(root, minor string, upstream upstreamSource, log io.Writer) *fork {
	f := &fork{
		root: root, staging: filepath.Join(root, "staging", minor), output: filepath.Join(root, "_output"),
		patchDir: path.Join("staging", minor, "patches"), ownDir: path.Join("staging", minor, "src"),
		upstream: upstream, log: log,
	}
	if minor != defaultMinor {
		f.suffix = "-" + minor
	}
	f.treeDir = "_output/kubernetes" + f.suffix
	f.tree = repository{dir: filepath.Join(root, f.treeDir)}
	return f
}

// treePath is the function of that name, for the files of this minor release too.
func (f *fork) treePath(name string) string {
	if rest, isOwn := strings.CutPrefix(name, f.ownDir); isOwn {
		name = sharedDir + rest
	}
	return treePath(name)
}

// repoPath says where a file of the tree is kept. It is shared unless this minor release has it for itself.
func (f *fork) repoPath(file string) string {
	shared := repoPath(file)
	if rest, isStaged := strings.CutPrefix(shared, sharedDir); isStaged {
		if _, err := os.Stat(filepath.Join(f.root, f.ownDir+rest)); err == nil {
			return f.ownDir + rest
		}
	}
	return shared
}

func (f *fork) logf(format string, args ...any) {
	_, _ = fmt.Fprintf(f.log, format+"\n", args...)
}

// sources maps paths in this repository to their contents.
type sources map[string]string

// readSources returns the patches and our own files.
func (f *fork) readSources() (sources, error) {
	found := sources{}
	dirs := []string{f.patchDir, f.ownDir}
	for _, m := range mounts {
		dirs = append(dirs, m.repo)
	}
	root := os.DirFS(f.root)
	for _, dir := range dirs {
		err := fs.WalkDir(root, dir, func(name string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() || strings.HasPrefix(entry.Name(), ".") {
				return err
			}
			if dir == f.patchDir && !strings.HasSuffix(name, ".patch") {
				return nil
			}
			data, err := fs.ReadFile(root, name)
			found[name] = string(data)
			return err
		})
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return found, nil
}

func (s sources) digests() map[string]string {
	digests := make(map[string]string, len(s))
	for name, content := range s {
		digests[name] = digest(content)
	}
	return digests
}

func digest(content string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(content)))
}

// state records what the tree was made from, so that an edit on either side can
// be told from a stale copy.
type state struct {
	Pin     string
	Sources map[string]string // digests; nil unless the whole series is applied
	// RebasingTo is the release that the tree is being moved to, while staging/ is still on the old one.
	RebasingTo string `json:",omitempty"`
}

func (s state) requireNoRebase() error {
	if s.RebasingTo == "" {
		return nil
	}
	return fmt.Errorf("a rebase to %s is under way: finish it with `make rebase`, or drop it with `make reset`",
		s.RebasingTo)
}

func (f *fork) statePath() string { return filepath.Join(f.tree.dir, ".git", "kubeshard.json") }

func (f *fork) readState() (state, error) {
	var s state
	data, err := os.ReadFile(f.statePath())
	if errors.Is(err, fs.ErrNotExist) {
		return s, nil
	}
	if err != nil {
		return s, err
	}
	err = json.Unmarshal(data, &s)
	return s, err
}

func (f *fork) writeState(s state) error {
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	return writeFile(f.statePath(), string(data))
}

func writeFile(name, content string) error {
	if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	return os.WriteFile(name, []byte(content), 0o644)
}
