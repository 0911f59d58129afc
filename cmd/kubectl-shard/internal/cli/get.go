package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	kubectlget "k8s.io/kubectl/pkg/cmd/get"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type getOptions struct {
	selection
	groupChoice
	shard, replica, fields string
	watch                  bool
	print                  *kubectlget.PrintFlags
}

func (a *app) getCommand() *cobra.Command {
	o := getOptions{print: kubectlget.NewGetPrintFlags()}
	cmd := &cobra.Command{
		Use:   "get (TYPE[,TYPE...] | TYPE NAME... | TYPE/NAME...) (--shard INDEX/COUNT | --replica NAME)",
		Short: "Print the objects of one shard, or of one replica",
		Long: `Print the objects of one shard, or of one replica, as kubectl get does.

Shards count from zero: the first of eight is 0/8, and the last is 7/8.
With --replica, the default is every type that its group shards, in all namespaces.`,
		Example: `  kubectl shard get pods -A --shard 2/8
  kubectl shard get po --shard 0/4 --key field:spec.nodeName --watch
  kubectl shard get deploy,rs --shard 1/2 --key label:team -o yaml
  kubectl shard get bundles --replica bundle-controller-7d9c6b5f4d-x2x9k`,
		ValidArgsFunction: a.completeResources,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 && o.replica == "" {
				return fmt.Errorf("expected RESOURCE; see `%s --help`", cmd.CommandPath())
			}
			return a.get(cmd.Context(), args, o)
		},
	}
	o.selection.addFlags(cmd)
	o.groupChoice.addFlags(cmd)
	o.print.JSONYamlPrintFlags.ShowManagedFields = true // They are part of the output that programs read.
	o.print.AddFlags(cmd)
	cmd.Flags().StringVar(&o.shard, "shard", "", "the shard, as INDEX/COUNT; INDEX counts from zero")
	cmd.Flags().StringVar(&o.replica, "replica", "", "print what this replica owns now")
	cmd.Flags().StringVar(&o.fields, "field-selector", "", "only objects with these fields, such as status.phase=Running")
	cmd.Flags().BoolVarP(&o.watch, "watch", "w", false, "go on printing changes")
	complete(cmd, "replica", a.completeReplicas)
	for _, flag := range []string{"shard", "key", "hash", "watch"} {
		cmd.MarkFlagsMutuallyExclusive("replica", flag)
	}
	return cmd
}

// slice is the part of a collection that is asked for.
type slice struct {
	collection
	locator shard.Locator
	ranges  shard.Set
}

func (a *app) get(ctx context.Context, args []string, o getOptions) error {
	if _, err := o.print.ToPrinter(); err != nil {
		return fmt.Errorf("unknown output format: %w", err)
	}
	find, whose := a.slicesOfShard, "Shard "+o.shard
	if o.replica != "" {
		find, whose = a.slicesOfReplica, "Replica "+o.replica
	}
	wanted, err := find(ctx, args, o)
	switch {
	case err != nil:
		return err
	case len(wanted) == 0:
		return fmt.Errorf("%q names no resource type", strings.Join(args, " "))
	case o.watch && len(wanted) > 1:
		return errors.New("--watch takes one type or one object")
	case o.watch:
		return a.watchSlice(ctx, wanted[0], o)
	default:
		return a.printSlices(ctx, wanted, whose, o)
	}
}

func parseShard(text string) (shard.Set, error) {
	before, after, _ := strings.Cut(text, "/")
	index, indexErr := strconv.Atoi(before)
	count, countErr := strconv.Atoi(after)
	if indexErr != nil || countErr != nil {
		return shard.Set{}, fmt.Errorf("--shard is %q, and must be INDEX/COUNT, such as 0/8 for the first of eight", text)
	}
	return shard.Of(index, count)
}

func (a *app) slicesOfShard(ctx context.Context, args []string, o getOptions) (wanted []slice, err error) {
	ranges, err := parseShard(o.shard)
	if err != nil {
		return nil, err
	}
	locator, err := o.locator()
	if err != nil {
		return nil, err
	}
	collections, err := a.resolve(args, o.allNamespaces)
	if err != nil {
		return nil, err
	}
	for _, c := range collections {
		if _, err := a.advertised(ctx, c, locator); err != nil {
			return nil, err
		}
		wanted = append(wanted, slice{c, locator, ranges})
	}
	return wanted, nil
}

func (a *app) slicesOfReplica(ctx context.Context, args []string, o getOptions) (wanted []slice, err error) {
	group, replica, err := a.findReplica(ctx, o.groupChoice, o.replica)
	if err != nil {
		return nil, err
	}
	if replica.State == groupstatus.Stale {
		a.err.line(yellow, plain("Warning: "+replica.Identity+" is stale; these are the objects that it last claimed."))
	}
	if len(args) == 0 {
		if _, all := group.Resources[leases.AllResources]; all || len(group.Resources) == 0 {
			return nil, fmt.Errorf("group %s does not say what it shards; name a resource", group.Name)
		}
		args = []string{strings.Join(slices.Sorted(maps.Keys(group.Resources)), ",")}
	}
	collections, err := a.resolve(args, o.allNamespaces || *a.flags.Namespace == "")
	if err != nil {
		return nil, err
	}
	for _, c := range collections {
		key := group.KeyOf(c.resourceName(), c.namespaced())
		if key == "" {
			return nil, fmt.Errorf("group %s does not shard %s", group.Name, c.resourceName())
		}
		locator, err := shard.NewLocator(key, group.Hash)
		if err != nil {
			return nil, err
		}
		wanted = append(wanted, slice{c, locator, replica.Owns.Points})
	}
	return wanted, nil
}
