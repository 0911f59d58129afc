// Package workloads runs Kubernetes' workload controllers on a local control plane, stock or sharded, and
// gives them work.
package workloads

import (
	"context"
	"os"
	"path/filepath"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
	"github.com/kubeshard/kubeshard/internal/devcluster/process"
)

// The programs, and two values for --controllers of the stock one.
const (
	Sharded, Stock = "kubeshard-controller-manager", "kube-controller-manager-stock"

	TheFive       = "deployment,replicaset,statefulset,job,cronjob"
	AllButTheFive = "*,-deployment,-replicaset,-statefulset,-job,-cronjob"
)

// Account matches the manifests.
var Account = bundles.Account{
	User:           "system:serviceaccount:kube-system:" + Sharded,
	LeaseNamespace: metav1.NamespaceSystem,
	Group:          "workloads",
}

// Manifest returns the path of one of the manifests.
func Manifest(root, name string) string { return filepath.Join(root, "controllers", "manifests", name) }

// Install applies the RBAC.
func Install(ctx context.Context, config *rest.Config, root string) error {
	objects, err := manifest.Read(Manifest(root, "rbac.yaml"))
	if err != nil {
		return err
	}
	return manifest.Apply(ctx, config, objects, manifest.Workers)
}

// StartStock runs kube-controller-manager with no port and no leader election, unless flags say otherwise.
// Its log is beside the kubeconfig.
func StartStock(binary, kubeconfig, controllers string, flags ...string) (*process.Process, error) {
	log, err := os.CreateTemp(filepath.Dir(kubeconfig), "kube-controller-manager-*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	return process.Start(binary, append([]string{
		"--kubeconfig", kubeconfig, "--controllers", controllers, "--secure-port=0", "--leader-elect=false",
	}, flags...), log.Name())
}
