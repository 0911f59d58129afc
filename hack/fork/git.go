package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
)

// repository runs git in one directory, shielded from the user's configuration
// and with a fixed identity and date, so that everybody gets the same commits.
type repository struct {
	dir string
	env []string
}

func (r repository) with(env ...string) repository {
	return repository{dir: r.dir, env: slices.Concat(r.env, env)}
}

// pipe runs git with the given standard input and returns its output unchanged.
func (r repository) pipe(ctx context.Context, stdin string, args ...string) (string, error) {
	const name, email, date = "The kubeshard Authors", "authors@kubeshard.invalid", "2026-01-01T00:00:00Z"
	inherited := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "GIT_") })
	cmd := exec.CommandContext(ctx, "git", slices.Concat([]string{
		"-c", "core.looseCompression=0", "-c", "core.quotePath=false", "-c", "core.abbrev=12",
		"-c", "core.excludesFile=" + os.DevNull, "-c", "gc.auto=0", "-c", "diff.renames=false",
	}, args)...)
	cmd.Dir = r.dir
	cmd.Env = slices.Concat(inherited, []string{
		"LC_ALL=C", "GIT_CONFIG_GLOBAL=" + os.DevNull, "GIT_CONFIG_NOSYSTEM=1", "GIT_LITERAL_PATHSPECS=1",
		"GIT_AUTHOR_NAME=" + name, "GIT_AUTHOR_EMAIL=" + email, "GIT_AUTHOR_DATE=" + date,
		"GIT_COMMITTER_NAME=" + name, "GIT_COMMITTER_EMAIL=" + email, "GIT_COMMITTER_DATE=" + date,
	}, r.env)
	cmd.Stdin = strings.NewReader(stdin)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("git %s: %w\n%s", args[0], err, strings.TrimSpace(string(out)+stderr.String()))
	}
	return string(out), nil
}

// git returns the command's output without the final newline.
func (r repository) git(ctx context.Context, args ...string) (string, error) {
	out, err := r.pipe(ctx, "", args...)
	return strings.TrimSuffix(out, "\n"), err
}

func (r repository) lines(ctx context.Context, args ...string) ([]string, error) {
	out, err := r.git(ctx, args...)
	if out == "" {
		return nil, err
	}
	return strings.Split(out, "\n"), err
}

// script runs git commands until one fails.
func (r repository) script(ctx context.Context, commands ...[]string) error {
	for _, args := range commands {
		if _, err := r.git(ctx, args...); err != nil {
			return err
		}
	}
	return nil
}

// changed lists the paths that differ between two trees. filter is git's --diff-filter.
func (r repository) changed(ctx context.Context, from, to, filter string) ([]string, error) {
	return r.lines(ctx, "diff-tree", "-r", "--name-only", "--diff-filter="+filter, from, to)
}
