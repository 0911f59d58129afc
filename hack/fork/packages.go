package main

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
)

// packages lists Go packages, relative to the tree. which is "own" for those that hold files of ours,
// "tested" for those that hold tests of ours, and "patched" for those that a patch edits.
func (f *fork) packages(ctx context.Context, which string) ([]string, error) {
	filter, ok := map[string]string{"own": "A", "tested": "A", "patched": "M"}[which]
	if !ok {
		return nil, fmt.Errorf("%q is not own, tested or patched", which)
	}
	files, err := f.tree.changed(ctx, upstreamRef, "HEAD", filter)
	if which == "tested" {
		files = slices.DeleteFunc(files, func(file string) bool { return !strings.HasSuffix(file, "_test.go") })
	}
	return packagesOf(files), err
}

func packagesOf(files []string) []string {
	var packages []string
	for _, file := range files {
		if strings.HasSuffix(file, ".go") {
			packages = append(packages, "./"+path.Dir(file))
		}
	}
	slices.Sort(packages)
	return slices.Compact(packages)
}

// linkerFlags stamps a program's /version with the pinned release, a suffix for it, and a commit.
func linkerFlags(version, suffix, commit string) string {
	minor, _, _ := strings.Cut(strings.TrimPrefix(version, "v1."), ".")
	flags := "-s -w"
	for _, pkg := range []string{"k8s.io/component-base/version", "k8s.io/client-go/pkg/version"} {
		flags += fmt.Sprintf(" -X %[1]s.gitVersion=%s -X %[1]s.gitMajor=1 -X %[1]s.gitMinor=%[3]s -X %[1]s.gitCommit=%[4]s",
			pkg, version+suffix, minor, commit)
	}
	return flags
}
