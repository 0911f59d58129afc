package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"

	"github.com/kubeshard/kubeshard/internal/groupstatus"
	"github.com/kubeshard/kubeshard/internal/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type whichOptions struct{ group, groupNamespace, format string }

// ownership is one group's answer.
type ownership struct {
	Group     string     `json:"group"`
	Namespace string     `json:"namespace"`
	Key       shard.Key  `json:"key"`
	Hash      shard.Hash `json:"hash"`
	Value     string     `json:"value"`
	Point     string     `json:"point"`
	Slot      int        `json:"slot"`
	// Replica is empty if nobody claims the slot.
	Replica  string `json:"replica,omitempty"`
	State    string `json:"state,omitempty"`
	MovingTo string `json:"movingTo,omitempty"`
}

func (a *app) whichCommand() *cobra.Command {
	var o whichOptions
	cmd := &cobra.Command{
		Use:   "which RESOURCE NAME",
		Short: "Show which replica owns an object, and why",
		Example: `  kubectl shard which bundle greeting -n shop
  kubectl shard which cm settings --group bundles --group-namespace bundle-system`,
		Args: needs("RESOURCE", "NAME"),
		ValidArgsFunction: func(cmd *cobra.Command, args []string, partial string) ([]string, cobra.ShellCompDirective) {
			if len(args) == 1 {
				return a.completeNames(cmd, args[0])
			}
			return a.completeResources(cmd, args, partial)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			owners, err := a.which(cmd.Context(), args[0], args[1], o)
			if err != nil {
				return err
			}
			if o.format != "" {
				return encode(a.out, o.format, map[string][]ownership{"owners": owners})
			}
			for _, owner := range owners {
				a.printOwnership(owner)
			}
			return nil
		},
	}
	cmd.Flags().StringVar(&o.group, "group", "", "ask only this group (default: each that shards the resource)")
	cmd.Flags().StringVar(&o.groupNamespace, "group-namespace", "", "the namespace of the group's Leases (default: all)")
	outputFlag(cmd, &o.format, "json", "yaml")
	return cmd
}

func (a *app) which(ctx context.Context, resource, name string, o whichOptions) (owners []ownership, err error) {
	c, err := a.resolve(resource, false)
	if err != nil {
		return nil, err
	}
	client, err := dynamic.NewForConfig(c.config)
	if err != nil {
		return nil, err
	}
	obj, err := client.Resource(c.Resource).Namespace(c.namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	groups, err := a.groups(ctx, o.groupNamespace, o.group)
	if apierrors.IsForbidden(err) && o.groupNamespace == "" {
		return nil, fmt.Errorf("%w; say where the Leases are with --group-namespace", err)
	} else if err != nil {
		return nil, err
	}
	for _, g := range groups {
		key := g.Resources[c.Resource.GroupResource().String()]
		if g.Resources == nil && o.group != "" {
			key = g.Key // The group does not say what it shards, so take the user's word.
		}
		if key != "" {
			owner, err := ownershipIn(g, key, obj)
			if err != nil {
				return nil, err
			}
			owners = append(owners, owner)
		}
	}
	if len(owners) == 0 {
		return nil, fmt.Errorf("no group says that it shards %s; `kubectl shard status -A` lists the groups, and --group asks one that does not say", c.Resource.GroupResource())
	}
	return owners, nil
}

func ownershipIn(g groupstatus.Group, key shard.Key, obj metav1.Object) (ownership, error) {
	locator, err := shard.NewLocator(key, g.Hash)
	if err != nil {
		return ownership{}, err
	}
	value, valueErr := locator.Value(obj)
	point, pointErr := locator.Point(obj)
	o := ownership{Group: g.Name, Namespace: g.Namespace, Key: key, Hash: g.Hash, Value: value, Point: fmt.Sprintf("0x%016x", point), Slot: slots.Of(point)}
	for _, r := range g.Replicas {
		if r.Owns.Points.Contains(point) && (o.Replica == "" || r.Live()) {
			o.Replica, o.State = r.Identity, r.State
		}
	}
	for _, h := range g.Handoffs {
		if h.Points.Contains(point) {
			o.MovingTo = h.To
		}
	}
	return o, errors.Join(valueErr, pointErr)
}

func (a *app) printOwnership(o ownership) {
	group := "group " + o.Group + " in namespace " + o.Namespace
	switch {
	case o.Replica == "":
		a.out.line(red, plain("No replica of "+group+" owns it now."))
	case o.State == groupstatus.Stale:
		a.out.line(red, plain(o.Replica+", of "+group+", owned it but is stale."))
	default:
		a.out.line(normal, plain(o.Replica+", of "+group+", owns it."))
	}
	fmt.Fprintf(a.out, "  Its %s is %q.\n  That hashes with %s to %s, in slot %d of %d.\n", shortKey(o.Key), o.Value, o.Hash, o.Point, o.Slot, slots.Count)
	if o.MovingTo != "" {
		a.out.line(yellow, plain("  It is moving to "+o.MovingTo+"."))
	}
}
