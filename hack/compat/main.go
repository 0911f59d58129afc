// Command compat tests the library with another release of the client libraries, and leaves go.mod as it is.
// `make test-compat` runs it from the root of the repository. Its tests are those that need a server.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
)

const output = "_output/compat"

func main() {
	release := flag.String("client-go", "", "the release of the client libraries, such as v0.36.6")
	tags := flag.String("tags", "", "the build tags of the tests that need that release")
	up := flag.String("up", "", "the absolute path of kubeshard-up")
	flag.Parse()
	if err := run(context.Background(), *release, *tags, *up); err != nil {
		fmt.Fprintln(os.Stderr, "compat:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, release, tags, up string) error {
	if release == "" || up == "" {
		return errors.New("-client-go and -up are required")
	}
	modfile, err := writeModfile(ctx, release)
	if err != nil {
		return err
	}
	test := []string{"test", "-mod=mod", "-modfile", modfile, "-vet=off"}
	if err := goCommand(ctx, test, "./pkg/shard", "./pkg/informer", "./pkg/coordinator", "./pkg/clientgo"); err != nil {
		return err
	}
	return goCommand(ctx, test, "-count=1", "-v", "-tags="+tags, "./hack/compat", "-kubeshard-up", up)
}

// writeModfile copies go.mod and go.sum, points the copy at the release, and returns its path.
func writeModfile(ctx context.Context, release string) (string, error) {
	if err := os.MkdirAll(output, 0o755); err != nil {
		return "", err
	}
	base := filepath.Join(output, release)
	for _, extension := range []string{".mod", ".sum"} {
		contents, err := os.ReadFile("go" + extension)
		if err != nil {
			return "", err
		}
		if err := os.WriteFile(base+extension, contents, 0o644); err != nil {
			return "", err
		}
	}
	edit := []string{"mod", "edit"}
	for _, module := range []string{"k8s.io/api", "k8s.io/apimachinery", "k8s.io/client-go"} {
		edit = append(edit, "-replace", module+"="+module+"@"+release)
	}
	return base + ".mod", goCommand(ctx, edit, base+".mod")
}

func goCommand(ctx context.Context, verb []string, args ...string) error {
	cmd := exec.CommandContext(ctx, "go", slices.Concat(verb, args)...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}
