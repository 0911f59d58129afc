package manifest

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
)

const fieldManager = "kubeshard-up"

// send stores one object, by server-side apply where that can be used.
func send(ctx context.Context, client dynamic.ResourceInterface, o Object) error {
	claimSomething(o)
	_, err := client.Apply(ctx, o.GetName(), o.Unstructured, metav1.ApplyOptions{FieldManager: fieldManager, Force: true})
	switch {
	case err == nil:
		return nil
	case strings.Contains(err.Error(), "duplicate entries for key"):
		// kubectl's client-side apply accepts a list that repeats a key, such as an environment variable.
		return createOrPatch(ctx, client, o)
	case o.Object["status"] != nil && strings.Contains(err.Error(), " .status"):
		fmt.Fprintf(os.Stderr, "Warning: %s: leaving the status out: %v\n", o.Source, err)
		delete(o.Object, "status")
		return send(ctx, client, o)
	default:
		return err
	}
}

func createOrPatch(ctx context.Context, client dynamic.ResourceInterface, o Object) error {
	const strict = metav1.FieldValidationStrict
	_, err := client.Create(ctx, o.Unstructured, metav1.CreateOptions{FieldManager: fieldManager, FieldValidation: strict})
	if !apierrors.IsAlreadyExists(err) {
		return err
	}
	patch, err := o.MarshalJSON()
	if err != nil {
		return err
	}
	_, err = client.Patch(ctx, o.GetName(), types.MergePatchType, patch,
		metav1.PatchOptions{FieldManager: fieldManager, FieldValidation: strict})
	return err
}

// claimSomething gives an object that is only a name, as namespaces often are, an empty field.
// If an apply owns no field at all, the server takes the next one for the first, and writes.
func claimSomething(o Object) {
	for field := range o.Object {
		if !slices.Contains([]string{"apiVersion", "kind", "metadata", "status"}, field) {
			return
		}
	}
	if len(o.GetLabels())+len(o.GetAnnotations()) == 0 {
		o.SetAnnotations(map[string]string{})
	}
}
