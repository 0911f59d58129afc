package robustness

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kubeshard/kubeshard/internal/devcluster/process"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

func TestStateMetricsOfAllReplicasAreThoseOfOne(t *testing.T) {
	r := newWorkloadRig(t, 1, "*", "")
	args, whole, err := workloads.StockExporterArgs(t.Context(), Must(r.servers[0].WriteKubeconfig())(t), 0, 1)
	Check(t, err)
	t.Cleanup(Must(process.Start(Binary(workloads.StockExporter), args, filepath.Join(r.fleet.Dir, "unsharded.log")))(t).
		Kill)

	var replicas []workloads.Scrape
	r.fleet.As = workloads.ExporterAccount
	r.command = func() (string, []string) {
		args, scrape, err := workloads.ShardedExporterArgs(t.Context(), r.servers[0])
		Check(t, err)
		replicas = append(replicas, scrape)
		return Binary(workloads.ShardedExporter), args
	}
	for _, n := range []int{3, 4} {
		r.during(func() {
			for len(replicas) < n {
				r.add()
			}
			r.settle()
		})
		Poll(t, time.Second, time.Minute, func() error {
			want := Must(workloads.Samples(t.Context(), whole))(t)
			got, err := workloads.Samples(t.Context(), replicas...)
			if err != nil {
				return err
			}
			if !slices.Equal(got, want) || len(want) < 10*tenants {
				return fmt.Errorf("%d replicas serve %d samples, which differ from the %d of one unsharded instance",
					n, len(got), len(want))
			}
			own := Must(workloads.Samples(t.Context(), replicas[0]))(t)
			if len(own)*n > len(want)*3/2 {
				return fmt.Errorf("one of %d replicas serves %d of %d samples", n, len(own), len(want))
			}
			t.Logf("%d replicas serve the same %d samples, and the first %d of them", n, len(want), len(own))
			return nil
		})
	}

	r.proxies[r.fleet.Running[0]].Cut(true)
	Eventually(t, func() error {
		if _, err := replicas[0](t.Context()); !apierrors.IsServiceUnavailable(err) {
			return fmt.Errorf("a scrape of a replica that is cut off gave %w", err)
		}
		return nil
	})
	r.kill(r.fleet.Running[0])
}
