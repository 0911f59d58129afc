// Package bundles drives the example's custom resource, and runs replicas of a controller for it.
package bundles

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/examples/controller/api"
	"github.com/kubeshard/kubeshard/examples/controller/manifests"
	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
)

// These match the example's manifests.
const (
	LeaseNamespace = "bundle-system"
	Group          = "bundles"
	User           = "system:serviceaccount:bundle-system:bundle-controller"
)

// Resource is that of Bundles.
var Resource = api.GroupVersion.WithResource("bundles")

// Install applies the example's namespace, CRD and RBAC.
func Install(ctx context.Context, config *rest.Config) error {
	var objects []manifest.Object
	for _, name := range []string{"00-namespace.yaml", "crd.yaml", "rbac.yaml"} {
		data, err := manifests.Files.ReadFile(name)
		if err != nil {
			return err
		}
		parsed, err := manifest.Parse(name, data)
		if err != nil {
			return err
		}
		objects = append(objects, parsed...)
	}
	return manifest.Apply(ctx, config, objects, manifest.Workers)
}

// Client returns a client of Bundles.
func Client(config *rest.Config) (dynamic.NamespaceableResourceInterface, error) {
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	return client.Resource(Resource), nil
}

// Name names the i-th Bundle.
func Name(i int) string { return fmt.Sprintf("bundle-%05d", i) }

// Create makes n Bundles.
func Create(ctx context.Context, client dynamic.NamespaceableResourceInterface, namespace string, n, copies int) error {
	writers, ctx := errgroup.WithContext(ctx)
	writers.SetLimit(manifest.Workers)
	for i := range n {
		writers.Go(func() error {
			bundle := &unstructured.Unstructured{Object: map[string]any{"spec": map[string]any{"copies": int64(copies)}}}
			bundle.SetGroupVersionKind(api.GroupVersion.WithKind("Bundle"))
			bundle.SetName(Name(i))
			// A create is held back for two seconds while the CRD is new, and an apply is not.
			_, err := client.Namespace(namespace).Apply(ctx, Name(i), bundle, metav1.ApplyOptions{FieldManager: "test"})
			return err
		})
	}
	return writers.Wait()
}

// SetMessage changes the i-th Bundle, and returns its generation.
func SetMessage(ctx context.Context, client dynamic.ResourceInterface, i, message int) (int64, error) {
	bundle, err := client.Patch(ctx, Name(i), types.MergePatchType, fmt.Appendf(nil, `{"spec":{"message":"%d"}}`, message),
		metav1.PatchOptions{})
	if err != nil {
		return 0, err
	}
	return bundle.GetGeneration(), nil
}

// Inflate gives each of n Bundles a message of so many bytes.
func Inflate(ctx context.Context, client dynamic.ResourceInterface, n, size int) error {
	patch := fmt.Appendf(nil, `{"spec":{"message":"%0*d"}}`, size, 0)
	for i := range n {
		if _, err := client.Patch(ctx, Name(i), types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
			return err
		}
	}
	return nil
}
