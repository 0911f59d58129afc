package main

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
)

const (
	// images holds a build context for each image, under the image's name.
	images = "_output/images"
	debian = images + "/debian.tar"
)

func tag(name string) string { return "kubeshard/" + name + ":dev" }

func programsImage(ctx context.Context, name string, programs []string) error {
	dir := filepath.Join(images, name)
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	if err := addPrograms(dir, programs); err != nil {
		return err
	}
	if err := os.Symlink("usr/local/bin/"+programs[0], filepath.Join(dir, "entrypoint")); err != nil {
		return err
	}
	// The programs may run as any user, whatever the umask was here.
	if err := command(ctx, "chmod", "-R", "a+rX", dir).Run(); err != nil {
		return err
	}
	return command(ctx, "docker", "build", "-q", "-t", tag(name), "-f", "hack/kind/programs.Dockerfile", dir).Run()
}

// addPrograms puts built programs into /usr/local/bin below root.
func addPrograms(root string, programs []string) error {
	bin := filepath.Join(root, "usr/local/bin")
	if err := os.MkdirAll(bin, 0o755); err != nil {
		return err
	}
	for _, program := range programs {
		if err := os.Link(filepath.Join(images, "bin", program), filepath.Join(bin, program)); err != nil {
			return err
		}
	}
	return nil
}

func nodeImage(ctx context.Context, base string, preloaded []string) error {
	dir, err := nodeContext(ctx, "node", preloaded)
	if err != nil {
		return err
	}
	return command(ctx, "docker", "build", "-q", "-t", tag("node"), "--build-arg", "BASE="+base, dir).Run()
}

func offlineImage(ctx context.Context, version string) error {
	dir, err := nodeContext(ctx, "offline", []string{"control-plane"})
	if err != nil {
		return err
	}
	err = errors.Join(
		os.Link(debian, filepath.Join(dir, "debian.tar")),
		addPrograms(filepath.Join(dir, "root"), []string{"kubeadm", "kubelet", "kubectl"}),
		os.WriteFile(filepath.Join(dir, "root/kind/version"), []byte(version+"\n"), 0o644),
	)
	if err != nil {
		return err
	}
	return command(ctx, "docker", "build", "-q", "-t", tag("offline-node"), dir).Run()
}

// nodeContext copies hack/kind/NAME to a build context, and adds the images that the node loads when it boots.
func nodeContext(ctx context.Context, name string, preloaded []string) (dir string, err error) {
	dir = filepath.Join(images, name)
	if err := os.RemoveAll(dir); err != nil {
		return "", err
	}
	if err := os.CopyFS(dir, os.DirFS(filepath.Join("hack/kind", name))); err != nil {
		return "", err
	}
	archives := filepath.Join(dir, "root/kubeshard/images")
	if err := os.MkdirAll(archives, 0o755); err != nil {
		return "", err
	}
	save := []string{"save", "-o", filepath.Join(archives, name+".tar")}
	for _, image := range preloaded {
		save = append(save, tag(image))
	}
	return dir, command(ctx, "docker", save...).Run()
}

func fetchDebian(ctx context.Context) error {
	const packages = "systemd,dbus,mount,iptables,containerd,runc,containernetworking-plugins"
	if _, err := exec.LookPath("mmdebstrap"); err != nil {
		return errors.New("the offline node image needs mmdebstrap; on Debian, install the package of that name")
	}
	if err := os.MkdirAll(images, 0o755); err != nil {
		return err
	}
	partial := debian + ".part"
	args := []string{"--variant=essential", "--include=" + packages, "--format=tar", "bookworm", partial}
	if err := command(ctx, "mmdebstrap", args...).Run(); err != nil {
		return err
	}
	return os.Rename(partial, debian)
}
