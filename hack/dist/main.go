// Command dist writes the archives for each platform, their checksums and a krew manifest to _output/dist.
// The Makefile runs it from the root of the repository, with the platforms as arguments.
package main

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kubeshard/kubeshard/internal/version"
)

const output = "_output/dist"

// manual is what an archive holds besides the programs.
var manual = []string{
	"README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "NOTICE", "docs", "keps", "examples", "monitoring",
	"pkg", // The manual links to the library's examples.
}

func main() {
	url := flag.String("url", "", "where the archives are going to be published")
	onlyPlugin := flag.Bool("plugin", false, "leave out the archives that have the server")
	flag.Parse()
	if err := run(context.Background(), flag.Args(), *url, *onlyPlugin); err != nil {
		fmt.Fprintln(os.Stderr, "dist:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, platforms []string, url string, onlyPlugin bool) error {
	if len(platforms) == 0 {
		return errors.New("PLATFORMS is empty; name one such as linux/amd64")
	}
	for _, platform := range platforms {
		if strings.Count(platform, "/") != 1 {
			return fmt.Errorf("the platform %q is not of the form OS/ARCH", platform)
		}
	}
	if err := os.RemoveAll(output); err != nil {
		return err
	}
	var checksums []byte
	var plugins []artifact
	for _, text := range platforms {
		goos, goarch, _ := strings.Cut(text, "/")
		p := platform{goos, goarch}
		plugin, err := p.release(ctx, "kubectl-shard", fillPlugin)
		plugins, checksums = append(plugins, plugin), append(checksums, plugin.sumLine()...)
		if err == nil && !onlyPlugin {
			var whole artifact
			whole, err = p.release(ctx, "kubeshard", fillWhole)
			checksums = append(checksums, whole.sumLine()...)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", text, err)
		}
	}
	return errors.Join(os.WriteFile(filepath.Join(output, "SHA256SUMS"), checksums, 0o644),
		writeKrewManifest(filepath.Join(output, "shard.yaml"), url, plugins))
}

type platform struct{ os, arch string }

// An artifact is one archive. It holds one directory, which has its name.
type artifact struct {
	platform
	name, checksum string
}

func (a artifact) file() string    { return a.name + ".tar.gz" }
func (a artifact) sumLine() string { return a.checksum + "  " + a.file() + "\n" }

// A filler puts an archive's files into dir. It may use scratch.
type filler func(ctx context.Context, p platform, dir, scratch string) error

func fillPlugin(ctx context.Context, p platform, dir, _ string) error {
	if err := p.make(ctx, "plugin", "BIN="+dir); err != nil {
		return err
	}
	return command(ctx, "cp", "LICENSE", "NOTICE", dir)
}

func fillWhole(ctx context.Context, p platform, dir, scratch string) error {
	if err := p.make(ctx, "install", "BIN="+scratch, "DESTDIR=", "PREFIX="+dir); err != nil {
		return err
	}
	return command(ctx, "cp", slices.Concat([]string{"-R"}, manual, []string{dir})...)
}

func (p platform) make(ctx context.Context, args ...string) error {
	return command(ctx, "make", append(args, "--no-print-directory", "CROSS=GOOS="+p.os+" GOARCH="+p.arch)...)
}

// release writes one archive.
func (p platform) release(ctx context.Context, program string, fill filler) (artifact, error) {
	a := artifact{platform: p, name: strings.Join([]string{program, version.Release, p.os, p.arch}, "-")}
	scratch, err := filepath.Abs(filepath.Join(output, "scratch"))
	if err != nil {
		return a, err
	}
	defer os.RemoveAll(scratch)
	contents := filepath.Join(scratch, "contents")
	if err := fill(ctx, p, filepath.Join(contents, a.name), filepath.Join(scratch, "bin")); err != nil {
		return a, err
	}
	checksum, err := archive(contents, filepath.Join(output, a.file()))
	a.checksum = hex.EncodeToString(checksum)
	return a, err
}

// archive writes what is in dir to a compressed tar file, and returns that file's SHA-256.
func archive(dir, path string) ([]byte, error) {
	file, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	checksum := sha256.New()
	compressed := gzip.NewWriter(io.MultiWriter(file, checksum))
	files := tar.NewWriter(compressed)
	err = errors.Join(files.AddFS(os.DirFS(dir)), files.Close(), compressed.Close(), file.Close())
	return checksum.Sum(nil), err
}

func command(ctx context.Context, name string, args ...string) error {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}
