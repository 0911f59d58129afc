package manifest

import (
	"errors"
	"fmt"
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/kubernetes/scheme"
	strictjson "sigs.k8s.io/json"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var crdKind = apiextensionsv1.SchemeGroupVersion.WithKind("CustomResourceDefinition")

func decode(source string, data []byte) ([]Object, error) {
	var value any
	problems, err := strictjson.UnmarshalStrict(data, &value, strictjson.DisallowDuplicateFields)
	if err = errors.Join(append(problems, err)...); err != nil {
		return nil, fmt.Errorf("%s: %w", source, err)
	}
	return flatten(source, value, schema.GroupVersionKind{})
}

// flatten unpacks lists. The items of a PodList, say, may leave out their type.
func flatten(source string, value any, itemType schema.GroupVersionKind) ([]Object, error) {
	items, isList := value.([]any)
	if fields, ok := value.(map[string]any); ok && len(fields) > 0 {
		u := &unstructured.Unstructured{Object: fields}
		if u.GetKind() == "" && u.GetAPIVersion() == "" && itemType.Kind != "" {
			u.SetGroupVersionKind(itemType)
		}
		kind, namedList := strings.CutSuffix(u.GetKind(), "List")
		if items, isList = fields["items"].([]any); !namedList || u.GetName() != "" && !isList || fields["items"] != nil && !isList {
			if err := check(u); err != nil {
				return nil, fmt.Errorf("%s: %w", source, err)
			}
			return []Object{{u, source}}, nil
		}
		itemType = u.GroupVersionKind().GroupVersion().WithKind(kind)
	} else if !isList && !ok && value != nil {
		return nil, fmt.Errorf("%s: expected an object with apiVersion and kind, found %.40q", source, fmt.Sprint(value))
	}
	var objects []Object
	var problems []error
	for i, item := range items {
		inner, err := flatten(fmt.Sprintf("%s, item %d", source, i+1), item, itemType)
		objects, problems = append(objects, inner...), append(problems, err)
	}
	return objects, errors.Join(problems...)
}

// check drops what only a server may set, which `kubectl get` saves too, and then finds what a server would refuse to decode.
func check(u *unstructured.Unstructured) error {
	delete(u.Object, "status")
	for _, field := range []string{"uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"} {
		unstructured.RemoveNestedField(u.Object, "metadata", field)
	}
	gvk := u.GroupVersionKind()
	if gvk.Version == "" || gvk.Kind == "" {
		return errors.New("apiVersion or kind is missing")
	}
	if gvk.Group == "kustomize.config.k8s.io" {
		return errors.New("this is a kustomization; apply the output of `kubectl kustomize`")
	}
	var typed any = &struct {
		metav1.ObjectMeta `json:"metadata"`
	}{}
	content := map[string]any{"metadata": u.Object["metadata"]}
	if gvk == crdKind {
		typed, content = &apiextensionsv1.CustomResourceDefinition{}, u.Object
	} else if builtIn, err := scheme.Scheme.New(gvk); !runtime.IsNotRegisteredError(err) {
		typed, content = builtIn, u.Object
	}
	data, err := utiljson.Marshal(content)
	if err != nil {
		return err
	}
	unknown, err := strictjson.UnmarshalStrict(data, typed)
	if problems := append(unknown, err); errors.Join(problems...) != nil {
		return fmt.Errorf("%.60q %.100q: %s", gvk.Kind, u.GetName(), strings.ReplaceAll(errors.Join(problems...).Error(), "\n", "; "))
	}
	if u.GetName() == "" && u.GetGenerateName() != "" {
		return errors.New("metadata.name is missing; generateName cannot be applied twice with the same result")
	} else if u.GetName() == "" {
		return fmt.Errorf("metadata.name is missing from an object of the kind %.60q", gvk.Kind)
	}
	return nil
}
