package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/devcluster/demo"
)

func newDemoCommand(choice *serverChoice) *cobra.Command {
	var sizes demo.Options
	cmd := &cobra.Command{
		Use:   "demo [flags] [-- kube-apiserver flags]",
		Short: "Show sharding on a throwaway control plane, and verify the result",
		Args:  onlyAfterDash,
		RunE: func(cmd *cobra.Command, flags []string) error {
			if min(sizes.Pods, sizes.Shards, sizes.Bundles) < 1 {
				return errors.New("--pods, --shards and --bundles must be at least 1")
			}
			options, err := choice.options(0, flags)
			if err != nil {
				return err
			}
			sizes.Controller, err = controlplane.Sibling("example-controller")
			if err != nil {
				return err
			}
			sizes.Dir, err = os.MkdirTemp("", "kubeshard-demo")
			if err != nil {
				return err
			}
			defer os.RemoveAll(sizes.Dir)
			klog.SetLogger(logr.Discard()) // Each informer would log its mode.
			fmt.Fprintln(cmd.OutOrStdout(), "Starting etcd and kube-apiserver")
			cluster, err := controlplane.Start(cmd.Context(), controlplane.Options{Dir: sizes.Dir, Disposable: true})
			if err != nil {
				return err
			}
			defer cluster.Stop()
			server, err := cluster.StartServer(cmd.Context(), options)
			if err != nil {
				return err
			}
			return demo.Run(cmd.Context(), cmd.OutOrStdout(), server, sizes)
		},
	}
	cmd.Flags().IntVar(&sizes.Pods, "pods", 10000, "the number of pods")
	cmd.Flags().IntVar(&sizes.Shards, "shards", 16, "the number of clients that share them")
	cmd.Flags().IntVar(&sizes.Bundles, "bundles", 200, "the number of objects for the example controller")
	return cmd
}
