// Package manifest reads Kubernetes manifests with kubectl's own builder, and applies them in a workable order.
package manifest

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	utilerrors "k8s.io/apimachinery/pkg/util/errors"
	"k8s.io/cli-runtime/pkg/resource"
	"sigs.k8s.io/kustomize/api/konfig"
)

// Object is one object, and where it was read.
type Object struct {
	*unstructured.Unstructured
	Source string
	// namespace is where the object must go if it is namespaced, or "" for its own or the default.
	namespace string
}

// InNamespace makes objects go to a namespace, as kubectl's --namespace does. Apply refuses one that names another.
func InNamespace(objects []Object, namespace string) {
	for i := range objects {
		objects[i].namespace = namespace
	}
}

func (o Object) targetNamespace() (string, error) {
	if own := o.GetNamespace(); own != "" && o.namespace != "" && own != o.namespace {
		return "", fmt.Errorf("%s: %s %q is in the namespace %q, and --namespace is %q",
			o.Source, o.GetKind(), o.GetName(), own, o.namespace)
	}
	return cmp.Or(o.GetNamespace(), o.namespace, metav1.NamespaceDefault), nil
}

// Read reads files, kustomizations, the manifests under other directories, patterns, URLs, and for "-" the
// standard input. It reports all problems together.
func Read(paths ...string) (objects []Object, err error) {
	for _, path := range paths {
		more, problem := readPath(path)
		objects, err = append(objects, more...), errors.Join(err, problem)
	}
	return objects, err
}

func readPath(path string) ([]Object, error) {
	info, err := os.Stat(path)
	switch {
	case path == "-":
		data, err := io.ReadAll(os.Stdin)
		if err != nil {
			return nil, err
		}
		return Parse("the standard input", data)
	case errors.Is(err, fs.ErrNotExist):
		return build(path, newBuilder().FilenameParam(false, &resource.FilenameOptions{Filenames: []string{path}}))
	case err != nil:
		return nil, err
	case info.IsDir() && hasKustomization(path):
		return Kustomize(path)
	case info.IsDir():
		files, err := filesUnder(path)
		objects, problems := Read(files...)
		return objects, errors.Join(err, problems)
	case isKustomization(path):
		return nil, fmt.Errorf("%s is a kustomization; apply its directory, %s", path, filepath.Dir(path))
	default:
		data, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		return Parse(path, data)
	}
}

func isKustomization(file string) bool {
	return slices.Contains(konfig.RecognizedKustomizationFileNames(), filepath.Base(file))
}

func hasKustomization(dir string) bool {
	entries, _ := os.ReadDir(dir) // filesUnder reports a directory that cannot be read.
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool { return isKustomization(entry.Name()) })
}

// filesUnder differs from kubectl's --recursive in that it leaves hidden files and directories out, such as .git.
func filesUnder(dir string) (files []string, err error) {
	err = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return fmt.Errorf("%s: %w", dir, err)
		}
		switch hidden := name != "." && strings.HasPrefix(entry.Name(), "."); {
		case hidden && entry.IsDir():
			return fs.SkipDir
		case !hidden && !entry.IsDir() && slices.Contains(resource.FileExtensions, strings.ToLower(filepath.Ext(name))):
			files = append(files, filepath.Join(dir, name))
		}
		return nil
	})
	if err == nil && len(files) == 0 {
		err = fmt.Errorf("%s holds no .yaml, .yml or .json file", dir)
	}
	return files, err
}

// Kustomize builds a kustomization, as kubectl's -k does.
func Kustomize(dir string) ([]Object, error) {
	objects, err := build(dir, newBuilder().FilenameParam(false, &resource.FilenameOptions{Kustomize: dir}))
	if err != nil {
		return nil, fmt.Errorf("the kustomization %s: %w", dir, err)
	}
	return objects, nil
}

// Parse reads one file's contents.
func Parse(name string, data []byte) ([]Object, error) {
	data, err := normalize(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	warnOfRepeatedKeys(name, data)
	return build(name, newBuilder().Stream(bytes.NewReader(data), name))
}

func newBuilder() *resource.Builder {
	return resource.NewLocalBuilder().Unstructured().ContinueOnError()
}

func build(name string, builder *resource.Builder) (objects []Object, err error) {
	err = builder.Do().Visit(func(info *resource.Info, _ error) error {
		more, err := objectsIn(info.Object.(runtime.Unstructured), info.Source)
		objects = append(objects, more...)
		return err
	})
	if several := utilerrors.Aggregate(nil); errors.As(err, &several) {
		err = errors.Join(utilerrors.Flatten(several).Errors()...) // That gives each a line.
	}
	if err == nil && len(objects) == 0 {
		fmt.Fprintf(os.Stderr, "Warning: %s holds no objects\n", name)
	}
	return objects, err
}

// objectsIn unpacks lists. The builder's Flatten would fail at a list within a list.
func objectsIn(document runtime.Unstructured, source string) (objects []Object, err error) {
	if document.IsList() {
		err = document.EachListItem(func(item runtime.Object) error {
			more, err := objectsIn(item.(runtime.Unstructured), source)
			objects = append(objects, more...)
			return err
		})
		return objects, err
	}
	o := Object{Unstructured: &unstructured.Unstructured{Object: document.UnstructuredContent()}, Source: source}
	switch {
	case o.GetAPIVersion() == "" || o.GetKind() == "":
		return nil, fmt.Errorf("%s: apiVersion or kind is missing from the object %.100q", source, o.GetName())
	case o.GetName() == "":
		return nil, fmt.Errorf("%s: metadata.name is missing from an object of the kind %.60q", source, o.GetKind())
	}
	// `kubectl get` saves these, and only a server may set them.
	for _, field := range []string{
		"uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink",
	} {
		unstructured.RemoveNestedField(o.Object, "metadata", field)
	}
	return []Object{o}, nil
}
