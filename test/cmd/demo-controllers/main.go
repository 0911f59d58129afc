// Command demo-controllers runs Kubernetes' workload controllers as three replicas on a throwaway
// control plane, replaces one while they work, and verifies the result.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/test/internal/workload"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

const namespaces, rounds = 60, 3

type demo struct {
	bin, kubeconfig string
	client          kubernetes.Interface
	fleet           *bundles.Fleet
}

func main() {
	root := flag.String("root", "..", "the root of the repository")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *root)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo-controllers:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, root string) error {
	dir, err := os.MkdirTemp("", "kubeshard-demo")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	fmt.Println("Starting etcd, kube-apiserver, and kube-controller-manager without its five workload controllers")
	cluster, err := controlplane.Start(ctx, controlplane.Options{Dir: dir, Disposable: true})
	if err != nil {
		return err
	}
	defer cluster.Stop()
	d := &demo{bin: filepath.Join(root, "_output", "bin")}
	server, err := cluster.StartServer(ctx, controlplane.ServerOptions{Binary: filepath.Join(d.bin, "kube-apiserver")})
	if err != nil {
		return err
	}
	d.client, err = workload.Client(server.Config())
	if err != nil {
		return err
	}
	d.kubeconfig, err = server.WriteKubeconfig()
	if err != nil {
		return err
	}
	if err := workloads.Install(ctx, server.Config(), root); err != nil {
		return err
	}
	stock, err := workloads.StartStock(filepath.Join(d.bin, workloads.Stock), d.kubeconfig, workloads.AllButTheFive)
	if err != nil {
		return err
	}
	defer stock.Kill()
	d.fleet = &bundles.Fleet{
		As: workloads.Account, Server: server, Dir: dir,
		Binary: filepath.Join(d.bin, workloads.Sharded), Args: []string{"--secure-port=0", "--skip-first-wait"},
	}
	defer d.fleet.Kill()
	ctx, stopWatching := context.WithCancel(ctx)
	defer stopWatching()
	go workloads.RunKubelet(ctx, d.client)
	return d.show(ctx)
}

func (d *demo) show(ctx context.Context) error {
	audit := workloads.NewAudit()
	if err := errors.Join(audit.Watch(ctx, d.client), d.grow(ctx, 3), d.status(ctx)); err != nil {
		return err
	}
	fmt.Printf("\n%d namespaces roll out, scale and run Jobs, while replica-1 is replaced. "+
		"A stand-in for the kubelet marks pods ready.\n", namespaces)
	script := workloads.NewScript(d.client, namespaces, 1)
	for round := range rounds {
		group, ctx := errgroup.WithContext(ctx)
		group.Go(func() error { return script.Round(ctx) })
		if round == 1 {
			group.Go(func() error {
				d.fleet.Remove(d.fleet.Running[0]).Stop()
				return d.grow(ctx, 1)
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
		fmt.Printf("round %d of %d: every workload has come to rest\n", round+1, rounds)
	}
	// With no stock run to compare with, the peaks of ReplicaSets are not judged.
	if err := errors.Join(d.status(ctx), audit.Check(audit)); err != nil {
		return err
	}
	seen := audit.Seen()
	fmt.Printf("\nVerified: %d completions of Jobs ran once each, and %d StatefulSets kept their order.\n",
		seen.Completions, seen.StatefulSets)
	return nil
}

// grow adds replicas, and waits until all have even shares.
func (d *demo) grow(ctx context.Context, n int) error {
	if err := d.fleet.Grow(n); err != nil {
		return err
	}
	return workloads.Persist(ctx, func() error {
		_, err := workloads.Account.Shares(ctx, d.client, d.fleet.Identities())
		return errors.Join(err, d.fleet.Crashed())
	})
}

func (d *demo) status(ctx context.Context) error {
	fmt.Println("\n$ kubectl shard status -n kube-system")
	cmd := exec.CommandContext(ctx, filepath.Join(d.bin, "kubectl-shard"),
		"status", "-n", workloads.Account.LeaseNamespace, "--kubeconfig", d.kubeconfig)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}
