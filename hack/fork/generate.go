package main

import (
	"context"
	"errors"
	"fmt"
	"go/format"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

const (
	// generatedPatch starts the subject of the patch that holds the generators' output.
	generatedPatch   = "Regenerate"
	generatedMessage = generatedPatch + " code for the API and gate changes\n\n" +
		"Written by `make generate`. Do not edit: run it again.\n\nStatus: for upstream\n"
	metaPackage = "k8s.io/apimachinery/pkg/apis/meta/v1"
	boilerplate = "hack/boilerplate/boilerplate.generatego.txt"
)

// apiPackages returns the packages whose API types the series changes: meta/v1, and each version of discovery.
func (g generators) apiPackages() []string {
	const discovery = "k8s.io/api/apidiscovery"
	packages := []string{metaPackage}
	files, _ := filepath.Glob(filepath.Join(g.tree.dir, "staging/src", discovery, "v*/types.go")) // The pattern is valid.
	for _, file := range files {
		packages = append(packages, path.Join(discovery, filepath.Base(filepath.Dir(file))))
	}
	return packages
}

// generate runs the generators and saves their output to the generated patch.
func (f *fork) generate(ctx context.Context) error {
	if err := f.assembleWithoutEdits(ctx); err != nil {
		return err
	}
	if err := f.runGenerators(ctx); err != nil {
		return err
	}
	return f.refresh(ctx, generatedPatch)
}

// verify checks that refresh and generate would change nothing, and that the series can be exported.
func (f *fork) verify(ctx context.Context) error {
	if err := f.assembleWithoutEdits(ctx); err != nil {
		return err
	}
	if err := f.runGenerators(ctx); err != nil {
		return err
	}
	if stale, err := f.tree.lines(ctx, "status", "--porcelain"); err != nil || len(stale) > 0 {
		err = errors.Join(err, f.discardGenerated(ctx))
		return errors.Join(fmt.Errorf("generated code is out of date; run `make generate`:\n%s",
			strings.Join(stale, "\n")), err)
	}
	if _, err := f.planSteps(ctx); err != nil {
		return err
	}
	return f.verifySeries(ctx)
}

// discardGenerated undoes the generators' work, in a tree that was clean before they ran.
func (f *fork) discardGenerated(ctx context.Context) error {
	return f.tree.script(context.WithoutCancel(ctx), []string{"reset", "-q", "--hard"}, []string{"clean", "-fdq"})
}

func (f *fork) verifySeries(ctx context.Context) error {
	_, saved, err := f.rewriteSeries(ctx, "")
	if err != nil {
		return err
	}
	current, err := f.readSources()
	if err != nil {
		return err
	}
	if stale := differing(saved, current); len(stale) > 0 {
		return fmt.Errorf("the series is out of date; run `make refresh`:\n  %s", strings.Join(stale, "\n  "))
	}
	return nil
}

// generators runs tools that are built from the tree, in the tree.
type generators struct {
	tree repository
	bin  string
}

func requireProtoc() error {
	if _, err := exec.LookPath("protoc"); err != nil {
		return errors.New("the generators need protoc; on Debian, install protobuf-compiler")
	}
	return nil
}

func (f *fork) runGenerators(ctx context.Context) error {
	if err := requireProtoc(); err != nil {
		return err
	}
	g := generators{tree: f.tree, bin: filepath.Join(f.output, "tools", "generators"+f.suffix)}
	for _, step := range []struct {
		name string
		run  func(context.Context) error
	}{
		{"tools", g.build},
		{"protobuf", g.protobuf},
		{"deepcopy and conversion", g.helpers},
		{"type descriptions", g.typeDescriptions},
		{"OpenAPI", g.openAPI},
		{"feature gate lists", g.featureGates},
	} {
		f.logf("Generating: %s", step.name)
		if err := step.run(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (g generators) output(ctx context.Context, tool string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, filepath.Join(g.bin, tool), args...)
	cmd.Dir = g.tree.dir
	cmd.Env = append(os.Environ(), "PATH="+g.bin+string(os.PathListSeparator)+os.Getenv("PATH"))
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s%s", tool, err, out, stderr.String())
	}
	return string(out), nil
}

func (g generators) run(ctx context.Context, tool string, args ...string) error {
	_, err := g.output(ctx, tool, args...)
	return err
}

func (g generators) build(ctx context.Context) error {
	const cmd = "k8s.io/code-generator/cmd/"
	return goCommand(ctx, g.tree.dir, "build", "-o", g.bin+"/",
		cmd+"go-to-protobuf", cmd+"go-to-protobuf/protoc-gen-gogo", cmd+"deepcopy-gen", cmd+"conversion-gen",
		"k8s.io/kube-openapi/cmd/openapi-gen", "golang.org/x/tools/cmd/goimports", "cmd/gofmt",
		"./cmd/genswaggertypedocs", "./cmd/genfeaturegates", "./test/compatibility_lifecycle").Run()
}

func (g generators) protobuf(ctx context.Context) error {
	// protoc looks for gogo.proto under its import path, as in a vendor directory.
	gogo, err := goCommand(ctx, g.tree.dir, "list", "-m", "-f", "{{.Dir}}", "github.com/gogo/protobuf").Output()
	if err != nil {
		return err
	}
	src := filepath.Join(g.tree.dir, "staging", "src")
	return g.run(ctx, "go-to-protobuf", "--go-header-file", boilerplate, "--output-dir", src,
		"--proto-import", src,
		"--proto-import", "github.com/gogo/protobuf="+strings.TrimSpace(string(gogo)),
		"--proto-import", filepath.Join(g.tree.dir, "third_party", "protobuf"),
		"--packages", strings.Join(g.apiPackages()[1:], ",")) // meta/v1 is always generated.
}

func (g generators) helpers(ctx context.Context) error {
	if err := g.run(ctx, "deepcopy-gen", append([]string{
		"--go-header-file", boilerplate, "--output-file", "zz_generated.deepcopy.go",
	}, g.apiPackages()...)...); err != nil {
		return err
	}
	return g.run(ctx, "conversion-gen", "--go-header-file", boilerplate, "--output-file", "zz_generated.conversion.go",
		metaPackage, "k8s.io/apimachinery/pkg/apis/meta/internalversion")
}

// typeDescriptions replaces what stands between the markers of meta/v1's SwaggerDoc file.
func (g generators) typeDescriptions(ctx context.Context) error {
	dir := filepath.Join(g.tree.dir, "staging", "src", metaPackage)
	body, err := g.output(ctx, "genswaggertypedocs", "-s", filepath.Join(dir, "types.go"), "-f", "-")
	if err != nil {
		return err
	}
	file := filepath.Join(dir, "types_swagger_doc_generated.go")
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	old := string(data)
	start, end := strings.Index(old, "\nvar map_"), strings.LastIndex(old, "\n// ")
	if start < 0 || end < start {
		return fmt.Errorf("%s has an unknown layout", file)
	}
	formatted, err := format.Source([]byte(old[:start+1] + body + old[end+1:]))
	if err != nil {
		return err
	}
	return writeFile(file, string(formatted))
}

// openAPI regenerates the definitions of kube-apiserver and of the three libraries that carry their own.
func (g generators) openAPI(ctx context.Context) error {
	const staging = "staging/src/k8s.io/"
	machinery := []string{
		metaPackage, "k8s.io/apimachinery/pkg/runtime", "k8s.io/apimachinery/pkg/version",
		"k8s.io/apimachinery/pkg/api/resource",
	}
	for _, target := range []struct {
		module, dir string
		scan, extra []string
	}{
		{
			kubernetesModule, ".", []string{
				".", ":!" + staging + "code-generator", ":!" + staging + "sample-apiserver", ":!" + staging + "sample-controller",
			}, nil,
		},
		// From v1.38 on, its types are in a module beside it.
		{"k8s.io/apiextensions-apiserver", staging + "apiextensions-apiserver", []string{"pkg", "../apiextensions-api/pkg"},
			append([]string{"k8s.io/api/autoscaling/v1"}, machinery...)},
		{"k8s.io/kube-aggregator", staging + "kube-aggregator", []string{"pkg/apis"}, machinery},
		{"k8s.io/sample-apiserver", staging + "sample-apiserver", []string{"pkg/apis"}, machinery},
	} {
		module := repository{dir: filepath.Join(g.tree.dir, target.dir)}.with("GIT_LITERAL_PATHSPECS=0")
		files, err := module.lines(ctx,
			slices.Concat([]string{"grep", "-l", "--full-name", "-e", "^// *+k8s:openapi", "--"}, target.scan)...)
		if err != nil {
			return err
		}
		packages := slices.Clone(target.extra)
		for _, file := range files {
			if strings.HasSuffix(file, ".go") && !strings.Contains(file, "/testdata/") {
				packages = append(packages, "./"+path.Dir(file))
			}
		}
		slices.Sort(packages)
		if err := g.run(ctx, "openapi-gen", append([]string{
			"--go-header-file", boilerplate, "--output-file", "zz_generated.openapi.go",
			"--output-dir", path.Join(target.dir, "pkg/generated/openapi"),
			"--output-pkg", target.module + "/pkg/generated/openapi",
			"--output-model-name-file", "zz_generated.model_name.go", "--report-filename", os.DevNull,
		}, slices.Compact(packages)...)...); err != nil {
			return err
		}
	}
	return nil
}

func (g generators) featureGates(ctx context.Context) error {
	if err := g.run(ctx, "compatibility_lifecycle", "feature-gates", "update"); err != nil {
		return err
	}
	return g.run(ctx, "genfeaturegates", "-output=test/compatibility_lifecycle/reference/feature_list.md")
}
