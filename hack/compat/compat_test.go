package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

var upBinary = flag.String("kubeshard-up", "", "the path of kubeshard-up; without it the tests are skipped")

const objects = 40

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startServer returns a server whose default namespace holds the objects.
func startServer(t *testing.T) kubernetes.Interface {
	if *upBinary == "" {
		t.Skip("needs -kubeshard-up")
	}
	dir := t.TempDir()
	up := exec.CommandContext(t.Context(), *upBinary, "--data-dir", dir, "--port=0")
	up.Cancel, up.Stderr = func() error { return up.Process.Signal(os.Interrupt) }, os.Stderr
	output, err := up.StdoutPipe()
	check(t, err)
	check(t, up.Start())
	t.Cleanup(func() { _ = up.Wait() }) // It reports the cancellation.
	for lines := bufio.NewScanner(output); lines.Scan() && !strings.HasPrefix(lines.Text(), "Ready"); {
	}
	config, err := clientcmd.BuildConfigFromFlags("", filepath.Join(dir, "kubeconfig"))
	check(t, err)
	config.QPS = -1
	client, err := kubernetes.NewForConfig(config)
	check(t, err)
	for i := range objects {
		_, err := client.CoreV1().ConfigMaps("default").Create(t.Context(),
			&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("c", i)}}, metav1.CreateOptions{})
		check(t, err)
	}
	return client
}

func TestLibraryReshards(t *testing.T) {
	client := startServer(t)
	ctx, stop := context.WithCancel(t.Context())
	factory := informers.NewSharedInformerFactory(client, 0)
	defer factory.Shutdown()
	defer stop()
	s := informer.NewShard(client.Discovery(), shard.None(), informer.Options{RequireServerFiltering: true})
	_, err := informer.Register(s, factory, informer.Config{
		Resource: corev1.SchemeGroupVersion.WithResource("configmaps"),
		Source:   informer.From(client.CoreV1().ConfigMaps("default")), Key: shard.NamespacedName,
	})
	check(t, err)
	factory.Start(ctx.Done())
	total := 0
	for _, part := range shard.All().Split(3) {
		s.SetRanges(part)
		check(t, s.CatchUp(ctx, part))
		held, err := factory.Core().V1().ConfigMaps().Lister().List(labels.Everything())
		check(t, err)
		total += len(held)
	}
	if total != objects {
		t.Errorf("the shards hold %d of %d objects", total, objects)
	}
}
