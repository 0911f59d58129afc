// Package testenv starts control planes for tests, from the binaries in _output/bin.
package testenv

import (
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
)

// Seed drives every random choice in the tests.
var Seed = flag.Uint64("seed", 1, "seed of the property tests")

// Root returns the root of the repository: the first directory above the test's own that has the Makefile.
func Root() string { return root }

var root = func() string {
	dir, err := os.Getwd()
	for err == nil && dir != filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "Makefile")); err == nil {
			return dir
		}
		dir = filepath.Dir(dir)
	}
	panic("the tests must run inside the repository")
}()

// Binary returns the path of a program that `make build` made.
func Binary(name string) string { return filepath.Join(Root(), "_output", "bin", name) }

// Cluster starts an etcd that lasts as long as the test.
func Cluster(t testing.TB) *controlplane.Cluster {
	t.Helper()
	cluster, err := controlplane.Start(t.Context(), controlplane.Options{Dir: t.TempDir(), Disposable: true})
	Check(t, err)
	t.Cleanup(cluster.Stop)
	return cluster
}

// Server starts the patched API server.
func Server(t testing.TB, cluster *controlplane.Cluster, flags ...string) *controlplane.Server {
	t.Helper()
	return Must(cluster.StartServer(t.Context(),
		controlplane.ServerOptions{Binary: Binary("kube-apiserver"), Flags: flags}))(t)
}

// Main runs a package's tests with an etcd that they share.
func Main(m *testing.M, shared **controlplane.Cluster) int {
	dir, err := os.MkdirTemp("", "kubeshard-test")
	if err == nil {
		defer os.RemoveAll(dir)
		*shared, err = controlplane.Start(context.Background(), controlplane.Options{Dir: dir, Disposable: true})
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	defer (*shared).Stop()
	return m.Run()
}

// Check ends the test if err is not nil.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must unwraps a call's result: Must(f())(t).
func Must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		Check(t, err)
		return value
	}
}

// Eventually repeats check until it returns nil, and ends the test with its error after a minute.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	Poll(t, 20*time.Millisecond, time.Minute, check)
}

// Poll is Eventually with other timings.
func Poll(t testing.TB, interval, timeout time.Duration, check func() error) {
	t.Helper()
	deadline := time.Now().Add(timeout)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatal(err)
		}
		time.Sleep(interval)
	}
}
