package workloads

import (
	"context"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/controller/cronjob"
	"k8s.io/kubernetes/pkg/controller/job"
	"k8s.io/kubernetes/pkg/controller/statefulset"
	statefulsetmetrics "k8s.io/kubernetes/pkg/controller/statefulset/metrics"
	"k8s.io/kubernetes/pkg/features"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
)

// Controller is a name that kube-controller-manager's --controllers takes.
type Controller string

// The controllers that can be sharded.
const (
	Deployment  Controller = "deployment"
	ReplicaSet  Controller = "replicaset"
	StatefulSet Controller = "statefulset"
	Job         Controller = "job"
	CronJob     Controller = "cronjob"
)

type runFunc func(ctx context.Context, workers int)

var controllers = map[Controller]struct {
	reads []schema.GroupVersionResource
	build func(*Replica, *client) (runFunc, error)
}{
	Deployment:  {[]schema.GroupVersionResource{deployments, replicaSets, pods}, newDeployment},
	ReplicaSet:  {[]schema.GroupVersionResource{replicaSets, pods}, newReplicaSet},
	StatefulSet: {[]schema.GroupVersionResource{statefulSets, revisions, claims, pods}, newStatefulSet},
	Job:         {[]schema.GroupVersionResource{jobs, pods}, newJob},
	CronJob:     {[]schema.GroupVersionResource{cronJobs, jobs}, newCronJob},
}

func (r *Replica) add(name Controller, workers int) error {
	if err := r.shardAll(controllers[name].reads...); err != nil {
		return err
	}
	c, err := newClient(r.config, name, r.options.Unguarded)
	if err != nil {
		return err
	}
	run, err := controllers[name].build(r, c)
	if err != nil {
		return err
	}
	ctx := klog.NewContext(r.working, klog.FromContext(r.working).WithName(string(name)+"-controller"))
	r.runs = append(r.runs, func() { run(ctx, workers) })
	return nil
}

// forgetting returns the options of a queue whose controller remembers something of each key.
func forgetting(forget func(types.NamespacedName)) coordinator.QueueOptions[string] {
	options := coordinator.NamedItems[string]()
	options.OnRelease = func(key string) { forget(options.NameOf(key).AsNamespacedName()) }
	return options
}

func newDeployment(r *Replica, c *client) (runFunc, error) {
	controller, err := r.deploymentController(c)
	if err != nil {
		return nil, err
	}
	guard(r, c, "deployment", r.factory.Apps().V1().Deployments().Informer(), controller.Queue(),
		coordinator.NamedItems[string]())
	return controller.Run, nil
}

func newReplicaSet(r *Replica, c *client) (runFunc, error) {
	sets := r.factory.Apps().V1().ReplicaSets()
	controller, err := r.replicaSetController(c)
	if err != nil {
		return nil, err
	}
	queue, expectations, ownWrites := controller.Memory()
	guard(r, c, "replicaset", sets.Informer(), queue, forgetting(func(name types.NamespacedName) {
		expectations.DeleteExpectations(klog.FromContext(r.working), name.String())
		ownWrites.Clear(name, "")
	}))
	return controller.Run, nil
}

func newStatefulSet(r *Replica, c *client) (runFunc, error) {
	apps, core := r.factory.Apps().V1(), r.factory.Core().V1()
	controller := statefulset.NewStatefulSetController(r.working, core.Pods(), apps.StatefulSets(),
		core.PersistentVolumeClaims(), apps.ControllerRevisions(), c)
	queue, ownWrites := controller.Memory()
	guard(r, c, "statefulset", apps.StatefulSets().Informer(), queue, forgetting(func(name types.NamespacedName) {
		ownWrites.Clear(name, "")
		dropStatefulSetGauges(name)
	}))
	return controller.Run, nil
}

// dropStatefulSetGauges keeps a former owner from exporting its last values for ever.
func dropStatefulSetGauges(name types.NamespacedName) {
	policies := []appsv1.PodManagementPolicyType{appsv1.OrderedReadyPodManagement, appsv1.ParallelPodManagement}
	for _, policy := range policies {
		statefulsetmetrics.MaxUnavailable.DeleteLabelValues(name.Namespace, name.Name, string(policy))
		statefulsetmetrics.UnavailableReplicas.DeleteLabelValues(name.Namespace, name.Name, string(policy))
	}
}

func newCronJob(r *Replica, c *client) (runFunc, error) {
	batch := r.factory.Batch().V1()
	controller, err := cronjob.NewControllerV2(r.working, batch.Jobs(), batch.CronJobs(), c)
	if err != nil {
		return nil, err
	}
	guard(r, c, "cronjob", batch.CronJobs().Informer(), controller.Queue(), coordinator.NamedItems[string]())
	return controller.Run, nil
}

func newJob(r *Replica, c *client) (runFunc, error) {
	workloadInformer, podGroupInformer, err := r.scheduling(features.WorkloadWithJob)
	if err != nil {
		return nil, err
	}
	podInformer, jobInformer := r.factory.Core().V1().Pods(), r.factory.Batch().V1().Jobs()
	controller, err := job.NewController(r.working, c, podInformer, jobInformer, workloadInformer, podGroupInformer)
	if err != nil {
		return nil, err
	}
	queue, orphans := controller.Queues()
	guard(r, c, "job", jobInformer.Informer(), queue, forgetting(func(name types.NamespacedName) {
		var uid types.UID // That of a deleted Job has been forgotten already.
		if cached, err := jobInformer.Lister().Jobs(name.Namespace).Get(name.Name); err == nil {
			uid = cached.UID
		}
		if err := controller.Forget(klog.FromContext(r.working), name, uid); err != nil {
			utilruntime.HandleErrorWithContext(r.working, err, "Cannot forget a Job that has left", "job", name)
		}
	}))
	// A gain looks at every pod that has the finalizer, since its Job may have ended under the last owner.
	guard(r, c, "job-orphans", podInformer.Informer(), orphans, coordinator.QueueOptions[job.OrphanKey]{
		NameOf: nameOfOrphans, ItemOf: orphansOfName,
		Wanted: func(pod metav1.Object) bool {
			return slices.Contains(pod.GetFinalizers(), batchv1.JobTrackingFinalizer)
		},
	})
	return controller.Run, nil
}

// selectorPrefix marks a request for all the pods that match a selector. No pod's name has a colon.
const selectorPrefix = "selector:"

func nameOfOrphans(key job.OrphanKey) cache.ObjectName {
	kind, namespace, value := key.Fields()
	if *kind == job.OrphanPodKeyKindSelector {
		return cache.NewObjectName(*namespace, selectorPrefix+*value)
	}
	return cache.NewObjectName(*namespace, *value)
}

func orphansOfName(name cache.ObjectName) (key job.OrphanKey) {
	kind, namespace, value := key.Fields()
	*kind, *namespace, *value = job.OrphanPodKeyKindName, name.Namespace, name.Name
	if selector, found := strings.CutPrefix(name.Name, selectorPrefix); found {
		*kind, *value = job.OrphanPodKeyKindSelector, selector
	}
	return key
}
