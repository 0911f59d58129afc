// Command kubeshard-controller-manager runs Kubernetes' own workload controllers as any number of active replicas.
package main

import (
	"context"
	"errors"
	"net/http"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"
	_ "time/tzdata" // A CronJob may name a time zone, and the image has none.

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/component-base/cli"
	"k8s.io/component-base/metrics/legacyregistry"
	_ "k8s.io/component-base/metrics/prometheus/clientgo" // the metrics of clients and queues
	"k8s.io/component-base/version/verflag"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/controllers/internal/rival"
	"github.com/kubeshard/kubeshard/controllers/internal/workloads"
)

// unguarded is set by the linker, in a build that only a test uses.
var unguarded string

func main() {
	cmd := &cobra.Command{
		Use: "kubeshard-controller-manager",
		Long: `Runs Kubernetes' Deployment, ReplicaSet, StatefulSet, Job and CronJob controllers. The replicas
of this program divide the namespaces among themselves, and each caches only its own.

Switch those five off in kube-controller-manager:

  --controllers=*,-deployment,-replicaset,-statefulset,-job,-cronjob`,
		Args: cobra.NoArgs,
	}
	o := newOptions(cmd.Flags())
	cmd.RunE = func(*cobra.Command, []string) error {
		verflag.PrintAndExitIfRequested()
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		context.AfterFunc(ctx, stop) // A second signal ends the process at once.
		return run(ctx, o)
	}
	os.Exit(cli.Run(cmd))
}

func run(ctx context.Context, o *options) error {
	if err := o.complete(); err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(o.config)
	if err != nil {
		return err
	}
	var replica atomic.Pointer[workloads.Replica]
	if err := serve(o, func(request *http.Request) error {
		if r := replica.Load(); r != nil {
			return r.Ready(request)
		}
		return errors.New("kube-controller-manager may be running the same controllers; see the log")
	}); err != nil {
		return err
	}
	if rival.AwaitAbsence(ctx, client, 5*time.Second) != nil {
		return nil //nolint:nilerr // It was told to stop.
	}

	alarm := rival.NewAlarm(klog.FromContext(ctx), legacyregistry.Registerer())
	o.replica.Unguarded = unguarded != ""
	o.replica.Group.Metrics = legacyregistry.Registerer()
	o.replica.Transform = func(obj any) (any, error) {
		if accessor, ok := obj.(metav1.Object); ok {
			alarm.Observe(accessor)
			accessor.SetManagedFields(nil) // No controller reads them.
		}
		return obj, nil
	}
	r, err := workloads.New(ctx, o.config, o.replica)
	if err != nil {
		return err
	}
	replica.Store(r)
	return r.Run(ctx)
}
