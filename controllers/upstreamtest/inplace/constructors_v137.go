//go:build !kubernetes.v1.38

package inplace

import (
	"context"

	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/controllers/internal/workloads"
)

// NewDeploymentController has upstream's signature.
func NewDeploymentController(
	_ context.Context, deployments, sets, pods Informer, client kubernetes.Interface,
) (*Controller, error) {
	return newController(workloads.Deployment, client, deployments, sets, pods), nil
}

// NewReplicaSetController has upstream's signature.
func NewReplicaSetController(_ context.Context, sets, pods Informer, client kubernetes.Interface, _ int) *Controller {
	return newController(workloads.ReplicaSet, client, sets, pods)
}
