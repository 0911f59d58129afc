package manifest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/restmapper"
)

// Workers is the usual bound on concurrent requests.
const Workers = 16

var (
	namespaceKind = schema.GroupKind{Kind: "Namespace"}
	crdKind       = apiextensionsv1.SchemeGroupVersion.WithKind("CustomResourceDefinition")
)

// phases orders kinds. What others need comes first, and what could refuse others comes last. The rest is 0.
var phases = map[schema.GroupKind]int{
	namespaceKind:       -1,
	crdKind.GroupKind(): -1,
	{Group: "scheduling.k8s.io", Kind: "PriorityClass"}:                               -1,
	{Group: "node.k8s.io", Kind: "RuntimeClass"}:                                      -1,
	{Group: "apiregistration.k8s.io", Kind: "APIService"}:                             1,
	{Group: "admissionregistration.k8s.io", Kind: "MutatingWebhookConfiguration"}:     1,
	{Group: "admissionregistration.k8s.io", Kind: "ValidatingWebhookConfiguration"}:   1,
	{Group: "admissionregistration.k8s.io", Kind: "MutatingAdmissionPolicyBinding"}:   1,
	{Group: "admissionregistration.k8s.io", Kind: "ValidatingAdmissionPolicyBinding"}: 1,
}

// Intercepts reports whether the object registers an admission webhook or binds a policy.
func (o Object) Intercepts() bool {
	kind := o.GroupVersionKind().GroupKind()
	return kind.Group == "admissionregistration.k8s.io" && phases[kind] == 1
}

type target struct {
	resource   schema.GroupVersionResource
	namespaced bool
}

type applier struct {
	dynamic   *dynamic.DynamicClient
	discovery *discovery.DiscoveryClient
	// targets holds the kinds that the manifests define, and then those that they use.
	targets map[schema.GroupVersionKind]target
}

// Apply stores the objects. It sends nothing if one of them has no
// place to go. If the server refuses some, it finishes their phase and reports them together.
func Apply(ctx context.Context, config *rest.Config, objects []Object, workers int) (err error) {
	a := &applier{targets: map[schema.GroupVersionKind]target{}}
	a.dynamic, err = dynamic.NewForConfig(config)
	if err != nil {
		return err
	}
	a.discovery, err = discovery.NewDiscoveryClientForConfig(config)
	if err != nil {
		return err
	}
	defined, err := a.define(objects)
	if err != nil {
		return err
	}
	objects, err = a.place(ctx, objects)
	if err != nil {
		return fmt.Errorf("nothing was applied:\n%w", err)
	}
	for phase := -1; phase <= 1; phase++ {
		batch := slices.DeleteFunc(slices.Clone(objects), func(o Object) bool {
			return phases[o.GroupVersionKind().GroupKind()] != phase
		})
		if err := a.sendAll(ctx, batch, workers); err != nil {
			return fmt.Errorf("the server refused some objects:\n%w", err)
		}
		if phase == -1 {
			if err := a.waitUntilServed(ctx, defined); err != nil {
				return err
			}
		}
	}
	return nil
}

// sendAll goes on after a failure, and reports them all.
func (a *applier) sendAll(ctx context.Context, objects []Object, workers int) error {
	var senders errgroup.Group
	senders.SetLimit(workers)
	problems := make([]error, len(objects))
	for i, o := range objects {
		senders.Go(func() error {
			client := a.dynamic.Resource(a.targets[o.GroupVersionKind()].resource).Namespace(o.GetNamespace())
			if err := send(ctx, client, o); err != nil {
				problems[i] = fmt.Errorf("%s: %s %q: %w", o.Source, o.GetKind(), o.GetName(), err)
			}
			return ctx.Err()
		})
	}
	if err := senders.Wait(); err != nil {
		return err
	}
	return errors.Join(problems...)
}

