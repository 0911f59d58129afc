package commands

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/test/internal/sites"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func TestExampleThatOwnsNamespaces(t *testing.T) {
	t.Parallel()
	const count, status = 2 * sites.Teams, "status sites -n site-system"
	ctx, p := t.Context(), pluginOn(t, NewAPI(t, Server(t, Cluster(t))))
	world, client := Must(sites.Install(ctx, p.Config(), Root()))(t), Must(kubernetes.NewForConfig(p.Config()))(t)
	fleet := &bundles.Fleet{As: sites.Account, Binary: Binary("example-sites"), Dir: t.TempDir(), Server: p.Server}
	t.Cleanup(fleet.Kill)
	settle := func() {
		t.Helper()
		Poll(t, time.Second/2, time.Minute, func() error {
			return errors.Join(fleet.Crashed(), sites.AllWork(ctx, client, fleet.Identities()), world.Converged(ctx))
		})
	}
	Check(t, errors.Join(world.Populate(ctx, count), fleet.Grow(3)))
	p.run("plan sites -A --shards 3", "list no types", "100 namespaces")
	p.run("plan secrets -A --shards 300", "list its types")
	settle()

	// FNV-1a would give these names to one replica. Balancing takes longer than this to set that right.
	var groups struct{ Groups []groupstatus.Group }
	Check(t, json.Unmarshal([]byte(p.run(status+" -o json --wait --replicas 3 --timeout 1m")), &groups))
	for _, r := range groups.Groups[0].Replicas {
		own := strings.Fields(p.run("get sites -o name --replica " + r.Identity))
		if len(own) < count/4 {
			t.Errorf("%s has %d of %d Sites", r.Identity, len(own), count)
		}
	}
	p.inTerminal(status, "by namespace with fnv1a", "Whole in 3 replicas: 1 authorities.")
	p.run("which authority company", "replica-", "of group sites")
	p.run("which secret site-7 -n team-7", "replica-", "of group sites")

	Check(t, errors.Join(fleet.Grow(1), world.ChangeCertificate(ctx)))
	settle()
	fleet.Remove(fleet.Running[0]).Stop()
	Check(t, errors.Join(world.ChangeCertificate(ctx), world.ChangeKey(ctx, 7, func(string) {})))
	settle()
}
