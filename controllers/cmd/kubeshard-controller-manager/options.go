package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	serveroptions "k8s.io/apiserver/pkg/server/options"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/component-base/version/verflag"

	"github.com/kubeshard/kubeshard/controllers/internal/workloads"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// workerFlags are kube-controller-manager's.
var workerFlags = map[workloads.Controller]string{
	workloads.Deployment:  "concurrent-deployment-syncs",
	workloads.ReplicaSet:  "concurrent-replicaset-syncs",
	workloads.StatefulSet: "concurrent-statefulset-syncs",
	workloads.Job:         "concurrent-job-syncs",
	workloads.CronJob:     "concurrent-cron-job-syncs",
}

type options struct {
	kubeconfig, contentType, hash string
	qps                           float32
	burst                         int
	workers                       map[workloads.Controller]*int
	balance, profiling            bool

	serving        *serveroptions.SecureServingOptions
	authentication *serveroptions.DelegatingAuthenticationOptions
	authorization  *serveroptions.DelegatingAuthorizationOptions

	replica workloads.Options
	// config is set by complete.
	config *rest.Config
}

func newOptions(flags *pflag.FlagSet) *options {
	o := &options{
		workers:        map[workloads.Controller]*int{},
		serving:        serveroptions.NewSecureServingOptions(),
		authentication: serveroptions.NewDelegatingAuthenticationOptions(),
		authorization:  serveroptions.NewDelegatingAuthorizationOptions(),
	}
	flags.StringVar(&o.kubeconfig, "kubeconfig", "", "The cluster and the credentials. In a pod, leave it empty.")
	flags.Float32Var(&o.qps, "kube-api-qps", 20,
		"Requests a second, for each controller of each replica. A negative value means no limit.")
	flags.IntVar(&o.burst, "kube-api-burst", 30, "Requests that may exceed that rate at once.")
	flags.StringVar(&o.contentType, "kube-api-content-type", runtime.ContentTypeProtobuf, "The encoding of requests.")
	flags.DurationVar(&o.replica.Resync, "min-resync-period", 12*time.Hour, "How often everything is synced again.")
	for name, flag := range workerFlags {
		o.workers[name] = flags.Int(flag, 5, fmt.Sprintf("Workers of the %s controller, in each replica.", name))
	}

	group := &o.replica.Group
	flags.StringVar(&group.Namespace, "namespace", metav1.NamespaceSystem, "The namespace of the group's Leases.")
	flags.StringVar(&group.Group, "group", "workloads", "The name of the group.")
	flags.StringVar(&group.Identity, "identity", "", "This replica's name. The default is the host name.")
	flags.StringVar(&o.hash, "hash", string(shard.XXH64),
		"xxh64, or fnv1a with --balance, which a server without the patches can filter by.")
	flags.BoolVar(&o.balance, "balance", false, "Divide the namespaces by load, and not by hash.")
	flags.DurationVar(&group.Timings.LeaseDuration, "lease-duration", 15*time.Second,
		"How long after a crash the others take over.")
	flags.BoolVar(&group.Timings.SkipFirstWait, "skip-first-wait", false,
		"Let a new group start at once. For tests and local runs.")

	o.serving.BindAddress, o.serving.BindPort = net.IPv4(127, 0, 0, 1), 10267
	o.serving.ServerCert.CertDirectory = "" // A self-signed certificate stays in memory.
	o.serving.AddFlags(flags)
	o.authentication.AddFlags(flags)
	o.authorization.AddFlags(flags)
	flags.BoolVar(&o.profiling, "profiling", true, "Serve /debug/pprof.")
	// kube-controller-manager has these too.
	utilruntime.Must(logsapi.AddFeatureGates(utilfeature.DefaultMutableFeatureGate))
	utilfeature.DefaultMutableFeatureGate.AddFlag(flags)
	verflag.AddFlags(flags)
	return o
}

func (o *options) complete() (err error) {
	problems := o.serving.Validate()
	o.replica.Workers = map[workloads.Controller]int{}
	for name, workers := range o.workers {
		if *workers < 1 {
			problems = append(problems, fmt.Errorf("--%s must be at least 1", workerFlags[name]))
		}
		o.replica.Workers[name] = *workers
	}
	if o.qps == 0 || o.qps > 0 && o.burst < 1 {
		problems = append(problems, errors.New("--kube-api-qps must not be 0, and --kube-api-burst must be at least 1"))
	}
	if err := errors.Join(problems...); err != nil {
		return err
	}

	group := &o.replica.Group
	group.Hash = shard.Hash(o.hash)
	group.Timings.RenewDeadline = group.Timings.LeaseDuration * 2 / 3
	group.Timings.RenewPeriod = group.Timings.RenewDeadline / 5
	if o.balance {
		group.Balancing = &coordinator.Balancing{}
	}
	o.authentication.RemoteKubeConfigFile = cmp.Or(o.authentication.RemoteKubeConfigFile, o.kubeconfig)
	o.authorization.RemoteKubeConfigFile = cmp.Or(o.authorization.RemoteKubeConfigFile, o.kubeconfig)
	if o.kubeconfig == "" {
		o.config, err = rest.InClusterConfig()
	} else {
		o.config, err = clientcmd.BuildConfigFromFlags("", o.kubeconfig)
	}
	if err != nil {
		return fmt.Errorf("--kubeconfig must name a cluster, unless this is a pod: %w", err)
	}
	o.config.QPS, o.config.Burst, o.config.ContentType = o.qps, o.burst, o.contentType
	o.config.DisableCompression = true // as in kube-controller-manager, which runs beside the server
	return nil
}
