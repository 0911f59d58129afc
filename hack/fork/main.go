// Command fork maintains the patched Kubernetes tree. It turns staging/ into a
// git checkout under _output/, and edits in that checkout back into staging/.
// The Makefile runs it from the root of the repository.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
)

const usage = `usage: fork MINOR COMMAND, where MINOR is a directory of staging/, such as v1.37

  assemble              bring the tree in _output up to date with staging/
  reset                 the same, discarding edits in the tree
  refresh [-patch TEXT] save the tree's edits to staging/
  export DIR            write a series for git am in a Kubernetes checkout
  steps [PACKAGE...]    compile what each exported patch changes, and these packages, at that patch
  rebase VERSION        move to another release; with "", go on after a conflict
  stock                 lay out unpatched upstream in _output
  generate              run upstream's code generators in the tree, and refresh
  verify                fail unless the series and generated code are up to date
  packages KIND         print the Go packages with files of ours (own), tests of ours (tested), or edits (patched)
  ldflags SUFFIX COMMIT print the linker flags that stamp a program's version
  version               print the pinned Kubernetes version`

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "fork:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) < 2 {
		return errors.New(usage)
	}
	root, err := os.Getwd()
	if err != nil {
		return err
	}
	f := newFork(root, args[0], downloadUpstream, os.Stderr)
	switch command, args := args[1], args[2:]; {
	case command == "refresh":
		flags := flag.NewFlagSet(command, flag.ExitOnError)
		patch := flags.String("patch", "", "put edits of upstream's files into the patch whose file name holds this text")
		if err := flags.Parse(args); err != nil {
			return err
		}
		return f.refresh(ctx, *patch)
	case command == "export" && len(args) == 1:
		return f.export(ctx, args[0])
	case command == "steps":
		return f.buildSteps(ctx, args)
	case command == "rebase" && len(args) == 1:
		if err := requireProtoc(); err != nil {
			return err
		}
		return f.rebase(ctx, args[0], downloadPin, f.runGenerators)
	case command == "packages" && len(args) == 1:
		packages, err := f.packages(ctx, args[0])
		for _, p := range packages {
			fmt.Println(p)
		}
		return err
	case command == "ldflags" && len(args) == 2:
		version, err := pinnedVersion(ctx, f.staging)
		fmt.Println(linkerFlags(version, args[0], args[1]))
		return err
	case len(args) > 0:
		return errors.New(usage)
	case command == "assemble":
		return f.assemble(ctx, keepEdits)
	case command == "stock":
		return f.stock(ctx)
	case command == "reset":
		return f.assemble(ctx, discardEdits)
	case command == "generate":
		return f.generate(ctx)
	case command == "verify":
		return f.verify(ctx)
	case command == "version":
		version, err := pinnedVersion(ctx, f.staging)
		fmt.Println(version)
		return err
	default:
		return errors.New(usage)
	}
}
