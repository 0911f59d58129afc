package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

func createCluster(ctx context.Context, flags []string) error {
	args := append([]string{"create", "cluster", "--image", tag("node"), "--wait", "3m"}, flags...)
	create := command(ctx, "_output/tools/kind", args...)
	if lacksCapability(ctx) {
		fmt.Println("This host lacks a capability that --privileged asks for.",
			"Starting the node without CAP_SYS_RESOURCE.")
		wrapper, err := filepath.Abs("hack/kind/no-sys-resource")
		if err != nil {
			return err
		}
		create.Env = append(os.Environ(), "PATH="+wrapper+":"+os.Getenv("PATH"))
	}
	return create.Run()
}

// lacksCapability reports whether Docker fails to start a privileged container for want of a capability.
// Any other failure is left for kind to report.
func lacksCapability(ctx context.Context) bool {
	probe := exec.CommandContext(ctx, "docker", "run", "--rm", "--privileged", "--entrypoint", "true", tag("node"))
	output, _ := probe.CombinedOutput()
	return bytes.Contains(output, []byte("unable to apply caps"))
}

func testCluster(ctx context.Context, kubeconfig string, flags []string) error {
	if kubeconfig == "" {
		return errors.New("KUBECONFIG is empty; name a file")
	}
	kubeconfig, err := filepath.Abs(kubeconfig)
	if err != nil {
		return err
	}
	args := []string{
		"test", "-C", "test", "-tags", "e2e", "-vet=off", "-count=1", "-timeout", "20m", "-v", "./e2e",
		"-kubeconfig", kubeconfig,
	}
	return command(ctx, "go", append(args, flags...)...).Run()
}
