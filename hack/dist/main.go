// Command dist writes an archive for each platform, and their checksums, to _output/dist.
// The Makefile runs it from the root of the repository, with the platforms as arguments.
package main

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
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
	if err := run(context.Background(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "dist:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, platforms []string) error {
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
	for _, platform := range platforms {
		line, err := release(ctx, platform)
		if err != nil {
			return fmt.Errorf("%s: %w", platform, err)
		}
		checksums = append(checksums, line...)
	}
	return os.WriteFile(filepath.Join(output, "SHA256SUMS"), checksums, 0o644)
}

// release writes one platform's archive, and returns its line for SHA256SUMS.
func release(ctx context.Context, platform string) (string, error) {
	goos, goarch, _ := strings.Cut(platform, "/")
	name := fmt.Sprintf("kubeshard-%s-%s-%s", version.Release, goos, goarch)
	scratch, err := filepath.Abs(filepath.Join(output, "scratch"))
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)
	contents := filepath.Join(scratch, "contents")
	prefix := filepath.Join(contents, name)

	err = command(ctx, "make", "--no-print-directory", "install", "CROSS=GOOS="+goos+" GOARCH="+goarch,
		"BIN="+filepath.Join(scratch, "bin"), "DESTDIR=", "PREFIX="+prefix)
	if err != nil {
		return "", err
	}
	if err := command(ctx, "cp", append(append([]string{"-R"}, manual...), prefix)...); err != nil {
		return "", err
	}
	checksum, err := archive(contents, filepath.Join(output, name+".tar.gz"))
	return fmt.Sprintf("%x  %s.tar.gz\n", checksum, name), err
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
