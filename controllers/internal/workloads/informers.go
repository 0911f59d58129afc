package workloads

import (
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	schedulingv1beta1 "k8s.io/api/scheduling/v1beta1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	schedulinginformers "k8s.io/client-go/informers/scheduling/v1beta1"
	"k8s.io/component-base/featuregate"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

var (
	pods         = corev1.SchemeGroupVersion.WithResource("pods")
	claims       = corev1.SchemeGroupVersion.WithResource("persistentvolumeclaims")
	deployments  = appsv1.SchemeGroupVersion.WithResource("deployments")
	replicaSets  = appsv1.SchemeGroupVersion.WithResource("replicasets")
	statefulSets = appsv1.SchemeGroupVersion.WithResource("statefulsets")
	revisions    = appsv1.SchemeGroupVersion.WithResource("controllerrevisions")
	jobs         = batchv1.SchemeGroupVersion.WithResource("jobs")
	cronJobs     = batchv1.SchemeGroupVersion.WithResource("cronjobs")
	workloads    = schedulingv1beta1.SchemeGroupVersion.WithResource("workloads")
	podGroups    = schedulingv1beta1.SchemeGroupVersion.WithResource("podgroups")
)

// shardAll makes the factory's informers of some resources sharded ones.
func (r *Replica) shardAll(resources ...schema.GroupVersionResource) error {
	sources := map[schema.GroupVersionResource]informer.Source{
		pods:         informer.From(r.reader.CoreV1().Pods("")),
		claims:       informer.From(r.reader.CoreV1().PersistentVolumeClaims("")),
		deployments:  informer.From(r.reader.AppsV1().Deployments("")),
		replicaSets:  informer.From(r.reader.AppsV1().ReplicaSets("")),
		statefulSets: informer.From(r.reader.AppsV1().StatefulSets("")),
		revisions:    informer.From(r.reader.AppsV1().ControllerRevisions("")),
		jobs:         informer.From(r.reader.BatchV1().Jobs("")),
		cronJobs:     informer.From(r.reader.BatchV1().CronJobs("")),
		workloads:    informer.From(r.reader.SchedulingV1beta1().Workloads("")),
		podGroups:    informer.From(r.reader.SchedulingV1beta1().PodGroups("")),
	}
	for _, resource := range resources {
		if r.sharded[resource.Resource] {
			continue
		}
		r.sharded[resource.Resource] = true
		config := informer.Config{
			Resource: resource, Source: sources[resource], Key: shard.Namespace, Hash: r.options.Group.Hash,
		}
		if _, err := informer.Register(r.shard, r.factory, config); err != nil {
			return err
		}
	}
	return nil
}

// scheduling returns the informers that a controller needs if a gate is on, and otherwise nil for both.
func (r *Replica) scheduling(gate featuregate.Feature) (
	schedulinginformers.WorkloadInformer, schedulinginformers.PodGroupInformer, error,
) {
	if !utilfeature.DefaultFeatureGate.Enabled(gate) {
		return nil, nil, nil
	}
	group := r.factory.Scheduling().V1beta1()
	return group.Workloads(), group.PodGroups(), r.shardAll(workloads, podGroups)
}

// resourcesOf names what some controllers cache, for `kubectl shard which`.
func resourcesOf(workers map[Controller]int) map[string]shard.Key {
	keys := map[string]shard.Key{}
	for name := range workers {
		for _, resource := range controllers[name].reads {
			keys[resource.GroupResource().String()] = shard.Namespace
		}
	}
	return keys
}
