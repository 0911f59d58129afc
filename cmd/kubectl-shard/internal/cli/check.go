package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type checkResult struct {
	Version string `json:"version"`
	// Sharding is "advertised", "upstream" or "none".
	Sharding  string                         `json:"sharding"`
	Resources map[string]capability.Sharding `json:"resources,omitempty"`
}

func (a *app) checkCommand() *cobra.Command {
	var format string
	cmd := &cobra.Command{
		Use:   "check [RESOURCE]",
		Short: "Show what this server can shard, and by which keys and hashes",
		Example: `  kubectl shard check
  kubectl shard check pods -o yaml`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: a.completeResources,
		RunE: func(cmd *cobra.Command, args []string) error {
			result, err := a.check(cmd.Context(), args)
			if err != nil {
				return err
			}
			if format != "" {
				return encode(a.out, format, result)
			}
			a.printCheck(result)
			return nil
		},
	}
	outputFlag(cmd, &format, "json", "yaml")
	return cmd
}

func (a *app) check(ctx context.Context, only []string) (result checkResult, err error) {
	client, err := a.client()
	if err != nil {
		return result, err
	}
	version, err := client.Discovery().ServerVersion()
	if err != nil {
		return result, err
	}
	groups, err := client.Discovery().ServerGroups()
	if err != nil {
		return result, err
	}
	result = checkResult{Version: version.GitVersion, Sharding: "advertised", Resources: map[string]capability.Sharding{}}
	for _, group := range groups.Groups {
		// The preferred version comes first, and wins.
		for _, v := range slices.Backward(group.Versions) {
			gv := schema.GroupVersion{Group: group.Name, Version: v.Version}
			entries, err := capability.Discover(ctx, client.Discovery().RESTClient(), gv)
			if err != nil {
				a.err.line(yellow, "Warning: "+err.Error())
			}
			for name, entry := range entries {
				result.Resources[gv.WithResource(name).GroupResource().String()] = entry
			}
		}
	}
	if len(result.Resources) == 0 {
		result.Sharding, err = a.probe(ctx)
		if err != nil {
			return result, err
		}
	}
	for _, name := range only {
		c, err := a.resolveType(name, true)
		if err != nil {
			return result, err
		}
		maps.DeleteFunc(result.Resources, func(name string, _ capability.Sharding) bool {
			return name != c.Resource.GroupResource().String()
		})
	}
	return result, nil
}

// probe asks a server that advertises nothing for a shard, and looks for the proof.
func (a *app) probe(ctx context.Context) (string, error) {
	client, clientErr := a.client()
	selector, selectorErr := shard.Selector{Key: shard.UID, Ranges: shard.All()}.Text()
	namespace, err := a.namespace(false)
	if err := errors.Join(clientErr, selectorErr, err); err != nil {
		return "", err
	}
	options := metav1.ListOptions{ShardSelector: selector, Limit: 1}
	var proof *metav1.ShardInfo
	if namespaces, err := client.CoreV1().Namespaces().List(ctx, options); err == nil {
		proof = namespaces.ShardInfo
	} else if pods, podsErr := client.CoreV1().Pods(namespace).List(ctx, options); podsErr == nil {
		proof = pods.ShardInfo
	} else {
		return "", fmt.Errorf("the server advertises no sharding, and trying it needs a list of namespaces or pods: %w",
			errors.Join(err, podsErr))
	}
	if proof == nil {
		return "none", nil
	}
	return "upstream", nil
}

func (a *app) printCheck(result checkResult) {
	server := "Server " + plain(result.Version)
	switch {
	case result.Sharding == "none":
		a.out.line(yellow, server+" does not shard: the ShardedListAndWatch feature gate is off or absent.")
		fmt.Fprintln(a.out, "Clients receive every object, and filter locally.")
		return
	case result.Sharding == "upstream":
		fmt.Fprintf(a.out,
			"%s has upstream's sharding, which scans the collection for each shard.\nKeys:    %s\nHashes:  %s\n"+
				"Clients filter locally for anything else.\n",
			server, shortKeyList(capability.Upstream.Keys), strings.Join(capability.Upstream.Hashes, ", "))
		return
	case len(result.Resources) == 0:
		a.out.line(yellow, server+" shards other resources, but not this one.")
		return
	}
	names := slices.Sorted(maps.Keys(result.Resources))
	first := result.Resources[names[0]]
	common := slices.DeleteFunc(slices.Clone(first.Keys), func(key string) bool {
		return slices.ContainsFunc(names, func(name string) bool {
			return !slices.Contains(result.Resources[name].Keys, key)
		})
	})
	what := fmt.Sprint(len(names), " resources")
	if len(names) == 1 {
		what = plain(names[0])
	}
	fmt.Fprintf(a.out, "%s shards %s.\nKeys:    %s\nHashes:  %s\nRanges:  up to %d in a selector\n",
		server, what, plain(shortKeyList(common)), plain(strings.Join(first.Hashes, ", ")), first.MaxRanges)
	if len(names) == 1 {
		fmt.Fprintf(a.out, "Indexed: %s\n", indexed(first))
		return
	}
	rows := []row{{cells: []string{"RESOURCE", "INDEXED", "MORE KEYS"}}}
	for _, name := range names {
		more := slices.DeleteFunc(slices.Clone(result.Resources[name].Keys), func(key string) bool {
			return slices.Contains(common, key)
		})
		rows = append(rows, row{cells: []string{name, indexed(result.Resources[name]), cmp.Or(shortKeyList(more), "-")}})
	}
	fmt.Fprintln(a.out)
	a.out.table(rows)
}

func indexed(entry capability.Sharding) string {
	if entry.Indexed {
		return "yes"
	}
	return "no"
}
