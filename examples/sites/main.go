// Command sites is an operator of the usual shape, sharded with no list of types. It reads Secrets that it does not
// own, one of them for all namespaces, and has a cluster-scoped type and watches with map functions.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/kubeshard/kubeshard/examples/sites/api"
	"github.com/kubeshard/kubeshard/pkg/sharded"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "example-sites:", err)
		os.Exit(1)
	}
}

func run() error {
	options, managerOptions := sharded.Options{Group: "sites"}, ctrl.Options{Scheme: runtime.NewScheme()}
	flag.StringVar(&options.Namespace, "namespace", "", "the namespace of the group's Leases (default: the pod's)")
	flag.StringVar(&options.Identity, "identity", "", "this replica's name (default: the host name)")
	flag.BoolVar(&options.Timings.SkipFirstWait, "skip-first-wait", false,
		"let a new group start at once; for local runs only")
	plain := flag.Bool("plain", false, "run unsharded, on controller-runtime's own manager")
	flag.IntVar(&managerOptions.Controller.MaxConcurrentReconciles, "workers", 4, "the workers of each controller")
	deployTime := flag.Duration("deploy-time", 0, "how long it takes to deploy a Site that has changed")
	flag.StringVar(&managerOptions.Metrics.BindAddress, "metrics-address", "0",
		`the address of /metrics, which has no authentication; "0" turns it off`)
	flag.StringVar(&managerOptions.PprofBindAddress, "pprof-address", "0", "the same for /debug/pprof")
	klog.InitFlags(nil)
	flag.Parse()
	ctrl.SetLogger(klog.Background())

	config, err := ctrl.GetConfig()
	err = errors.Join(err, corev1.AddToScheme(managerOptions.Scheme), api.AddToScheme(managerOptions.Scheme))
	if err != nil {
		return err
	}
	var mgr manager.Manager
	if *plain {
		mgr, err = ctrl.NewManager(config, managerOptions)
	} else {
		mgr, err = sharded.NewManager(config, managerOptions, options)
	}
	if err != nil {
		return err
	}
	ctx := ctrl.SetupSignalHandler()
	if err := errors.Join(addSiteController(ctx, mgr, *deployTime), addAuthorityController(mgr)); err != nil {
		return err
	}
	return mgr.Start(ctx)
}
