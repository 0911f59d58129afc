// Command kind builds our images and runs a kind cluster on them. The programs must be in _output/images/bin.
// kind.mk runs it from the root of the repository.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
)

const usage = `usage: kind COMMAND

  programs NAME PROGRAM...  build kubeshard/NAME:dev, which runs the first of the programs
  node BASE NAME...         build kubeshard/node:dev, which loads the named images when it boots
  debian                    fetch the offline node's base system
  offline VERSION           build kubeshard/offline-node:dev, for that version of Kubernetes
  create FLAG...            run "kind create cluster" on kubeshard/node:dev
  e2e KUBECONFIG FLAG...    run the end-to-end suite`

func main() {
	if err := run(context.Background(), os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "kind:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) == 0 {
		return errors.New(usage)
	}
	switch name, args := args[0], args[1:]; {
	case name == "programs" && len(args) >= 2:
		return programsImage(ctx, args[0], args[1:])
	case name == "node" && len(args) >= 2:
		return nodeImage(ctx, args[0], args[1:])
	case name == "debian":
		return fetchDebian(ctx)
	case name == "offline" && len(args) == 1:
		return offlineImage(ctx, args[0])
	case name == "create":
		return createCluster(ctx, args)
	case name == "e2e" && len(args) >= 1:
		return testCluster(ctx, args[0], args[1:])
	default:
		return errors.New(usage)
	}
}

// command returns a command that prints where this program does.
func command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd
}
