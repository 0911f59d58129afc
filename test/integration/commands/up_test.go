package commands

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/devcluster/process"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func startUp(t *testing.T, dir string, args ...string) (*process.Process, *rest.Config) {
	t.Helper()
	return startProgram(t, Binary("kubeshard-up"), dir, args...)
}

func startProgram(t *testing.T, program, dir string, args ...string) (*process.Process, *rest.Config) {
	t.Helper()
	log := filepath.Join(t.TempDir(), "log")
	up := Must(process.Start(program, append([]string{"--data-dir", dir}, args...), log))(t)
	t.Cleanup(up.Stop)
	Eventually(t, func() error {
		select {
		case <-up.Done():
			t.Fatal(up.Failure())
		default:
		}
		if output := string(Must(os.ReadFile(log))(t)); !strings.Contains(output, "export KUBECONFIG") {
			return fmt.Errorf("not ready: %s", output)
		}
		return nil
	})
	return up, Must(clientcmd.BuildConfigFromFlags("", filepath.Join(dir, "kubeconfig")))(t)
}

func expectRefusal(t *testing.T, want string, args ...string) {
	t.Helper()
	output, err := exec.CommandContext(t.Context(), Binary("kubeshard-up"), args...).CombinedOutput()
	if err == nil || !strings.Contains(string(output), want) {
		t.Errorf("kubeshard-up %v: %v, %s; want a failure with %q", args, err, output, want)
	}
}

func TestUpKeepsDataAndLeavesNothingRunning(t *testing.T) {
	dir, port := t.TempDir(), strconv.Itoa(Must(controlplane.FreePort(t.Context(), 0))(t))
	up, config := startUp(t, dir, "--port", port)
	client := Must(kubernetes.NewForConfig(config))(t).CoreV1().ConfigMaps("default")
	Must(client.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "kept"}},
		metav1.CreateOptions{}))(t)
	anonymous := Must(kubernetes.NewForConfig(rest.AnonymousClientConfig(config)))(t)
	if _, err := anonymous.Discovery().ServerVersion(); !apierrors.IsUnauthorized(err) {
		t.Errorf("an anonymous request got %v", err)
	}
	expectRefusal(t, "is in use by another kubeshard-up", "--data-dir", dir, "--port=0")
	expectRefusal(t, "port "+port+" is in use", "--data-dir", t.TempDir(), "--port", port)

	Must(client.Watch(t.Context(), metav1.ListOptions{}))(t) // It must not hold up the stop.
	up.Signal(syscall.SIGINT)
	Check(t, up.Err())
	if conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", "127.0.0.1:"+port); !errors.Is(err,
		syscall.ECONNREFUSED) {
		t.Fatalf("the API server outlived kubeshard-up: %v, %v", conn, err)
	}

	startUp(t, dir, "--port", port, "--", controlplane.GateOff)
	list := Must(client.List(t.Context(), metav1.ListOptions{ShardSelector: lowerHalf}))(t)
	if len(list.Items) != 1 || list.ShardInfo != nil {
		t.Errorf("after a restart with the gate off, the old credentials list %v", list)
	}
}

func TestUpExplainsBadInput(t *testing.T) {
	foreign, future := t.TempDir(), t.TempDir()
	Check(t, os.WriteFile(filepath.Join(foreign, "kubeconfig"), nil, 0o600))
	Check(t, os.WriteFile(filepath.Join(future, "format"), []byte("kubeshard-up 2\n"), 0o600))
	expectRefusal(t, "not a kubeshard-up data directory", "--data-dir", foreign, "--port=0")
	expectRefusal(t, `has the format "kubeshard-up 2"`, "--data-dir", future, "--port=0")
	expectRefusal(t, "unknown flag: --nonsense", "--data-dir", t.TempDir(), "--port=0", "--", "--nonsense")
	expectRefusal(t, "no API server to run", "--data-dir", t.TempDir(),
		"--port=0", "--apiserver", filepath.Join(foreign, "absent"))
	expectRefusal(t, "go after --", "--watch-cache=false")
}

func TestUpWarnsOfManifestsThatHoldNothing(t *testing.T) {
	dir := writeFiles(t, map[string]string{
		"empty.yaml": "", "comments.yaml": "\ufeff# to do\r\n---\r\n", "bad.yaml": "kind: ConfigMap",
	})
	for _, name := range []string{"empty.yaml", "comments.yaml"} {
		// The bad file ends the command before it starts a server.
		expectRefusal(t, "Warning: "+filepath.Join(dir, name)+" holds no objects", "--apply", dir)
	}
}

func TestDemoVerifies(t *testing.T) {
	output, err := exec.CommandContext(t.Context(), Binary("kubeshard-up"),
		"demo", "--pods=300", "--shards=4", "--bundles=30").CombinedOutput()
	if err != nil || strings.Count(string(output), "Verified") != 2 ||
		!strings.Contains(string(output), "The index served") {
		t.Errorf("%v\n%s", err, output)
	}
}
