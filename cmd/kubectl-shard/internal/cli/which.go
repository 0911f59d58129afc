package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"

	"github.com/kubeshard/kubeshard/internal/group/slots"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type whichOptions struct {
	groupChoice
	format string
}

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
	// Absent is set if the object does not exist, and the answer is for its name.
	Absent bool `json:"absent,omitempty"`
}

func (a *app) whichCommand() *cobra.Command {
	var o whichOptions
	cmd := &cobra.Command{
		Use:   "which (TYPE NAME | TYPE/NAME)",
		Short: "Show which replica owns an object, and why",
		Long: "Show which replica owns an object, and why.\n\n" +
			"The object need not exist if its group's key is its name or its namespace.",
		Example: `  kubectl shard which bundle greeting -n shop
  kubectl shard which cm settings --group bundles --group-namespace bundle-system`,
		Args: cobra.RangeArgs(1, 2),
		ValidArgsFunction: func(cmd *cobra.Command, args []string, partial string) ([]string, cobra.ShellCompDirective) {
			if len(args) == 1 {
				return a.completeNames(cmd, args[0])
			}
			return a.completeResources(cmd, args, partial)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			owners, err := a.which(cmd.Context(), args, o)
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
	o.addFlags(cmd)
	outputFlag(cmd, &o.format, "json", "yaml")
	return cmd
}

func (a *app) which(ctx context.Context, args []string, o whichOptions) (owners []ownership, err error) {
	collections, err := a.resolve(args, false)
	if err != nil {
		return nil, err
	}
	if len(collections) != 1 || collections[0].name == "" {
		return nil, errors.New("expected RESOURCE NAME; see `kubectl shard which --help`")
	}
	c := collections[0]
	client, err := dynamic.NewForConfig(c.config)
	if err != nil {
		return nil, err
	}
	var obj metav1.Object
	obj, notFound := client.Resource(c.Resource).Namespace(c.namespace).Get(ctx, c.name, metav1.GetOptions{})
	if apierrors.IsNotFound(notFound) {
		obj = &metav1.ObjectMeta{Namespace: c.namespace, Name: c.name}
	} else if notFound != nil {
		return nil, notFound
	}
	groups, err := a.groups(ctx, o.groupChoice)
	if err != nil {
		return nil, err
	}
	var unplaced []error
	for _, g := range groups {
		key := g.KeyOf(c.resourceName(), c.namespaced())
		if key == "" || len(g.Resources) == 0 && o.group == "" {
			continue
		}
		locator, err := shard.NewLocator(key, g.Hash)
		if err != nil {
			return nil, err
		}
		if _, byName := locator.PointOfName(c.namespace, c.name); notFound != nil && !byName {
			unplaced = append(unplaced, fmt.Errorf("%w, and group %s places them by %s, which a name does not give",
				notFound, g.Name, shortKey(key)))
			continue
		}
		owner, err := ownershipIn(g, locator, obj)
		if err != nil {
			return nil, err
		}
		owner.Absent = notFound != nil
		owners = append(owners, owner)
	}
	switch {
	case len(owners) > 0:
		for _, err := range unplaced {
			a.noteOnce("Warning: " + err.Error())
		}
		return owners, nil
	case len(unplaced) > 0:
		return nil, errors.Join(unplaced...)
	default:
		return nil, errors.Join(notFound,
			fmt.Errorf("no group says that it shards %s; `kubectl shard status -A` lists the groups, "+
				"and --group asks one that does not say", c.resourceName()))
	}
}

func ownershipIn(g groupstatus.Group, locator shard.Locator, obj metav1.Object) (ownership, error) {
	value, valueErr := locator.Value(obj)
	point, pointErr := locator.Point(obj)
	o := ownership{
		Group:     g.Name,
		Namespace: g.Namespace,
		Key:       locator.Key(),
		Hash:      g.Hash,
		Value:     value,
		Point:     fmt.Sprintf("0x%016x", point),
		Slot:      slots.Of(point),
	}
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
	if o.Absent {
		a.out.line(yellow, "It does not exist. If it were created now:")
	}
	switch {
	case o.Replica == "":
		a.out.line(red, plain("No replica of "+group+" owns it now."))
	case o.State == groupstatus.Stale:
		a.out.line(red, plain(o.Replica+", of "+group+", owned it but is stale."))
	default:
		a.out.line(normal, plain(o.Replica+", of "+group+", owns it."))
	}
	fmt.Fprintf(a.out, "  Its %s is %q.\n  That hashes with %s to %s, in slot %d of %d.\n",
		shortKey(o.Key), o.Value, o.Hash, o.Point, o.Slot, slots.Count)
	if o.MovingTo != "" {
		a.out.line(yellow, plain("  It is moving to "+o.MovingTo+"."))
	}
}
