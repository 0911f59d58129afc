package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

const kubernetesModule = "k8s.io/kubernetes"

// module holds the fields that we use of the go command's JSON output.
type module struct{ Path, Version, Dir, Sum, GoModSum, Error string }

func goCommand(ctx context.Context, dir string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	return cmd
}

type goMod struct {
	Require []module
	Replace []struct{ Old, New module }
}

func readGoMod(ctx context.Context, dir string) (file goMod, err error) {
	name := filepath.Join(dir, "go.mod")
	out, err := goCommand(ctx, os.TempDir(), "mod", "edit", "-json", name).Output()
	if err != nil {
		return file, fmt.Errorf("reading %s: %w", name, err)
	}
	err = json.Unmarshal(out, &file)
	return file, err
}

func pinnedVersion(ctx context.Context, staging string) (string, error) {
	pin, err := readGoMod(ctx, staging)
	if err != nil {
		return "", err
	}
	for _, m := range pin.Require {
		if m.Path == kubernetesModule {
			return m.Version, nil
		}
	}
	return "", fmt.Errorf("the go.mod in %s does not require %s", staging, kubernetesModule)
}

// download fetches modules into the module cache.
func download(ctx context.Context, modules []module) ([]module, error) {
	args := []string{"mod", "download", "-json"}
	for _, m := range modules {
		args = append(args, m.Path+"@"+m.Version)
	}
	// Outside any module, so that the go command edits no go.sum.
	out, runErr := goCommand(ctx, os.TempDir(), args...).Output()
	var downloaded []module
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var m module
		if err := decoder.Decode(&m); err != nil {
			return nil, err
		}
		if m.Error != "" {
			return nil, fmt.Errorf("downloading %s: %s", m.Path, m.Error)
		}
		downloaded = append(downloaded, m)
	}
	return downloaded, runErr
}

// downloadUpstream lays the pinned modules out as a Kubernetes checkout. The
// checkout has no vendor directory: its go.work and go.sum files pin the rest.
func downloadUpstream(ctx context.Context, staging, dir string) error {
	pin, err := readGoMod(ctx, staging)
	if err != nil {
		return err
	}
	modules, err := download(ctx, pin.Require)
	if err != nil {
		return err
	}
	sums, err := os.ReadFile(filepath.Join(staging, "go.sum"))
	if err != nil {
		return err
	}
	for _, m := range modules {
		if err := checkSum(string(sums), m); err != nil {
			return err
		}
		target := dir
		if m.Path != kubernetesModule {
			target = filepath.Join(dir, "staging", "src", m.Path)
		}
		if err := os.CopyFS(target, os.DirFS(m.Dir)); err != nil {
			return err
		}
	}
	return errors.Join(os.RemoveAll(filepath.Join(dir, "vendor")), dropUnpinned(ctx, dir))
}

// dropUnpinned takes the staging modules that nothing requires, which are samples, out of go.work.
func dropUnpinned(ctx context.Context, dir string) error {
	release, err := readGoMod(ctx, dir)
	if err != nil {
		return err
	}
	args := []string{"work", "edit", "-fmt"}
	for _, r := range release.Replace {
		if _, err := os.Stat(filepath.Join(dir, r.New.Path)); err != nil {
			args = append(args, "-dropuse="+r.New.Path)
		}
	}
	return goCommand(ctx, dir, append(args, "go.work")...).Run()
}

func checkSum(goSum string, m module) error {
	if line := m.Path + " " + m.Version + " " + m.Sum; !slices.Contains(strings.Split(goSum, "\n"), line) {
		return fmt.Errorf("%s %s has checksum %s, which the pin's go.sum does not list", m.Path, m.Version, m.Sum)
	}
	return nil
}

// stock lays out the unpatched release beside the patched one.
func (f *fork) stock(ctx context.Context) error {
	dir := filepath.Join(f.output, "stock"+f.suffix)
	pin, err := pinDigest(f.staging)
	if err != nil {
		return err
	}
	stamp := filepath.Join(dir, ".pin")
	if have, err := os.ReadFile(stamp); err == nil && string(have) == pin {
		return nil
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	if err := f.upstream(ctx, f.staging, dir); err != nil {
		return err
	}
	return writeFile(stamp, pin)
}
