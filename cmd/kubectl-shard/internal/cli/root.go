// Package cli is kubectl-shard.
package cli

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/internal/version"
)

// app is what all commands share.
type app struct {
	flags    *genericclioptions.ConfigFlags
	out, err *printer
	notes    sync.Map
}

// Run returns the exit status.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	a := &app{
		flags: genericclioptions.NewConfigFlags(true).WithDiscoveryBurst(300).WithDiscoveryQPS(50),
		out:   newPrinter(stdout),
		err:   newPrinter(stderr),
	}
	a.flags.WithWrapConfigFn(func(config *rest.Config) *rest.Config {
		config.QPS, config.Burst = 50, 300
		config.WarningHandler = rest.NewWarningWriter(a.err, rest.WarningWriterOptions{Deduplicate: true})
		return config
	})
	root := &cobra.Command{
		Use:           "kubectl-shard",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl shard"},
		Short:         "Plan and inspect the sharding of a cluster's objects",
		SilenceUsage:  true,
		SilenceErrors: true,
		Version:       version.Release,
		PersistentPreRun: func(*cobra.Command, []string) {
			if !klog.V(1).Enabled() {
				klog.SetLogger(logr.Discard()) // Every failure is returned, and printed once.
			}
		},
	}
	var logFlags flag.FlagSet
	klog.InitFlags(&logFlags)
	root.PersistentFlags().AddGoFlag(logFlags.Lookup("v"))
	a.flags.AddFlags(root.PersistentFlags())
	complete(root, "namespace", a.completeNamespaces)
	complete(root, "context", a.completeContexts)
	root.AddCommand(a.checkCommand(), a.getCommand(), a.planCommand(), a.statusCommand(), a.whichCommand())
	root.AddCommand(a.drainCommands()...)
	root.SetArgs(args)
	root.SetOut(a.out)
	root.SetErr(a.err)
	switch err := root.ExecuteContext(ctx); {
	case err == nil:
		return 0
	case errors.Is(ctx.Err(), context.Canceled):
		return 130
	case errors.Is(err, errUnhealthy):
		a.err.line(red, err.Error())
		return 2
	default:
		a.err.line(normal, "error: "+err.Error())
		return 1
	}
}

func (a *app) client() (*kubernetes.Clientset, error) {
	config, err := a.flags.ToRESTConfig()
	if err != nil {
		return nil, err
	}
	return kubernetes.NewForConfig(config)
}

func (a *app) namespace(all bool) (string, error) {
	if all {
		return "", nil
	}
	namespace, _, err := a.flags.ToRawKubeConfigLoader().Namespace()
	return namespace, err
}

// noteOnce prints a message unless it has been printed before.
func (a *app) noteOnce(message string) {
	if _, printed := a.notes.LoadOrStore(message, true); !printed {
		a.err.line(yellow, message)
	}
}

// needs is a cobra.PositionalArgs that names what is missing.
func needs(names ...string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != len(names) {
			return fmt.Errorf("expected %s; see `%s --help`", strings.Join(names, " "), cmd.CommandPath())
		}
		return nil
	}
}

// outputFlag adds -o, and checks it before the command runs.
func outputFlag(cmd *cobra.Command, format *string, formats ...string) {
	cmd.Flags().StringVarP(format, "output", "o", "", "output format: "+strings.Join(formats, ", "))
	complete(cmd, "output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp))
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if *format != "" && !slices.Contains(formats, *format) {
			return fmt.Errorf("unknown output format %q; use %s", *format, strings.Join(formats, ", "))
		}
		return nil
	}
}
