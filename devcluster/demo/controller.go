package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"time"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
)

func scaleController(ctx context.Context, out io.Writer, server *controlplane.Server, options Options) error {
	const copies = 2
	client, clientErr := newClient(server.Config())
	objects, objectsErr := bundles.Client(server.Config())
	if err := errors.Join(clientErr, objectsErr, bundles.Install(ctx, server.Config())); err != nil {
		return err
	}
	fleet := &bundles.Fleet{
		Binary: options.Controller, Args: []string{"--lease-duration=3s"}, Dir: options.Dir, Server: server,
	}
	defer fleet.Kill()
	end := func(signal syscall.Signal) error {
		fleet.Remove(fleet.Running[0]).Signal(signal)
		return nil
	}
	if err := bundles.Create(ctx, objects, namespace, options.Bundles, copies); err != nil {
		return err
	}
	for message, step := range []struct {
		name string
		do   func() error
	}{
		{"1 replica", func() error { return fleet.Grow(1) }},
		{"scale to 4", func() error { return fleet.Grow(3) }},
		{"scale to 3", func() error { return end(syscall.SIGTERM) }},
		{"kill one", func() error { return end(syscall.SIGKILL) }},
	} {
		began := time.Now()
		if err := errors.Join(step.do(), writeEach(ctx, options.Bundles, func(ctx context.Context, i int) error {
			_, err := bundles.SetMessage(ctx, objects.Namespace(namespace), i, message)
			return err
		})); err != nil {
			return err
		}
		var shares map[string]float64
		if err := eventually(ctx, time.Minute, func() (err error) {
			shares, err = bundles.Shares(ctx, client, fleet.Identities())
			if err != nil {
				return errors.Join(err, fleet.Crashed())
			}
			return bundles.Converged(ctx, client, namespace, options.Bundles)
		}); err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
		var parts []string
		for _, identity := range fleet.Identities() {
			parts = append(parts, fmt.Sprintf("%s %.0f%%", identity, 100*shares[identity]))
		}
		fmt.Fprintf(out, "%-11s %4.1fs  %s\n", step.name, time.Since(began).Seconds(), strings.Join(parts, ", "))
	}
	fmt.Fprintf(out,
		"Verified after each step: every range had one owner, and all %d ConfigMaps had their Bundle's new message.\n",
		copies*options.Bundles)
	return nil
}
