package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A pinSource writes the go.mod and go.sum that pin a Kubernetes release into dir.
// The pin in staging is its model.
type pinSource func(ctx context.Context, version, staging, dir string) error

var pinFiles = []string{"go.mod", "go.sum"}

// downloadPin pins a release and each staging module that it requires, as those come and go.
func downloadPin(ctx context.Context, version, staging, dir string) error {
	modules, err := download(ctx, []module{{Path: kubernetesModule, Version: version}})
	if err != nil {
		return err
	}
	release, err := readGoMod(ctx, modules[0].Dir)
	if err != nil {
		return err
	}
	var libraries []module
	for _, r := range release.Replace {
		required := slices.ContainsFunc(release.Require, func(m module) bool { return m.Path == r.Old.Path })
		if required && strings.HasPrefix(r.New.Path, "./staging/") {
			libraries = append(libraries, module{Path: r.Old.Path, Version: "v0" + strings.TrimPrefix(version, "v1")})
		}
	}
	libraries, err = download(ctx, libraries)
	if err != nil {
		return err
	}
	model, err := os.ReadFile(filepath.Join(staging, "go.mod"))
	if err != nil {
		return err
	}
	return writePin(dir, string(model), append(modules, libraries...))
}

// writePin keeps what stands above the requirements of model.
func writePin(dir, model string, modules []module) error {
	slices.SortFunc(modules, func(a, b module) int { return strings.Compare(a.Path, b.Path) })
	header, _, _ := strings.Cut(model, "\nrequire ")
	var requires, sums strings.Builder
	for _, m := range modules {
		fmt.Fprintf(&requires, "\t%s %s\n", m.Path, m.Version)
		fmt.Fprintf(&sums, "%s %s %s\n%[1]s %[2]s/go.mod %[4]s\n", m.Path, m.Version, m.Sum, m.GoModSum)
	}
	if err := writeFile(filepath.Join(dir, "go.mod"), header+"\nrequire (\n"+requires.String()+")\n"); err != nil {
		return err
	}
	return writeFile(filepath.Join(dir, "go.sum"), sums.String())
}

// pinDigest identifies the release that is pinned in dir.
func pinDigest(dir string) (string, error) {
	var content []byte
	for _, name := range pinFiles {
		data, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil {
			return "", fmt.Errorf("run this from the root of the repository, for a minor release that staging/ has: %w", err)
		}
		content = append(content, data...)
	}
	return digest(string(content)), nil
}
