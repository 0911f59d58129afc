package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	metav1apply "k8s.io/client-go/applyconfigurations/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/examples/controller/api"
)

const (
	fieldOwner = client.FieldOwner("bundle-controller")
	ownerIndex = "owner"
)

func ownerOf(obj client.Object) []string {
	if owner := metav1.GetControllerOf(obj); owner != nil {
		return []string{string(owner.UID)}
	}
	return nil
}

// reconciler knows nothing of sharding.
type reconciler struct {
	client.Client
	requeue time.Duration
}

func (r *reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var bundle api.Bundle
	if err := r.Get(ctx, request.NamespacedName, &bundle); err != nil || bundle.DeletionTimestamp != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err) // The garbage collector removes the ConfigMaps.
	}
	var children corev1.ConfigMapList
	if err := r.List(ctx, &children, client.InNamespace(bundle.Namespace),
		client.MatchingFields{ownerIndex: string(bundle.UID)}); err != nil {
		return ctrl.Result{}, err
	}
	surplus := map[string]*corev1.ConfigMap{}
	for i := range children.Items {
		surplus[children.Items[i].Name] = &children.Items[i]
	}
	for i := range bundle.Spec.Copies {
		// The UID keeps the name clear of ConfigMaps that are not this Bundle's.
		name := fmt.Sprintf("%s-%.8s-%d", strings.TrimRight(fmt.Sprintf("%.200s", bundle.Name), "."), bundle.UID, i)
		child := surplus[name]
		delete(surplus, name)
		if child == nil || child.Data["message"] != bundle.Spec.Message {
			if err := r.Apply(ctx, childOf(&bundle, name), fieldOwner, client.ForceOwnership); err != nil {
				return ctrl.Result{}, err
			}
		}
	}
	for _, child := range surplus {
		if err := r.Delete(ctx, child, client.Preconditions{UID: &child.UID}); client.IgnoreNotFound(err) != nil {
			return ctrl.Result{}, err
		}
	}
	if bundle.Status.ObservedGeneration != bundle.Generation {
		if err := r.Status().Apply(ctx, statusOf(&bundle), fieldOwner, client.ForceOwnership); err != nil {
			return ctrl.Result{}, client.IgnoreNotFound(err)
		}
	}
	return ctrl.Result{RequeueAfter: r.requeue}, nil
}

func childOf(bundle *api.Bundle, name string) *corev1apply.ConfigMapApplyConfiguration {
	return corev1apply.ConfigMap(name, bundle.Namespace).
		WithData(map[string]string{"message": bundle.Spec.Message}).
		WithOwnerReferences(metav1apply.OwnerReference().
			WithAPIVersion(api.GroupVersion.String()).WithKind("Bundle").
			WithName(bundle.Name).WithUID(bundle.UID).WithController(true))
}

func statusOf(bundle *api.Bundle) runtime.ApplyConfiguration {
	status := &unstructured.Unstructured{
		Object: map[string]any{"status": map[string]any{"observedGeneration": bundle.Generation}},
	}
	status.SetGroupVersionKind(api.GroupVersion.WithKind("Bundle"))
	status.SetNamespace(bundle.Namespace)
	status.SetName(bundle.Name)
	status.SetUID(bundle.UID)
	return client.ApplyConfigurationFromUnstructured(status)
}
