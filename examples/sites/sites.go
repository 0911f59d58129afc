package main

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"

	"github.com/kubeshard/kubeshard/examples/sites/api"
	"github.com/kubeshard/kubeshard/pkg/sharded"
)

const byKeySecret, byAuthority = "spec.keySecret", "spec.authority"

// sites reconciles Sites.
type sites struct {
	client.Client
	deployTime time.Duration
}

func addSiteController(ctx context.Context, mgr ctrl.Manager, deployTime time.Duration) error {
	r, indexer := sites{mgr.GetClient(), deployTime}, mgr.GetFieldIndexer()
	return errors.Join(
		indexer.IndexField(ctx, &api.Site{}, byKeySecret, func(obj client.Object) []string {
			return []string{obj.(*api.Site).Spec.KeySecret}
		}),
		indexer.IndexField(ctx, &api.Site{}, byAuthority, func(obj client.Object) []string {
			return []string{obj.(*api.Site).Spec.Authority}
		}),
		sharded.NewControllerManagedBy(mgr).
			For(&api.Site{}).
			Watches(&corev1.Secret{}, handler.EnqueueRequestsFromMapFunc(r.usersOfSecret)).
			// An Authority's status changes with its Secret.
			Watches(&api.Authority{}, handler.EnqueueRequestsFromMapFunc(r.usersOfAuthority)).
			Complete(r))
}

func (r sites) usersOfSecret(ctx context.Context, secret client.Object) []ctrl.Request {
	return r.find(ctx, client.InNamespace(secret.GetNamespace()), client.MatchingFields{byKeySecret: secret.GetName()})
}

func (r sites) usersOfAuthority(ctx context.Context, authority client.Object) []ctrl.Request {
	return r.find(ctx, client.MatchingFields{byAuthority: authority.GetName()})
}

func (r sites) find(ctx context.Context, options ...client.ListOption) (requests []ctrl.Request) {
	var found api.SiteList
	if err := r.List(ctx, &found, options...); err != nil {
		ctrl.LoggerFrom(ctx).Error(err, "Cannot list the Sites")
	}
	for _, site := range found.Items {
		requests = append(requests, ctrl.Request{NamespacedName: client.ObjectKeyFromObject(&site)})
	}
	return requests
}

func (r sites) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var site api.Site
	if err := r.Get(ctx, request.NamespacedName, &site); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	key, keyErr := contentOf(ctx, r, site.Namespace, site.Spec.KeySecret)
	certificate, err := r.certificateOf(ctx, site.Spec.Authority)
	fingerprint := api.Fingerprint(key, certificate)
	if err := errors.Join(keyErr, err); err != nil || fingerprint == site.Status.Fingerprint {
		return ctrl.Result{}, err
	}
	select { // A real operator would call another system here.
	case <-time.After(r.deployTime):
	case <-ctx.Done():
		return ctrl.Result{}, ctx.Err()
	}
	return ctrl.Result{}, setFingerprint(ctx, r, &site, fingerprint)
}

func (r sites) certificateOf(ctx context.Context, name string) ([]byte, error) {
	var authority api.Authority
	if err := r.Get(ctx, client.ObjectKey{Name: name}, &authority); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return contentOf(ctx, r, authority.Spec.Namespace, authority.Spec.Secret)
}
