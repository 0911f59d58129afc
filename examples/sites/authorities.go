package main

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"

	"github.com/kubeshard/kubeshard/examples/sites/api"
	"github.com/kubeshard/kubeshard/pkg/sharded"
)

// authorities reconciles Authorities. Like sites, it knows nothing of sharding.
type authorities struct{ client.Client }

func addAuthorityController(mgr ctrl.Manager) error {
	r := authorities{mgr.GetClient()}
	return sharded.NewControllerManagedBy(mgr).
		For(&api.Authority{}).
		Watches(&corev1.Secret{}, handler.EnqueueRequestsFromMapFunc(r.usersOf)).
		Complete(r)
}

func (r authorities) usersOf(ctx context.Context, secret client.Object) (requests []ctrl.Request) {
	var all api.AuthorityList
	if err := r.List(ctx, &all); err != nil {
		ctrl.LoggerFrom(ctx).Error(err, "Cannot list the Authorities")
	}
	for _, authority := range all.Items {
		if authority.Spec == (api.AuthoritySpec{Namespace: secret.GetNamespace(), Secret: secret.GetName()}) {
			requests = append(requests, ctrl.Request{NamespacedName: client.ObjectKeyFromObject(&authority)})
		}
	}
	return requests
}

func (r authorities) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var authority api.Authority
	if err := r.Get(ctx, request.NamespacedName, &authority); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	certificate, err := contentOf(ctx, r, authority.Spec.Namespace, authority.Spec.Secret)
	if fingerprint := api.Fingerprint(certificate); err == nil && fingerprint != authority.Status.Fingerprint {
		err = setFingerprint(ctx, r, &authority, fingerprint)
	}
	return ctrl.Result{}, err
}

// contentOf returns nil for a Secret that does not exist.
func contentOf(ctx context.Context, c client.Reader, namespace, name string) ([]byte, error) {
	var secret corev1.Secret
	err := c.Get(ctx, client.ObjectKey{Namespace: namespace, Name: name}, &secret)
	return secret.Data[api.DataKey], client.IgnoreNotFound(err)
}

func setFingerprint(ctx context.Context, c client.Client, obj client.Object, fingerprint string) error {
	patch := client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"status":{"fingerprint":%q}}`, fingerprint))
	return client.IgnoreNotFound(c.Status().Patch(ctx, obj, patch))
}
