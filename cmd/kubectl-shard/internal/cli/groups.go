package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/validation"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
)

// groupChoice says which groups to read. An empty field stands for all.
type groupChoice struct{ group, groupNamespace string }

// addFlags is for a command whose --namespace is that of the objects.
func (c *groupChoice) addFlags(cmd *cobra.Command) {
	cmd.Flags().StringVar(&c.group, "group", "", "ask only this group")
	cmd.Flags().StringVar(&c.groupNamespace, "group-namespace", "", "the namespace of the group's Leases (default: all)")
}

func (c groupChoice) where() string {
	if c.groupNamespace == "" {
		return "in any namespace"
	}
	return "in namespace " + c.groupNamespace
}

func (a *app) groups(ctx context.Context, choice groupChoice) ([]groupstatus.Group, error) {
	selector := leases.GroupLabel
	if choice.group != "" {
		if len(validation.IsDNS1123Label(choice.group)) > 0 {
			return nil, fmt.Errorf("%q is not the name of a group, which has only lower-case letters, digits and hyphens",
				choice.group)
		}
		selector += "=" + choice.group
	}
	client, err := a.client()
	if err != nil {
		return nil, err
	}
	list, err := client.CoordinationV1().Leases(choice.groupNamespace).List(ctx,
		metav1.ListOptions{LabelSelector: selector})
	if apierrors.IsForbidden(err) && choice.groupNamespace == "" {
		return nil, fmt.Errorf("%w; say where the Leases are, with --group-namespace or for status with --namespace", err)
	} else if err != nil {
		return nil, err
	}
	groups := groupstatus.Describe(list.Items, time.Now())
	for _, g := range groups {
		explainStale(ctx, client.CoreV1().Events(g.Namespace), g)
	}
	return groups, nil
}

// explainStale gives each stale replica its latest warning since its last renewal. A replica that cannot write its
// Lease may still be able to write Events.
func explainStale(ctx context.Context, events corev1client.EventInterface, g groupstatus.Group) {
	if !slices.ContainsFunc(g.Replicas, func(r groupstatus.Replica) bool { return r.State == groupstatus.Stale }) {
		return
	}
	selector := fields.Set{"involvedObject.name": leases.PlanName(g.Name), "type": corev1.EventTypeWarning}
	warnings, err := events.List(ctx, metav1.ListOptions{FieldSelector: selector.String()})
	if err != nil {
		return // The status is of use without them, and the user may not have the right.
	}
	for _, event := range warnings.Items { // Their names put them in order of time.
		for i, r := range g.Replicas {
			if r.State == groupstatus.Stale && r.Identity == event.Source.Host && event.LastTimestamp.After(r.Renewed) {
				g.Replicas[i].Reason = strings.TrimPrefix(event.Message, r.Identity+" ")
			}
		}
	}
}

// findReplica returns the one replica with an identity, with a Lease of that name, or with an identity that
// ends as status has shortened it. A stale replica counts only if no live one matches.
func (a *app) findReplica(
	ctx context.Context, choice groupChoice, name string,
) (groupstatus.Group, groupstatus.Replica, error) {
	type match struct {
		group   groupstatus.Group
		replica groupstatus.Replica
	}
	groups, err := a.groups(ctx, choice)
	if err != nil {
		return groupstatus.Group{}, groupstatus.Replica{}, err
	}
	end, shortened := strings.CutPrefix(name, ellipsis)
	var matches, stale []match
	for _, g := range groups {
		for _, r := range g.Replicas {
			switch named := r.Identity == name || r.Lease == name || shortened && strings.HasSuffix(r.Identity, end); {
			case named && r.Live():
				matches = append(matches, match{g, r})
			case named && r.State == groupstatus.Stale:
				stale = append(stale, match{g, r})
			}
		}
	}
	if len(matches) == 0 {
		matches = stale
	}
	if len(matches) == 1 {
		return matches[0].group, matches[0].replica, nil
	}
	var names []string
	for _, m := range matches {
		names = append(names, m.replica.Lease)
	}
	err = fmt.Errorf("%q could be any of the Leases %s; name one of those", name, strings.Join(names, ", "))
	if len(matches) == 0 {
		err = fmt.Errorf("there is no live replica %q %s; `kubectl shard status -A` lists them", name, choice.where())
	}
	return groupstatus.Group{}, groupstatus.Replica{}, err
}
