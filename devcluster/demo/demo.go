// Package demo shows sharding on a real API server, and verifies what it shows.
package demo

import (
	"context"
	"fmt"
	"io"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
)

// Options sizes the demo.
type Options struct {
	Pods, Shards, Bundles int
	// Controller is the path of example-controller, and Dir a directory for its files.
	Controller, Dir string
}

// Run needs a server with no pods and no Bundles.
func Run(ctx context.Context, out io.Writer, server *controlplane.Server, options Options) error {
	fmt.Fprintf(out, "\n1. %d informers share %d pods, and one more joins while the pods change.\n",
		options.Shards, options.Pods)
	if err := shareInformers(ctx, out, server, options); err != nil {
		return err
	}
	fmt.Fprintf(out, "\n2. The example controller scales while its %d Bundles change.\n", options.Bundles)
	return scaleController(ctx, out, server, options)
}

// eventually returns nil once check does, or else its last error.
func eventually(ctx context.Context, timeout time.Duration, check func() error) (last error) {
	_ = wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, timeout, true, func(context.Context) (bool, error) {
		last = check()
		return last == nil, nil
	})
	return last
}
