package sharded_test

import (
	"context"
	"log"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/pkg/sharded"
)

// This program logs how many pods each ReplicaSet has. Run as many copies as you like, with
// a kubeconfig: they divide the namespaces, and each caches the ReplicaSets and the pods of its own.
func Example() {
	mgr, err := sharded.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{},
		sharded.Options{Group: "pod-counter", Namespace: "default"})
	if err != nil {
		log.Fatal(err)
	}
	count := reconcile.AsReconciler(mgr.GetClient(), podCounter{mgr.GetClient()})
	if err := sharded.NewControllerManagedBy(mgr).For(&appsv1.ReplicaSet{}).Owns(&corev1.Pod{}).
		Complete(count); err != nil {
		log.Fatal(err)
	}
	if err := mgr.Start(ctrl.SetupSignalHandler()); err != nil {
		log.Fatal(err)
	}
}

type podCounter struct{ client.Client }

func (c podCounter) Reconcile(ctx context.Context, set *appsv1.ReplicaSet) (ctrl.Result, error) {
	var pods corev1.PodList
	if err := c.List(ctx, &pods, client.InNamespace(set.Namespace),
		client.MatchingLabels(set.Spec.Template.Labels)); err != nil {
		return ctrl.Result{}, err
	}
	log.Printf("%s has %d pods", set.Name, len(pods.Items))
	return ctrl.Result{}, nil
}

// Guard shards a controller that is made without the builder.
func ExampleGuard() {
	mgr, err := sharded.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{},
		sharded.Options{Group: "pod-logger", Namespace: "default"})
	if err != nil {
		log.Fatal(err)
	}
	logName := reconcile.Func(func(_ context.Context, request ctrl.Request) (ctrl.Result, error) {
		log.Print(request)
		return ctrl.Result{}, nil
	})
	var options controller.Options
	options.Reconciler, err = sharded.Guard(mgr, logName, &options, sharded.GuardOptions[ctrl.Request]{For: &corev1.Pod{}})
	if err != nil {
		log.Fatal(err)
	}
	c, err := controller.New("pods", mgr, options)
	if err != nil {
		log.Fatal(err)
	}
	// Each event concerns only its own pod, so the replica needs no others.
	itself := sharded.WithinShard(&handler.TypedEnqueueRequestForObject[*corev1.Pod]{})
	if err := c.Watch(source.Kind(mgr.GetCache(), &corev1.Pod{}, itself)); err != nil {
		log.Fatal(err)
	}
	if err := mgr.Start(ctrl.SetupSignalHandler()); err != nil {
		log.Fatal(err)
	}
}
