package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/kubeshard/kubeshard/internal/devcluster/process"
	"github.com/kubeshard/kubeshard/test/internal/tcpproxy"
	"github.com/kubeshard/kubeshard/test/internal/workload"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

const exporterShards, exporterWrites = 3, 3000

// exporter is one replica, which reaches the server through a proxy that counts its bytes.
type exporter struct {
	*process.Process
	proxy  *tcpproxy.Proxy
	scrape workloads.Scrape
}

type exporterLab struct {
	*lab
	server *server
	pods   int
	writes int
}

func (l *exporterLab) startExporter(ctx context.Context, binary string, i int) (e exporter, err error) {
	e.proxy, err = tcpproxy.Start(ctx, l.server.Address())
	if err != nil {
		return e, err
	}
	config, base := l.server.Kubeconfig(), filepath.Join(l.dir, fmt.Sprint(binary, i))
	for _, cluster := range config.Clusters {
		cluster.Server = "https://" + e.proxy.Address()
		// The server would compress the later events of one program's WatchList, and not the other's plain watch.
		cluster.DisableCompression = true
	}
	var args []string
	if binary == workloads.StockExporter {
		args, e.scrape, err = workloads.StockExporterArgs(ctx, base, i, exporterShards)
	} else {
		args, e.scrape, err = workloads.ShardedExporterArgs(ctx, l.server.Server)
		args = append(args, "--kubeconfig", base, "--identity", fmt.Sprint(i))
	}
	if err := errors.Join(err, clientcmd.WriteToFile(*config, base)); err != nil {
		return e, err
	}
	e.Process, err = process.Start(l.binary(binary), args, base+".log")
	return e, err
}

// usageAtRest waits until no replica is busy, and returns the mean of their megabytes and of their CPU seconds so far.
func usageAtRest(ctx context.Context, exporters []exporter) (megabytes, seconds float64, err error) {
	err = until(ctx, func() (bool, error) {
		time.Sleep(2 * time.Second)
		before := seconds
		megabytes, seconds = 0, 0
		for _, e := range exporters {
			cpu, err := e.CPU()
			if err != nil {
				return false, e.Failure()
			}
			megabytes, seconds = megabytes+float64(e.proxy.Bytes())/1e6/exporterShards, seconds+cpu.Seconds()/exporterShards
		}
		return seconds-before < 0.02, nil
	})
	return megabytes, seconds, err
}

// measure returns a replica's megabytes and seconds to start, and then to follow some writes.
func (l *exporterLab) measure(ctx context.Context, binary string) (costs [4]float64, err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if err := l.server.deleteLeases(ctx); err != nil {
		return costs, err
	}
	var exporters []exporter
	for i := range exporterShards {
		e, err := l.startExporter(ctx, binary, i)
		if err != nil {
			return costs, err
		}
		defer e.Kill()
		exporters = append(exporters, e)
	}
	costs[0], costs[1], err = usageAtRest(ctx, exporters)
	if err != nil {
		return costs, err
	}
	l.writes++
	writeErr := workload.Parallel(ctx, 2, exporterWrites, func(ctx context.Context, i int) error {
		_, err := workload.Touch(ctx, l.server.client, i%l.pods, l.writes)
		return err
	})
	megabytes, seconds, err := usageAtRest(ctx, exporters)
	costs[2], costs[3] = megabytes-costs[0], seconds-costs[1]
	served := 0
	for _, e := range exporters {
		body, scrapeErr := e.scrape(ctx)
		served, err = served+bytes.Count(body, []byte("\nkube_pod_info{")), errors.Join(err, scrapeErr)
	}
	if served != l.pods {
		err = errors.Join(err, fmt.Errorf("the replicas of %s serve %d of %d pods", binary, served, l.pods))
	}
	logf("%s: %.2f", binary, costs)
	return costs, errors.Join(writeErr, err)
}

func stateMetricsSuite(ctx context.Context, c config) (*report, error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	l := &exporterLab{lab: base, pods: max(1, c.pods*2/5)}
	l.server, err = base.start(ctx, ours, l.pods)
	if err != nil {
		return nil, err
	}
	var theirs, own [4][]float64
	for range c.runs {
		stockCosts, stockErr := l.measure(ctx, workloads.StockExporter)
		costs, err := l.measure(ctx, workloads.ShardedExporter)
		if err := errors.Join(stockErr, err); err != nil {
			return nil, err
		}
		for i := range costs {
			theirs[i], own[i] = append(theirs[i], stockCosts[i]), append(own[i], costs[i])
		}
	}
	result := newReport("one of three replicas", "its own `--total-shards`", "on our informers", "ratio")
	for i, row := range []struct{ name, unit string }{
		{"traffic to start", "MB"}, {"CPU to start", "s"}, {"traffic for 3,000 writes", "MB"}, {"CPU for 3,000 writes", "s"},
	} {
		before, after := median(theirs[i]), median(own[i])
		result.add(row.name, fmt.Sprintf("%.2f %s", before, row.unit), fmt.Sprintf("%.2f %s", after, row.unit),
			fmt.Sprintf("%.2f×", after/before))
	}
	return result, nil
}
