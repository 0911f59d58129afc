package demo

import (
	"context"
	"errors"
	"fmt"
	"io"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
)

func create(ctx context.Context, client kubernetes.Interface, book *ledger, i int) error {
	pod, err := client.CoreV1().Pods(namespace).Create(ctx, newPod(i), metav1.CreateOptions{})
	if err == nil {
		book.wrote(versionOf(pod))
	}
	return err
}

// churn updates, replaces and adds pods: a fifth of their number in all. It calls halfway once.
func churn(
	ctx context.Context, out io.Writer, client kubernetes.Interface, book *ledger, pods int, halfway func(),
) error {
	bar := newProgress(out, "Changing pods", max(1, pods/5))
	return writeEach(ctx, bar.total, func(ctx context.Context, i int) error {
		defer bar.step()
		if i == bar.total/2 {
			halfway()
		}
		if i%4 == 1 {
			return create(ctx, client, book, pods+i)
		}
		pod, err := touch(ctx, client, i)
		if err != nil {
			return err
		}
		book.wrote(versionOf(pod))
		if i%4 != 2 {
			return nil
		}
		if err := client.CoreV1().RESTClient().Delete().Namespace(pod.Namespace).Resource("pods").Name(pod.Name).Do(ctx).
			Into(pod); err != nil {
			return err
		}
		book.wrote(versionOf(pod))
		book.wrote(deletionOf(pod))
		return create(ctx, client, book, i)
	})
}

// reportIndex shows, from the server's own metrics, that no shard was served by a scan.
func reportIndex(ctx context.Context, out io.Writer, server *controlplane.Server) error {
	metrics, err := server.Metrics(ctx)
	if err != nil {
		return err
	}
	const reads, pods = "apiserver_shard_reads_total", "resource=pods"
	indexed, all := metrics.Sum(reads, pods, "source=index"), metrics.Sum(reads, pods)
	if indexed == 0 {
		fmt.Fprintln(out, "This server used no shard index.")
		return nil
	}
	fmt.Fprintf(out, "The index served %.0f of %.0f sharded reads, and spared the watchers %.0f events of other shards.\n",
		indexed, all, metrics.Sum("apiserver_watch_filtered_events_total", pods))
	if indexed != all {
		return errors.New("some sharded reads did not use the index")
	}
	return nil
}
