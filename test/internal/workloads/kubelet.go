package workloads

import (
	"context"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

// RunKubelet stands in for the scheduler and the kubelets until ctx ends. It marks each new pod as ready, or as
// succeeded if it is a Job's. The pods are on no node, so the server deletes them without a grace period.
func RunKubelet(ctx context.Context, client kubernetes.Interface) {
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedItemBasedRateLimiter[string]())
	pending := coreinformers.NewFilteredPodInformer(client, metav1.NamespaceAll, 0, nil,
		func(options *metav1.ListOptions) {
			options.FieldSelector = "status.phase=Pending"
		})
	enqueue := func(obj any) { queue.Add(cache.MetaObjectToName(obj.(*corev1.Pod)).String()) }
	// That fails only once the informer has stopped.
	_, _ = pending.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: enqueue, UpdateFunc: func(_, obj any) { enqueue(obj) },
	})
	var workers sync.WaitGroup
	for range 8 {
		workers.Go(func() {
			for key, shutdown := queue.Get(); !shutdown; key, shutdown = queue.Get() {
				if pod, found, _ := pending.GetStore().GetByKey(key); found && start(ctx, client, pod.(*corev1.Pod)) != nil {
					queue.AddRateLimited(key)
				} else {
					queue.Forget(key)
				}
				queue.Done(key)
			}
		})
	}
	pending.RunWithContext(ctx)
	queue.ShutDown()
	workers.Wait()
}

func start(ctx context.Context, client kubernetes.Interface, pod *corev1.Pod) error {
	pod = pod.DeepCopy()
	pod.Status.StartTime = new(metav1.Now()) // The autoscaler takes a pod without one for unready.
	if pod.Spec.RestartPolicy == corev1.RestartPolicyNever {
		pod.Status.Phase = corev1.PodSucceeded
	} else {
		pod.Status.Phase = corev1.PodRunning
		pod.Status.Conditions = []corev1.PodCondition{
			{Type: corev1.PodReady, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()},
		}
	}
	_, err := client.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, pod, metav1.UpdateOptions{})
	return err
}
