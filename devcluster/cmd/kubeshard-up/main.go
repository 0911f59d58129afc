// Command kubeshard-up runs a local Kubernetes control plane with sharding on.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/version"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := newCommand().ExecuteContext(ctx)
	interrupted := ctx.Err() != nil
	stop()
	switch {
	case err != nil && interrupted:
		fmt.Fprintln(os.Stderr, "\nkubeshard-up: interrupted")
		os.Exit(130)
	case err != nil:
		fmt.Fprintln(os.Stderr, "kubeshard-up:", err)
		os.Exit(1)
	}
}

// serverChoice holds the flags that choose the API server.
type serverChoice struct {
	binary string
	stock  bool
}

func (s serverChoice) options(port int, flags []string) (options controlplane.ServerOptions, err error) {
	options = controlplane.ServerOptions{Binary: s.binary, Port: port, Flags: flags}
	switch {
	case s.stock:
		options.Binary, err = controlplane.Sibling("kube-apiserver-stock")
	case s.binary == "":
		options.Binary, err = controlplane.Sibling("kube-apiserver")
	}
	return options, err
}

func onlyAfterDash(cmd *cobra.Command, args []string) error {
	if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
		return fmt.Errorf("unexpected argument %q; flags for kube-apiserver go after --", args[0])
	}
	return nil
}

func newCommand() *cobra.Command {
	var choice serverChoice
	var dir string
	var port int
	var manifests manifestChoice
	cmd := &cobra.Command{
		Use:   "kubeshard-up [flags] [-- kube-apiserver flags]",
		Short: "Run a local Kubernetes control plane with sharding on",
		Long: `Run etcd and kube-apiserver on loopback, with TLS and RBAC, until Ctrl-C.
There are no nodes and no controller manager: objects are stored, and nothing acts on them.`,
		Example: `  # Start, keeping the data in ./.kubeshard
  kubeshard-up

  # Start with your CRDs and objects
  kubeshard-up --apply config/crd --apply samples.yaml

  # Start with a chart
  helm template ./chart | kubeshard-up --apply -

  # Scan instead of using the index
  kubeshard-up -- --feature-gates=ShardedWatchCacheIndex=false`,
		Args:          onlyAfterDash,
		Version:       version.Release,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE: func(cmd *cobra.Command, flags []string) error {
			options, err := choice.options(port, flags)
			if err != nil {
				return err
			}
			return up(cmd, dir, manifests, options)
		},
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		return fmt.Errorf("%w; see --help (flags for kube-apiserver go after --)", err)
	})
	cmd.PersistentFlags().StringVar(&choice.binary, "apiserver", "",
		"the kube-apiserver to run (default: the one beside this program)")
	cmd.PersistentFlags().BoolVar(&choice.stock, "stock", false,
		"run the unpatched kube-apiserver-stock beside this program")
	cmd.MarkFlagsMutuallyExclusive("apiserver", "stock")
	cmd.Flags().StringVar(&dir, "data-dir", ".kubeshard", "the directory for etcd's data, keys, logs and the kubeconfig")
	cmd.Flags().IntVar(&port, "port", 6443, "the API server's port; 0 picks a free one")
	manifests.addFlags(cmd.Flags())
	cmd.AddCommand(newDemoCommand(&choice))
	return cmd
}

func up(cmd *cobra.Command, dir string, manifests manifestChoice, options controlplane.ServerOptions) error {
	ctx, began := cmd.Context(), time.Now()
	objects, err := manifests.read()
	if err != nil {
		return fmt.Errorf("nothing was started or applied:\n%w", err)
	}
	cluster, err := controlplane.Start(ctx, controlplane.Options{Dir: dir})
	if err != nil {
		return err
	}
	defer cluster.Stop()
	server, err := startWith(ctx, cluster, options, objects)
	if err != nil {
		return err
	}
	if manifests.given() {
		fmt.Fprintf(cmd.OutOrStdout(), "Applied %d objects.\n", len(objects))
	}
	kubeconfig, err := server.WriteKubeconfig()
	if err != nil {
		return err
	}
	fmt.Fprintf(cmd.OutOrStdout(), "Ready at https://%s after %.1fs. Stop with Ctrl-C.\n\n  export KUBECONFIG=%s\n\n",
		server.Address(), time.Since(began).Seconds(), shellQuote(kubeconfig))
	select {
	case <-ctx.Done():
		fmt.Fprintln(cmd.OutOrStdout(), "Stopping")
		return nil
	case <-server.Done():
		return server.Failure()
	}
}

var shellSafe = regexp.MustCompile(`^[\w./-]+$`)

// shellQuote makes a path safe to paste into a shell.
func shellQuote(text string) string {
	if shellSafe.MatchString(text) {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}
