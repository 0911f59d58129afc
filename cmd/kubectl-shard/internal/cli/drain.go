package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/kubeshard/kubeshard/internal/group/assignment"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
)

type drainOptions struct {
	// drain is false for undrain.
	drain   bool
	group   string
	wait    bool
	timeout time.Duration
}

func (a *app) drainCommands() []*cobra.Command {
	return []*cobra.Command{
		a.drainCommand(true, &cobra.Command{
			Use:   "drain REPLICA",
			Short: "Move a replica's work to the others",
			Long: `Move a replica's work to the others, and wait until it has none. It stays in its group and stays ready.

It is given work again only if no other replica can work. The drain ends when its process does.`,
			Example: `  kubectl shard drain bundle-controller-7d9c6b5f4d-x2x9k -n bundle-system`,
		}),
		a.drainCommand(false, &cobra.Command{
			Use:     "undrain REPLICA",
			Short:   "Give a drained replica work again",
			Example: `  kubectl shard undrain bundle-controller-7d9c6b5f4d-x2x9k -n bundle-system`,
		}),
	}
}

func (a *app) drainCommand(drain bool, cmd *cobra.Command) *cobra.Command {
	o := drainOptions{drain: drain}
	cmd.Args = needs("REPLICA")
	cmd.ValidArgsFunction = a.completeReplicas
	cmd.RunE = func(cmd *cobra.Command, args []string) error { return a.drain(cmd.Context(), args[0], o) }
	cmd.Flags().StringVar(&o.group, "group", "", "the replica's group, if it is in several")
	cmd.Flags().BoolVar(&o.wait, "wait", true, "wait until the work has moved")
	cmd.Flags().DurationVar(&o.timeout, "timeout", 5*time.Minute, "how long to wait")
	return cmd
}

func (a *app) drain(ctx context.Context, name string, o drainOptions) error {
	namespace, err := a.namespace(false)
	if err != nil {
		return err
	}
	group, replica, err := a.findReplica(ctx, groupChoice{o.group, namespace}, name)
	if err != nil {
		return err
	}
	if !replica.Live() {
		return fmt.Errorf("%s is stale; its share moves by itself when its Lease expires", replica.Identity)
	}
	if o.drain {
		if err := checkDrain(group, replica); err != nil {
			return err
		}
	}
	if err := a.markDrained(ctx, group.Namespace, replica.Lease, o.drain); err != nil {
		return err
	}
	if !o.wait {
		return nil
	}
	shown := ""
	err = wait.PollUntilContextTimeout(ctx, 300*time.Millisecond, o.timeout, true, func(context.Context) (bool, error) {
		_, now, err := a.findReplica(ctx, groupChoice{group.Name, namespace}, name)
		if err != nil {
			return false, err
		}
		progress := plain(fmt.Sprintf("%s is %s, and owns %s", now.Identity, now.State, percent(now.Owns.Share)))
		if now.Objects != nil && *now.Objects > 0 {
			progress += fmt.Sprintf(" of the hashes, with %d objects", *now.Objects) // A tiny share can hold many.
		}
		if progress != shown {
			shown = progress
			fmt.Fprintln(a.err, progress)
		}
		if o.drain {
			return now.State == groupstatus.Drained, nil
		}
		return now.State == groupstatus.Active && now.HasItsShare() || now.Reason == assignment.NoKeys, nil
	})
	if wait.Interrupted(err) && ctx.Err() == nil {
		return fmt.Errorf("after %v, %s; the request stands, and `kubectl shard status` says what it waits for",
			o.timeout, shown)
	}
	if err == nil {
		fmt.Fprintln(a.out, plain(replica.Identity), map[bool]string{true: "drained", false: "undrained"}[o.drain])
	}
	return err
}

func checkDrain(group groupstatus.Group, replica groupstatus.Replica) error {
	if !group.HasSuccessor(replica) {
		return fmt.Errorf("no other replica of group %s could take the work", group.Name)
	}
	return nil
}

func (a *app) markDrained(ctx context.Context, namespace, lease string, drained bool) error {
	client, err := a.client()
	if err != nil {
		return err
	}
	var value *string
	if drained {
		value = new("true")
	}
	patch, err := json.Marshal(map[string]map[string]map[string]*string{
		"metadata": {"annotations": {leases.DrainAnnotation: value}},
	})
	if err != nil {
		return err
	}
	_, err = client.CoordinationV1().Leases(namespace).Patch(ctx, lease, types.MergePatchType, patch,
		metav1.PatchOptions{})
	return err
}
