//go:build !kubernetes.v1.38

package workloads

import (
	"k8s.io/kubernetes/pkg/controller/deployment"
	"k8s.io/kubernetes/pkg/controller/replicaset"
)

func (r *Replica) deploymentController(c *client) (*deployment.DeploymentController, error) {
	apps := r.factory.Apps().V1()
	return deployment.NewDeploymentController(r.working, apps.Deployments(), apps.ReplicaSets(),
		r.factory.Core().V1().Pods(), c)
}

func (r *Replica) replicaSetController(c *client) (*replicaset.ReplicaSetController, error) {
	return replicaset.NewReplicaSetController(r.working, r.factory.Apps().V1().ReplicaSets(),
		r.factory.Core().V1().Pods(), c, replicaset.BurstReplicas), nil
}
