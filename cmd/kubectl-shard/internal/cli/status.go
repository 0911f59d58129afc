package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
)

type statusOptions struct {
	groupChoice
	format                             string
	watch, wait, strict, allNamespaces bool
	replicas                           int
	timeout                            time.Duration
}

// errUnhealthy is the cause of the exit status 2.
var errUnhealthy = errors.New("not healthy")

func (a *app) statusCommand() *cobra.Command {
	var o statusOptions
	cmd := &cobra.Command{
		Use:   "status [GROUP]",
		Short: "Show a controller's replicas and what each owns",
		Long: `Show a controller's replicas, their shares and health, handoffs under way, and
gaps: ranges that nobody works on.

A replica is stale if, by this machine's clock, it has not renewed for two thirds
of its Lease's duration. -o wide draws each share: █ is owned, ▒ is partly owned.

The exit status is 0 whatever is shown, and 1 if nothing can be read.
It is 2 if --strict finds a fault, or --wait runs out of time.`,
		Example: `  kubectl shard status -A
  kubectl shard status bundles -n bundle-system --watch
  kubectl shard status bundles -n bundle-system --wait --replicas 5 --strict`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: a.completeGroups,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			o.group = strings.Join(args, "")
			o.groupNamespace, err = a.namespace(o.allNamespaces)
			if err != nil {
				return err
			}
			switch {
			case !o.wait && (cmd.Flags().Changed("replicas") || cmd.Flags().Changed("timeout")):
				return errors.New("--replicas and --timeout go with --wait")
			case o.watch:
				return a.watchStatus(cmd.Context(), o)
			default:
				return a.status(cmd.Context(), o)
			}
		},
	}
	cmd.Flags().BoolVarP(&o.watch, "watch", "w", false, "go on showing changes")
	cmd.Flags().BoolVar(&o.wait, "wait", false,
		"first wait until every range has a worker, nothing moves, and all replicas are healthy")
	cmd.Flags().IntVar(&o.replicas, "replicas", 0, "wait also until exactly this many replicas are active")
	cmd.Flags().DurationVar(&o.timeout, "timeout", 5*time.Minute, "how long to wait")
	cmd.Flags().BoolVar(&o.strict, "strict", false,
		"exit with 2 at a gap, a stale or unable replica, a damaged Lease, or no group")
	cmd.Flags().BoolVarP(&o.allNamespaces, "all-namespaces", "A", false, "look in all namespaces")
	cmd.MarkFlagsMutuallyExclusive("watch", "wait")
	cmd.MarkFlagsMutuallyExclusive("watch", "strict")
	outputFlag(cmd, &o.format, "json", "yaml", "wide")
	return cmd
}

func (a *app) status(ctx context.Context, o statusOptions) error {
	groups, err := a.groups(ctx, o.groupChoice)
	if err != nil {
		return err
	}
	var verdict error
	if o.wait {
		groups, verdict = a.awaitSettled(ctx, groups, o)
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case len(groups) == 0 && o.group != "" && !o.wait && !o.strict:
		return fmt.Errorf("there is no group %q %s", o.group, o.whereElse())
	case verdict == nil && o.strict:
		if fault := firstOf(groups, groupstatus.Group.Fault); fault != "" {
			verdict = fmt.Errorf("%w: %s", errUnhealthy, fault)
		}
	}
	return errors.Join(a.printStatus(groups, o), verdict)
}

func (o statusOptions) whereElse() string {
	if o.groupNamespace == "" {
		return o.where()
	}
	return o.where() + "; try -A"
}

// firstOf returns the first complaint about any of the groups, or "".
func firstOf(groups []groupstatus.Group, complain func(groupstatus.Group) string) string {
	if len(groups) == 0 {
		return "there is no group"
	}
	for _, g := range groups {
		if complaint := complain(g); complaint != "" {
			return plain("in group " + g.Name + ", " + complaint)
		}
	}
	return ""
}

// awaitSettled returns the groups as they were last seen.
func (a *app) awaitSettled(
	ctx context.Context, groups []groupstatus.Group, o statusOptions,
) ([]groupstatus.Group, error) {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	for {
		reason := firstOf(groups, func(g groupstatus.Group) string { return g.Unsettled(o.replicas) })
		if reason == "" {
			return groups, nil
		}
		a.noteOnce("Waiting: " + reason)
		select {
		case <-ctx.Done():
			return groups, fmt.Errorf("%w after %v: %s", errUnhealthy, o.timeout, reason)
		case <-time.After(500 * time.Millisecond):
		}
		if latest, err := a.groups(ctx, o.groupChoice); err == nil {
			groups = latest
		} else if ctx.Err() == nil {
			a.noteOnce("Warning: " + err.Error())
		}
	}
}

func (a *app) watchStatus(ctx context.Context, o statusOptions) error {
	redraw := a.out.terminal && o.printsTable()
	for shown := []groupstatus.Group(nil); ; {
		switch groups, err := a.groups(ctx, o.groupChoice); {
		case err != nil && (shown == nil || ctx.Err() != nil):
			return err
		case err != nil:
			a.err.line(yellow, "Warning: "+err.Error())
		case redraw || shown == nil || !bytes.Equal(lasting(shown), lasting(groups)):
			if redraw {
				a.out.control("\x1b[H\x1b[2J")
			}
			if err := a.printStatus(groups, o); err != nil {
				return err
			}
			shown = groups
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(time.Second):
		}
	}
}

// lasting encodes the groups without what changes all the time.
func lasting(groups []groupstatus.Group) []byte {
	groups = slices.Clone(groups)
	for i := range groups {
		groups[i].Replicas = slices.Clone(groups[i].Replicas)
		for j := range groups[i].Replicas {
			r := &groups[i].Replicas[j]
			r.Renewed, r.Load, r.Objects, r.Waiting = time.Time{}, nil, nil, nil
		}
	}
	data, _ := json.Marshal(groups) // Groups always encode.
	return data
}
