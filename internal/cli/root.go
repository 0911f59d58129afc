// Package cli is kubectl-shard.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/kubeshard/kubeshard/pkg/informer"
)

// app is what all commands share.
type app struct {
	flags    *genericclioptions.ConfigFlags
	out, err *printer
}

// Run returns the exit status.
func Run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	klog.SetLogger(logr.Discard()) // Every failure is returned, and printed once.
	a := &app{flags: genericclioptions.NewConfigFlags(true).WithDiscoveryBurst(300).WithDiscoveryQPS(50), out: newPrinter(stdout), err: newPrinter(stderr)}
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
	}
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
	default:
		fmt.Fprintln(a.err, "error:", err)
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

// collection is a resource, in one namespace or in all.
type collection struct {
	*meta.RESTMapping
	namespace string
	config    *rest.Config
}

func (c collection) namespaced() bool { return c.Scope.Name() == meta.RESTScopeNameNamespace }

func (c collection) String() string {
	switch name := c.Resource.GroupResource().String(); {
	case !c.namespaced():
		return name
	case c.namespace == "":
		return name + " in all namespaces"
	default:
		return name + " in namespace " + c.namespace
	}
}

// listWatch reads whole objects, or only their metadata.
func (c collection) listWatch(wholeObjects bool) (cache.ListerWatcherWithContext, error) {
	if wholeObjects {
		client, err := dynamic.NewForConfig(c.config)
		if err != nil {
			return nil, err
		}
		return cache.ToListerWatcherWithContext(informer.From(client.Resource(c.Resource).Namespace(c.namespace)).ListWatch), nil
	}
	client, err := metadata.NewForConfig(c.config)
	if err != nil {
		return nil, err
	}
	return cache.ToListerWatcherWithContext(informer.From(client.Resource(c.Resource).Namespace(c.namespace)).ListWatch), nil
}

// resolve reads a resource as kubectl does: po, pod, pods, deployments.apps or deployments.v1.apps.
func (a *app) resolve(name string, allNamespaces bool) (c collection, err error) {
	mapper, err := a.flags.ToRESTMapper()
	if err != nil {
		return c, err
	}
	var gvk schema.GroupVersionKind
	withVersion, without := schema.ParseResourceArg(strings.ToLower(name))
	if withVersion != nil {
		gvk, _ = mapper.KindFor(*withVersion)
	}
	if gvk.Empty() {
		gvk, err = mapper.KindFor(without.WithVersion(""))
	}
	if meta.IsNoMatchError(err) {
		return c, fmt.Errorf("the server has no resource type %q", name)
	} else if err != nil {
		return c, err
	}
	if c.RESTMapping, err = mapper.RESTMapping(gvk.GroupKind(), gvk.Version); err != nil {
		return c, err
	}
	if c.namespace, err = a.namespace(allNamespaces || !c.namespaced()); err != nil {
		return c, err
	}
	c.config, err = a.flags.ToRESTConfig()
	return c, err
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
