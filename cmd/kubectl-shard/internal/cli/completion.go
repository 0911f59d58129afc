package cli

import (
	"maps"
	"slices"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/metadata"
)

// A completion that fails offers nothing.

func complete(cmd *cobra.Command, flag string, with cobra.CompletionFunc) {
	if err := cmd.RegisterFlagCompletionFunc(flag, with); err != nil {
		panic(err) // The flag does not exist.
	}
}

func (a *app) completeResources(
	_ *cobra.Command, args []string, _ string,
) (names []string, _ cobra.ShellCompDirective) {
	if client, err := a.flags.ToDiscoveryClient(); err == nil && len(args) == 0 {
		lists, _ := client.ServerPreferredResources()
		for _, list := range lists {
			gv, _ := schema.ParseGroupVersion(list.GroupVersion)
			for _, resource := range list.APIResources {
				if slices.Contains(resource.Verbs, "list") {
					names = append(names, gv.WithResource(resource.Name).GroupResource().String())
				}
			}
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func (a *app) completeNames(cmd *cobra.Command, resource string) (names []string, directive cobra.ShellCompDirective) {
	directive = cobra.ShellCompDirectiveNoFileComp
	c, err := a.resolveType(resource, false)
	if err != nil {
		return nil, directive
	}
	client, err := metadata.NewForConfig(c.config)
	if err != nil {
		return nil, directive
	}
	if list, err := client.Resource(c.Resource).Namespace(c.namespace).
		List(cmd.Context(), metav1.ListOptions{Limit: 500}); err == nil {
		for _, item := range list.Items {
			names = append(names, plain(item.Name))
		}
	}
	return names, directive
}

func (a *app) completeNamespaces(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
	return a.completeNames(cmd, "namespaces")
}

func (a *app) completeContexts(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	config, _ := a.flags.ToRawKubeConfigLoader().RawConfig()
	return slices.Sorted(maps.Keys(config.Contexts)), cobra.ShellCompDirectiveNoFileComp
}

func (a *app) completeGroups(cmd *cobra.Command, _ []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	if namespace, err := a.namespace(false); err == nil {
		groups, _ := a.groups(cmd.Context(), groupChoice{groupNamespace: namespace})
		for _, g := range groups {
			names = append(names, g.Name)
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}

func (a *app) completeReplicas(cmd *cobra.Command, _ []string, _ string) (names []string, _ cobra.ShellCompDirective) {
	groups, _ := a.groups(cmd.Context(), groupChoice{})
	for _, g := range groups {
		for _, r := range g.Replicas {
			names = append(names, plain(r.Identity))
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