// define notes the kinds of the CRDs among the objects, and returns where each is defined.
func (a *applier) define(objects []Object) (map[schema.GroupVersionKind]string, error) {
	defined := map[schema.GroupVersionKind]string{}
	for _, o := range objects {
		if o.GroupVersionKind() != crdKind {
			continue
		}
		var crd apiextensionsv1.CustomResourceDefinition
		if err := runtime.DefaultUnstructuredConverter.FromUnstructured(o.Object, &crd); err != nil {
			return nil, fmt.Errorf("%s: %w", o.Source, err)
		}
		for _, version := range crd.Spec.Versions {
			if gv := (schema.GroupVersion{Group: crd.Spec.Group, Version: version.Name}); version.Served {
				a.targets[gv.WithKind(crd.Spec.Names.Kind)] = target{
					gv.WithResource(crd.Spec.Names.Plural), crd.Spec.Scope == apiextensionsv1.NamespaceScoped,
				}
				defined[gv.WithKind(crd.Spec.Names.Kind)] = o.Source
			}
		}
	}
	return defined, nil
}

func (a *applier) mapper() (meta.RESTMapper, error) {
	groups, err := restmapper.GetAPIGroupResources(a.discovery)
	return restmapper.NewDiscoveryRESTMapper(groups), err
}

// place finds each object's resource and namespace, and of an object that is repeated keeps the last.
func (a *applier) place(ctx context.Context, objects []Object) ([]Object, error) {
	mapper, err := a.mapper()
	if err != nil {
		return nil, err
	}
	existing, err := a.dynamic.Resource(schema.GroupVersionResource{Version: "v1", Resource: "namespaces"}).List(ctx,
		metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	namespaces := map[string]bool{"": true}
	for _, name := range []string{metav1.NamespaceDefault, metav1.NamespaceSystem, metav1.NamespacePublic} {
		namespaces[name] = true
	}
	for _, namespace := range existing.Items {
		namespaces[namespace.GetName()] = true
	}
	for _, o := range objects {
		if o.GroupVersionKind().GroupKind() == namespaceKind {
			namespaces[o.GetName()] = true
		}
	}
	var placed []Object
	var problems []error
	seen := map[[4]string]int{}
	for _, o := range objects {
		gvk := o.GroupVersionKind()
		if _, known := a.targets[gvk]; !known {
			mapping, err := mapper.RESTMapping(gvk.GroupKind(), gvk.Version)
			if err != nil {
				problems = append(problems, fmt.Errorf("%s: the server has no kind %q in %q, and no CRD here defines it",
					o.Source, gvk.Kind, gvk.GroupVersion()))
				continue
			}
			a.targets[gvk] = target{mapping.Resource, mapping.Scope.Name() == meta.RESTScopeNameNamespace}
		}
		namespace, err := o.targetNamespace()
		if !a.targets[gvk].namespaced {
			namespace, err = "", nil
		}
		o.SetNamespace(namespace)
		id := [4]string{gvk.Group, gvk.Kind, namespace, o.GetName()}
		switch earlier, repeated := seen[id]; {
		case err != nil:
			problems = append(problems, err)
		case !namespaces[namespace]:
			problems = append(problems, fmt.Errorf("%s: the namespace %q does not exist, and no manifest here creates it",
				o.Source, namespace))
		case repeated:
			placed[earlier] = o
		default:
			seen[id], placed = len(placed), append(placed, o)
		}
	}
	return placed, errors.Join(problems...)
}

// waitUntilServed reads discovery, where asking for the resource itself would fail until it is served.
func (a *applier) waitUntilServed(ctx context.Context, defined map[schema.GroupVersionKind]string) error {
	var missing error
	err := wait.PollUntilContextTimeout(ctx, 25*time.Millisecond, 30*time.Second, true,
		func(context.Context) (bool, error) {
			if len(defined) == 0 {
				return true, nil
			}
			mapper, err := a.mapper()
			for gvk, source := range defined {
				if mapping, _ := mapper.RESTMapping(gvk.GroupKind(), gvk.Version); mapping == nil ||
					mapping.Resource != a.targets[gvk].resource {
					missing = fmt.Errorf("%s: %s is still not served; the CRD's names may clash with another's", source, gvk.Kind)
					return false, err
				}
			}
			return true, err
		})
	if err != nil {
		return errors.Join(missing, err)
	}
	return nil
}
