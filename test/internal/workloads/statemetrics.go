package workloads

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
)

// The example, and kube-state-metrics' own program.
const ShardedExporter, StockExporter = "example-state-metrics", "kube-state-metrics-stock"

// ExporterAccount is an administrator, as the example has no RBAC of its own.
var ExporterAccount = bundles.Account{LeaseNamespace: metav1.NamespaceSystem, Group: "state-metrics"}

const exported = "--resources=pods,deployments,replicasets,statefulsets,jobs,cronjobs,namespaces,nodes"

// Scrape returns the body of an exporter's /metrics.
type Scrape func(context.Context) ([]byte, error)

// ShardedExporterArgs returns the arguments of one replica of the example, and how to scrape it.
func ShardedExporterArgs(ctx context.Context, server *controlplane.Server) ([]string, Scrape, error) {
	endpoint, flags, err := server.NewEndpoint(ctx)
	return append(flags, exported), func(ctx context.Context) ([]byte, error) { return endpoint.Get(ctx, "/metrics") }, err
}

// StockExporterArgs does the same for one of its own shards.
func StockExporterArgs(ctx context.Context, kubeconfig string, shard, total int) ([]string, Scrape, error) {
	port, portErr := controlplane.FreePort(ctx, 0)
	telemetry, telemetryErr := controlplane.FreePort(ctx, 0)
	args := []string{
		"--kubeconfig", kubeconfig, exported, fmt.Sprint("--shard=", shard), fmt.Sprint("--total-shards=", total),
		"--host=127.0.0.1", fmt.Sprint("--port=", port),
		"--telemetry-host=127.0.0.1", fmt.Sprint("--telemetry-port=", telemetry),
	}
	return args, func(ctx context.Context) ([]byte, error) {
		return Fetch(ctx, fmt.Sprintf("http://127.0.0.1:%d/metrics", port))
	}, errors.Join(portErr, telemetryErr)
}

// Fetch returns the body of a GET.
func Fetch(ctx context.Context, url string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return io.ReadAll(response.Body)
}

// Samples returns the lines that some exporters serve, in order, and with any repeats.
func Samples(ctx context.Context, exporters ...Scrape) (samples []string, err error) {
	for _, scrape := range exporters {
		body, err := scrape(ctx)
		if err != nil {
			return nil, err
		}
		for line := range strings.Lines(string(body)) {
			if !strings.HasPrefix(line, "#") {
				samples = append(samples, line)
			}
		}
	}
	slices.Sort(samples)
	return samples, nil
}
