package cli

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/cli-runtime/pkg/resource"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/informer"
)

// collection is a resource, in one namespace or in all, or one object of it.
type collection struct {
	*meta.RESTMapping
	namespace, name string
	config          *rest.Config
}

func (c collection) namespaced() bool { return c.Scope.Name() == meta.RESTScopeNameNamespace }

// resourceName is a name such as deployments.apps.
func (c collection) resourceName() string { return c.Resource.GroupResource().String() }

func (c collection) String() string {
	switch {
	case !c.namespaced():
		return c.resourceName()
	case c.namespace == "":
		return c.resourceName() + " in all namespaces"
	default:
		return c.resourceName() + " in namespace " + c.namespace
	}
}

// listWatch reads whole objects, or only their metadata.
func (c collection) listWatch(wholeObjects bool) (cache.ListerWatcherWithContext, error) {
	if wholeObjects {
		client, err := dynamic.NewForConfig(c.config)
		if err != nil {
			return nil, err
		}
		return cache.ToListerWatcherWithContext(informer.From(client.Resource(c.Resource).Namespace(c.namespace)).ListWatch),
			nil
	}
	client, err := metadata.NewForConfig(c.config)
	if err != nil {
		return nil, err
	}
	return cache.ToListerWatcherWithContext(informer.From(client.Resource(c.Resource).Namespace(c.namespace)).ListWatch),
		nil
}

// resolveNames reads TYPE NAME... or TYPE/NAME... as kubectl does. It fetches no object.
func (a *app) resolveNames(args []string, allNamespaces bool) ([]collection, error) {
	config, err := a.flags.ToRESTConfig()
	if err != nil {
		return nil, err
	}
	namespace, err := a.namespace(false)
	if err != nil {
		return nil, err
	}
	infos, err := resource.NewBuilder(a.flags).Unstructured().NamespaceParam(namespace).DefaultNamespace().
		ResourceTypeOrNameArgs(false, lowerTypes(args)...).RequireObject(false).Do().Infos()
	collections := make([]collection, len(infos))
	for i, info := range infos {
		collections[i] = collection{RESTMapping: info.Mapping, name: info.Name, config: config}
		if collections[i].namespaced() && !allNamespaces {
			collections[i].namespace = namespace
		}
	}
	return collections, err
}

// lowerTypes lets short names too have any letter case.
func lowerTypes(args []string) []string {
	args = slices.Clone(args)
	for i, arg := range args {
		if kind, _, hasName := strings.Cut(arg, "/"); hasName || i == 0 {
			args[i] = strings.ToLower(kind) + arg[len(kind):]
		}
	}
	return args
}

// resolveType reads one type, such as po, pods or deployments.v1.apps.
func (a *app) resolveType(name string, allNamespaces bool) (collection, error) {
	// For a type with no name, the builder would list the whole collection.
	collections, err := a.resolveNames([]string{name + "/any"}, allNamespaces)
	if err != nil {
		return collection{}, err
	}
	collections[0].name = ""
	return collections[0], nil
}

// resolve reads all that kubectl get takes: types with commas between them, categories, and names.
func (a *app) resolve(args []string, allNamespaces bool) (collections []collection, err error) {
	if named, err := resource.HasNames(args); err != nil {
		return nil, err
	} else if named {
		return a.resolveNames(args, allNamespaces)
	}
	for _, name := range resource.SplitResourceArgument(resource.NewBuilder(a.flags).ReplaceAliases(args[0])) {
		c, err := a.resolveType(name, allNamespaces)
		if err != nil {
			return nil, err
		}
		collections = append(collections, c)
	}
	return collections, nil
}
