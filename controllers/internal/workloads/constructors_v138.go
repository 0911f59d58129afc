//go:build kubernetes.v1.38

package workloads

import (
	"k8s.io/kubernetes/pkg/controller/deployment"
	"k8s.io/kubernetes/pkg/controller/replicaset"
	"k8s.io/kubernetes/pkg/features"
)

func (r *Replica) deploymentController(c *client) (*deployment.DeploymentController, error) {
	workloadInformer, _, err := r.scheduling(features.WorkloadWithDeployment)
	if err != nil {
		return nil, err
	}
	apps := r.factory.Apps().V1()
	return deployment.NewDeploymentController(r.working, apps.Deployments(), apps.ReplicaSets(),
		r.factory.Core().V1().Pods(), workloadInformer, c)
}

func (r *Replica) replicaSetController(c *client) (*replicaset.ReplicaSetController, error) {
	workloadInformer, podGroupInformer, err := r.scheduling(features.WorkloadWithDeployment)
	if err != nil {
		return nil, err
	}
	return replicaset.NewReplicaSetController(r.working, r.factory.Apps().V1().ReplicaSets(),
		r.factory.Core().V1().Pods(), workloadInformer, podGroupInformer, c, replicaset.BurstReplicas)
}
