// Command replica is a sharded controller that records all it does, for the robustness
// tests and the benchmarks. Each generation of a Bundle gets one new ConfigMap, made by a
// plain create, so a cache that is behind the previous owner shows in the record.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/kubeshard/kubeshard/examples/controller/api"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	"github.com/kubeshard/kubeshard/test/internal/history"
)

var (
	identity      = flag.String("identity", "", "this replica's name")
	namespace     = flag.String("namespace", "", "the namespace of the Leases")
	historyFile   = flag.String("history", "", "the file to append to")
	leaseDuration = flag.Duration("lease-duration", 15*time.Second, "the other timings scale with it")
	workTime      = flag.Duration("work", 0, "how long each reconcile lingers")
	dependency    = flag.String("depend-on", "", "a Bundle that every reconcile reads too")
	balance       = flag.Bool("balance", false, "balance by load")
	weight        = flag.Float64("weight", 1, "this replica's weight, with -balance")
	pin           = flag.String("pin", "", "the keys to pin to the one pool, with commas between them")
	inPool        = flag.Bool("in-pool", false, "be in that pool")
	plain         = flag.Bool("plain", false, "run on a plain manager, as the control")
	childless     = flag.Bool("childless", false, "make no ConfigMaps")
	noDrain       = flag.Bool("break-drain", false, "a bug on purpose: let work go on after Reconcile has returned")
)

func main() {
	flag.Parse()
	ctrl.SetLogger(klog.Background())
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "replica:", err)
		os.Exit(1)
	}
}

func run() error {
	log, err := history.Open(*historyFile)
	config, configErr := ctrl.GetConfig()
	if err := errors.Join(err, configErr, api.AddToScheme(scheme.Scheme)); err != nil {
		return err
	}
	r := &reconciler{log: log}
	go r.reportHeap()
	mgr, err := newManager(config, ctrl.Options{Metrics: metricsserver.Options{BindAddress: "0"}}, sharded.Options{
		Group: "bundles", Namespace: *namespace, Identity: *identity,
		For: []client.Object{&api.Bundle{}}, Owns: []client.Object{&corev1.ConfigMap{}},
		Balancing: balancing(),
		Timings: coordinator.Timings{
			LeaseDuration: *leaseDuration,
			RenewDeadline: *leaseDuration * 2 / 3,
			RenewPeriod:   *leaseDuration * 2 / 15,
		},
		OnRelease: func(obj client.Object) { r.record(history.Event{Kind: history.Released, Object: obj.GetName()}) },
	})
	if err != nil {
		return err
	}
	r.Client = mgr.GetClient()
	noteDeletes := predicate.Funcs{DeleteFunc: func(e event.DeleteEvent) bool {
		r.record(history.Event{Kind: history.Missing, Object: e.Object.GetName()})
		return true
	}}
	if err := sharded.NewControllerManagedBy(mgr).For(&api.Bundle{}, builder.WithPredicates(noteDeletes)).
		Owns(&corev1.ConfigMap{}).
		WithOptions(controller.Options{MaxConcurrentReconciles: 8}).Complete(r); err != nil {
		return err
	}
	return mgr.Start(ctrl.SetupSignalHandler())
}

func newManager(config *rest.Config, options ctrl.Options, sharding sharded.Options) (ctrl.Manager, error) {
	if *plain {
		return ctrl.NewManager(config, options)
	}
	return sharded.NewManager(config, options, sharding)
}

func balancing() *coordinator.Balancing {
	if !*balance {
		return nil
	}
	b := &coordinator.Balancing{Weight: *weight, Pins: []coordinator.Pin{{Pool: "pool", Keys: strings.Split(*pin, ",")}}}
	if *inPool {
		b.Pool = "pool"
	}
	return b
}

type reconciler struct {
	client.Client
	log        *history.Log
	reconciles atomic.Int64
}

func (r *reconciler) record(e history.Event) {
	e.Replica = *identity
	r.log.Record(e)
}

func (r *reconciler) reportHeap() {
	asked := make(chan os.Signal, 1)
	signal.Notify(asked, syscall.SIGUSR1)
	for range asked {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&stats)
		r.record(history.Event{Kind: history.Heap, Bytes: stats.HeapAlloc})
	}
}

func (r *reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	e := history.Event{Object: request.Name, Reconcile: r.reconciles.Add(1)}
	e.Token, _ = coordinator.Token(ctx)
	note := func(kind history.Kind) {
		e.Kind = kind
		r.record(e)
	}
	note(history.Started)
	var bundle api.Bundle
	err := r.Get(ctx, request.NamespacedName, &bundle)
	if apierrors.IsNotFound(err) {
		note(history.Missing)
	} else if err == nil && !*childless {
		e.Child = fmt.Sprint(bundle.Name, "-", bundle.Generation)
		err = r.ensureChild(ctx, &bundle, e.Child, note)
		if err == nil {
			e.Generation = bundle.Generation
		}
	}
	if *dependency != "" && apierrors.IsNotFound(r.Get(ctx,
		client.ObjectKey{Namespace: request.Namespace, Name: *dependency}, &api.Bundle{})) {
		r.record(history.Event{Kind: history.Missing, Object: *dependency})
	}
	finish := func(ctx context.Context, linger time.Duration) {
		select {
		case <-time.After(linger):
		case <-ctx.Done():
		}
		e.Time = time.Now() // before the context is read, in case of a pause between the two
		e.Cancelled = ctx.Err() != nil
		note(history.Ended)
	}
	if *noDrain {
		go finish(context.Background(), 2*time.Second)
	} else {
		finish(ctx, *workTime)
	}
	return ctrl.Result{}, client.IgnoreNotFound(err)
}

func (r *reconciler) ensureChild(ctx context.Context, bundle *api.Bundle, name string, note func(history.Kind)) error {
	child := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: bundle.Namespace, Name: name}}
	if err := r.Get(sharded.OwnChildren(ctx), client.ObjectKeyFromObject(child), child); !apierrors.IsNotFound(err) {
		return err
	}
	if err := ctrl.SetControllerReference(bundle, child, r.Scheme()); err != nil {
		return err
	}
	note(history.Creating)
	err := r.Create(ctx, child)
	if err == nil {
		note(history.Created)
	}
	return client.IgnoreAlreadyExists(err)
}
