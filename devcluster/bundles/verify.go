package bundles

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/examples/controller/api"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	"github.com/kubeshard/kubeshard/internal/group/slots"
)

// Converged fails unless the example controller has done all that the namespace's n Bundles ask.
func Converged(ctx context.Context, client kubernetes.Interface, namespace string, n int) error {
	var list api.BundleList
	data, err := client.Discovery().RESTClient().Get().AbsPath("/apis", Resource.Group, Resource.Version,
		"namespaces", namespace, Resource.Resource).
		SetHeader("Accept", "application/json").DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(data, &list)
	}
	if err != nil {
		return err
	}
	children, err := client.CoreV1().ConfigMaps(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	messages := map[types.UID][]string{}
	for i := range children.Items {
		if owner := metav1.GetControllerOf(&children.Items[i]); owner != nil {
			messages[owner.UID] = append(messages[owner.UID], children.Items[i].Data["message"])
		}
	}
	for _, b := range list.Items {
		if b.Status.ObservedGeneration != b.Generation ||
			!slices.Equal(messages[b.UID], slices.Repeat([]string{b.Spec.Message}, b.Spec.Copies)) {
			return fmt.Errorf("%s is at generation %d of %d, and its ConfigMaps say %q",
				b.Name, b.Status.ObservedGeneration, b.Generation, messages[b.UID])
		}
	}
	if len(list.Items) != n {
		return fmt.Errorf("there are %d Bundles, not %d", len(list.Items), n)
	}
	return nil
}

// Shares is Account.Shares for the example.
func Shares(ctx context.Context, client kubernetes.Interface, identities []string) (map[string]float64, error) {
	return example.Shares(ctx, client, identities)
}

// Shares returns each replica's share by identity. It fails unless exactly these replicas
// have Leases, and claim even parts that cover the hash space once.
func (a Account) Shares(
	ctx context.Context, client kubernetes.Interface, identities []string,
) (map[string]float64, error) {
	list, err := client.CoordinationV1().Leases(a.LeaseNamespace).List(ctx,
		metav1.ListOptions{LabelSelector: leases.GroupLabel + "=" + a.Group})
	if err != nil {
		return nil, err
	}
	shares, total := map[string]float64{}, 0
	var all slots.Set
	for i := range list.Items {
		if list.Items[i].Name == leases.PlanName(a.Group) {
			continue
		}
		member, err := leases.Read[leases.Member](&list.Items[i])
		if err != nil {
			return nil, err
		}
		worked := slots.Touching(member.Claims.Difference(member.Idle.Set))
		shares[member.Identity], all, total = worked.Fraction(), all.Or(worked), total+slots.Touching(member.Claims.Set).Len()
	}
	settled := len(list.Items) == len(identities)+1 && all.Len() == slots.Count && total == slots.Count
	for _, identity := range identities {
		settled = settled && shares[identity] > 0.85/float64(len(identities))
	}
	if !settled {
		return nil, fmt.Errorf("want even shares for %v; %v have %v", identities, slices.Sorted(maps.Keys(shares)), shares)
	}
	return shares, nil
}
