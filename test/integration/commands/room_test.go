package commands

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/test/internal/sites"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workloads"
)

// The limit is GOMEMLIMIT, which needs no privilege. `make test-memory` uses cgroups.
func TestWhatHasNoRoomIsLoudUntilThereIsRoom(t *testing.T) {
	t.Parallel()
	const status, advice = "status sites -n site-system", "add replicas or memory"
	ctx, p := t.Context(), pluginOn(t, NewAPI(t, Server(t, Cluster(t))))
	world, client := Must(sites.Install(ctx, p.Config(), Root()))(t), Must(kubernetes.NewForConfig(p.Config()))(t)
	world.KeySize = 400 << 10
	address := fmt.Sprint("127.0.0.1:", Must(controlplane.FreePort(ctx, 0))(t))
	fleet := &bundles.Fleet{
		As: sites.Account, Binary: Binary("example-sites"), Dir: t.TempDir(), Server: p.Server,
		Args: []string{"--skip-first-wait", "--metrics-address", address},
	}
	t.Cleanup(fleet.Kill)
	Check(t, world.Populate(ctx, sites.Teams))
	Must(fleet.AddAs("small", "", []string{"env", "GOMEMLIMIT=45MiB"}))(t)

	expectMetric := func(positive bool) error {
		body, err := workloads.Fetch(ctx, "http://"+address+"/metrics")
		metrics, parseErr := controlplane.ParseMetrics(body)
		if got := metrics.Sum("kubeshard_no_room_ratio"); got > 0 != positive {
			return errors.Join(err, parseErr, fmt.Errorf("the metric is %v", got))
		}
		return errors.Join(err, parseErr)
	}
	Eventually(t, func() error {
		events := Must(client.CoreV1().Events(sites.Account.LeaseNamespace).
			List(ctx, metav1.ListOptions{FieldSelector: "reason=NoRoom"}))(t).Items
		log, right := Must(os.ReadFile(fleet.Dir+"/small.log"))(t), Must(world.Right(ctx))(t)
		if len(events) == 0 || !strings.Contains(string(log), advice) || right < sites.Teams/4 {
			return fmt.Errorf("%d Sites are right, and there are %d Events; the log:\n%s", right, len(events), log)
		}
		return expectMetric(true)
	})
	p.inTerminal(status, "small is full", "No worker: no replica has room for the namespaces team-")
	p.fails(2, status+" --strict", advice)

	fleet.Args = nil
	Must(fleet.Add(""))(t)
	Eventually(t, func() error { return errors.Join(fleet.Crashed(), world.Converged(ctx), expectMetric(false)) })
}
