package main

import (
	"context"
	"errors"
	"slices"

	"github.com/spf13/pflag"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
)

// manifestChoice holds the flags that say what to apply.
type manifestChoice struct {
	paths, kustomizations []string
	namespace             string
}

func (m *manifestChoice) addFlags(flags *pflag.FlagSet) {
	flags.StringArrayVarP(&m.paths, "apply", "f", nil,
		"a manifest, a directory, a kustomization, a URL or - to apply at start; may be repeated")
	flags.StringArrayVarP(&m.kustomizations, "kustomize", "k", nil, "a kustomization to apply at start; may be repeated")
	flags.StringVarP(&m.namespace, "namespace", "n", "", "the namespace of the objects that are applied")
}

func (m *manifestChoice) given() bool { return len(m.paths)+len(m.kustomizations) > 0 }

func (m *manifestChoice) read() ([]manifest.Object, error) {
	objects, err := manifest.Read(m.paths...)
	for _, dir := range m.kustomizations {
		more, problem := manifest.Kustomize(dir)
		objects, err = append(objects, more...), errors.Join(err, problem)
	}
	manifest.InNamespace(objects, m.namespace)
	return objects, err
}

const admissionOff = "--disable-admission-plugins=" +
	"MutatingAdmissionWebhook,ValidatingAdmissionWebhook,MutatingAdmissionPolicy,ValidatingAdmissionPolicy"

// startWith starts a server that has the objects.
//
// At a first start, webhooks and policies are applied last, and so have no say in the other objects. At a
// later one they are there already, and a webhook's server cannot be running yet. So a server that ignores
// them does the applying then.
func startWith(
	ctx context.Context, cluster *controlplane.Cluster, options controlplane.ServerOptions, objects []manifest.Object,
) (*controlplane.Server, error) {
	bypass := !cluster.IsNew() && slices.ContainsFunc(objects, manifest.Object.Intercepts)
	first := options
	if bypass {
		first.Port, first.Flags = 0, append(slices.Clone(options.Flags), admissionOff)
	}
	server, err := cluster.StartServer(ctx, first)
	if err != nil || len(objects) == 0 {
		return server, err
	}
	if err := manifest.Apply(ctx, server.Config(), objects, manifest.Workers); err != nil || !bypass {
		return server, err
	}
	cluster.StopServers()
	return cluster.StartServer(ctx, options)
}
