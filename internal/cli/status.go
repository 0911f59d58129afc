package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kubeshard/kubeshard/internal/groupstatus"
	"github.com/kubeshard/kubeshard/internal/leases"
	"github.com/kubeshard/kubeshard/internal/slots"
)

type statusOptions struct {
	format               string
	watch, allNamespaces bool
}

func (a *app) statusCommand() *cobra.Command {
	var o statusOptions
	cmd := &cobra.Command{
		Use:   "status [GROUP]",
		Short: "Show a controller's replicas and what each owns",
		Long: `Show a controller's replicas, their shares of the hash line, handoffs under way, gaps and stale members.

On the line, █ is owned, ▒ is partly owned and · is not. A member is stale if, by this
machine's clock, it has not renewed for two thirds of its Lease's duration.`,
		Example: `  kubectl shard status -A
  kubectl shard status bundles -n bundle-system --watch`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: a.completeGroups,
		RunE: func(cmd *cobra.Command, args []string) error {
			return a.status(cmd.Context(), strings.Join(args, ""), o)
		},
	}
	cmd.Flags().BoolVarP(&o.watch, "watch", "w", false, "go on showing changes")
	cmd.Flags().BoolVarP(&o.allNamespaces, "all-namespaces", "A", false, "look in all namespaces")
	outputFlag(cmd, &o.format, "json", "yaml")
	return cmd
}

// groups reads the group with this name, or all for "".
func (a *app) groups(ctx context.Context, namespace, name string) ([]groupstatus.Group, error) {
	selector := leases.GroupLabel
	if name != "" {
		if len(validation.IsDNS1123Label(name)) > 0 {
			return nil, fmt.Errorf("%q is not the name of a group, which has only lower-case letters, digits and hyphens", name)
		}
		selector += "=" + name
	}
	client, err := a.client()
	if err != nil {
		return nil, err
	}
	list, err := client.CoordinationV1().Leases(namespace).List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, err
	}
	return groupstatus.Describe(list.Items, time.Now()), nil
}

func (a *app) status(ctx context.Context, name string, o statusOptions) error {
	namespace, err := a.namespace(o.allNamespaces)
	if err != nil {
		return err
	}
	where := "in any namespace"
	if namespace != "" {
		where = "in namespace " + namespace + "; try -A"
	}
	redraw := o.watch && a.out.terminal && o.format == ""
	for shown := []groupstatus.Group(nil); ; {
		switch groups, err := a.groups(ctx, namespace, name); {
		case err != nil && (shown == nil || ctx.Err() != nil):
			return err
		case err != nil:
			a.err.line(yellow, "Warning: "+err.Error())
		case len(groups) == 0 && name != "" && !o.watch:
			return fmt.Errorf("there is no group %q %s", name, where)
		case redraw || shown == nil || !sameButForTimes(shown, groups):
			if redraw {
				a.out.control("\x1b[H\x1b[2J")
			}
			if err := a.printStatus(groups, o, where); err != nil || !o.watch {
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

// sameButForTimes overwrites the renewal times and the loads of before, which change all the time.
func sameButForTimes(before, after []groupstatus.Group) bool {
	for i := range min(len(before), len(after)) {
		for j := range min(len(before[i].Replicas), len(after[i].Replicas)) {
			old, now := &before[i].Replicas[j], after[i].Replicas[j]
			old.Renewed, old.Load = now.Renewed, now.Load
		}
	}
	a, errA := json.Marshal(before)
	b, errB := json.Marshal(after)
	return errA == nil && errB == nil && bytes.Equal(a, b)
}

func (a *app) printStatus(groups []groupstatus.Group, o statusOptions, where string) error {
	if o.format == "yaml" && o.watch {
		fmt.Fprintln(a.out, "---")
	}
	if o.format != "" {
		return encode(a.out, o.format, map[string][]groupstatus.Group{"groups": groups})
	}
	if len(groups) == 0 {
		fmt.Fprintf(a.err, "No groups found %s.\n", where)
	}
	for i, g := range groups {
		if i > 0 || o.watch && !a.out.terminal {
			fmt.Fprintln(a.out)
		}
		a.printGroup(g)
	}
	return nil
}

func (a *app) printGroup(g groupstatus.Group) {
	title := "Group " + g.Name + " in namespace " + g.Namespace
	if g.Key != "" {
		title += fmt.Sprintf(", by %s with %s", shortKey(g.Key), g.Hash)
	}
	fmt.Fprintln(a.out, plain(title))
	rows := []row{{cells: []string{"REPLICA", "STATE", "RENEWED", "SHARE", "LOAD", "HASH LINE"}}}
	for _, r := range g.Replicas {
		load := ""
		if r.Load != nil {
			load = percent(*r.Load)
		}
		renewed := duration.HumanDuration(max(0, time.Since(r.Renewed))) + " ago"
		rows = append(rows, row{stateColours[r.State], []string{r.Identity, r.State, renewed, percent(r.Owns.Share), load, drawLine(r.Owns.Slots)}})
	}
	if !g.Gaps.Points.IsEmpty() {
		rows = append(rows, row{red, []string{"(nobody)", "gap", "", percent(g.Gaps.Share), "", drawLine(g.Gaps.Slots)}})
	}
	if !g.Balanced {
		for i := range rows {
			rows[i].cells = slices.Delete(rows[i].cells, 4, 5)
		}
	}
	a.out.table(rows)
	for _, r := range g.Replicas {
		a.printNotes(r)
	}
	for _, h := range g.Handoffs {
		a.out.line(yellow, plain(fmt.Sprintf("Handoff: %s from %s to %s, %s", percent(h.Share), h.From, h.To, h.Phase)))
	}
	for _, problem := range g.Problems {
		a.out.line(yellow, plain("Note: "+problem))
	}
}

var stateColours = map[string]colour{
	groupstatus.Stale: red, groupstatus.Unable: red, groupstatus.Joining: yellow, groupstatus.Leaving: yellow, groupstatus.Draining: yellow,
}

func (a *app) printNotes(r groupstatus.Replica) {
	switch {
	case r.State == groupstatus.Unable:
		a.out.line(red, plain(r.Identity+" is unable to work: "+r.Reason))
	case r.State == groupstatus.Standby:
		a.out.line(yellow, plain(r.Identity+" is standing by: "+r.Reason))
	case r.HotKey != "":
		a.out.line(yellow, plain(fmt.Sprintf("Hot key: %q, on %s, is too much to share a replica", r.HotKey, r.Identity)))
	}
	if r.Pool != "" {
		a.out.line(normal, plain(r.Identity+" is in the pool "+r.Pool))
	}
}

func drawLine(set slots.Set) string {
	const width, each = 32, slots.Count / 32
	var counts [width]int
	for slot := range set.All() {
		counts[slot/each]++
	}
	var line strings.Builder
	for _, count := range counts {
		switch count {
		case 0:
			line.WriteString("·")
		case each:
			line.WriteString("█")
		default:
			line.WriteString("▒")
		}
	}
	return line.String()
}
