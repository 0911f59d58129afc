package robustness

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/test/internal/sites"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
	"github.com/kubeshard/kubeshard/test/internal/workload"
)

var withCgroups = flag.Bool("cgroups", false, "run the tests of `make test-memory`")

const (
	// The Sites' Secrets take about 100 MB in a cache.
	heavySites, heavyKey = 2000, 48 << 10
	mebibyte             = 1 << 20
)

type memoryRig struct {
	*testing.T
	*sites.Pods
	world *sites.World
}

func startMemoryRig(t *testing.T) memoryRig {
	if !*withCgroups {
		t.Skip("run `make test-memory`")
	}
	t.Parallel()
	server := Server(t, Cluster(t))
	fleet := &bundles.Fleet{As: sites.Account, Binary: Binary("example-sites"), Dir: t.ArtifactDir(), Server: server}
	r := memoryRig{
		T: t, Pods: sites.NewPods(fleet, Must(workload.Client(server.Config()))(t)),
		world: Must(sites.Install(t.Context(), server.Config(), Root()))(t),
	}
	t.Cleanup(func() { Check(t, r.Close()) })
	r.world.KeySize = heavyKey
	Check(t, r.world.Populate(t.Context(), heavySites))
	return r
}

func (r memoryRig) await(what string, done func(groupstatus.Group) bool) {
	r.Helper()
	r.Logf("%s after %v", what, Must(r.Await(r.Context(), what, done))(r.T).Round(time.Second))
}

// expectWork changes the Secret that all Sites share, and waits until they all show that.
func (r memoryRig) expectWork() {
	r.Helper()
	Check(r.T, r.world.ChangeCertificate(r.Context()))
	r.await("the right fingerprints", func(groupstatus.Group) bool { return r.world.Converged(r.Context()) == nil })
}

func hasNoRoom(g groupstatus.Group) bool { return g.NoRoom != "" }

func TestMemoryLimitThatAPlainManagerLivesWithinChangesNothing(t *testing.T) {
	r := startMemoryRig(t)
	Check(t, r.Start("a", 200*mebibyte, ""))
	r.await("everything", sites.Settled(1))
	r.expectWork()
	if log := Must(os.ReadFile(r.Dir + "/a.log"))(t); r.Kills > 0 || strings.Count(string(log), "Gained ranges") != 1 {
		t.Errorf("%d kills; the log:\n%s", r.Kills, log)
	}
}

func TestMemoryOfSurvivorsIsNotExceeded(t *testing.T) {
	const limit = 80 * mebibyte
	r := startMemoryRig(t)
	r.Args = []string{"--plain"}
	Check(t, r.Start("control", limit, ""))
	select {
	case <-r.Running[0].Done():
		r.Kill()
	case <-time.After(time.Minute):
		t.Fatal("a plain manager lives within the limit")
	}
	r.Args = nil
	for _, identity := range []string{"a", "b", "c", "d"} {
		Check(t, r.Start(identity, limit, ""))
	}
	r.await("four shares", sites.Settled(4))
	r.expectWork()
	r.Remove(r.Running[0]).Kill()
	r.Remove(r.Running[0]).Kill()
	r.await("a shortage", hasNoRoom)
	Check(t, r.world.ChangeCertificate(t.Context()))
	var last groupstatus.Group
	Must(r.Follow(t.Context(), time.Minute, func(g groupstatus.Group) bool {
		last = g
		return false
	}))(t)
	worked := sites.Teams - sites.TeamsIn(last.Gaps.Points)
	right := Must(r.world.Right(t.Context()))(t)
	t.Logf("%d namespaces have a worker; %s", worked, last.NoRoom)
	if worked < 60 || right != worked*heavySites/sites.Teams || !strings.Contains(last.NoRoom, "namespaces team-") {
		t.Errorf("%d Sites are right", right)
	}
	Check(t, errors.Join(r.Restart("a"), r.Restart("b")))
	r.await("four shares again", sites.Settled(4))
	r.expectWork()
	if r.Kills > 0 {
		t.Errorf("%d kills", r.Kills)
	}
}

// One namespace has Secrets of the largest size, which nothing uses. They are there at the start, or come later.
func TestMemoryThatOneNamespaceNeedsTakesNoOthersWithIt(t *testing.T) {
	const limit, giant = 150 * mebibyte, 42
	for name, pause := range map[string]time.Duration{"at the start": 0, "as it grows": time.Second / 2} {
		t.Run(name, func(t *testing.T) {
			r := startMemoryRig(t)
			start := func() { Check(t, errors.Join(r.Start("a", limit, ""), r.Start("b", limit, ""))) }
			if pause > 0 {
				start()
				r.await("two shares", sites.Settled(2))
			}
			for i := range 130 {
				Check(t, r.world.Create(t.Context(), &corev1.Secret{
					ObjectMeta: metav1.ObjectMeta{Namespace: sites.Key(giant).Namespace, Name: fmt.Sprint("release-", i)},
					Data:       map[string][]byte{"chart": make([]byte, 1000<<10)},
				}))
				time.Sleep(pause)
			}
			if pause == 0 {
				start()
			}
			r.await("its name", func(g groupstatus.Group) bool {
				return strings.Contains(g.NoRoom, "the namespace team-42;") && sites.TeamsIn(g.Gaps.Points) == 1
			})
			Check(t, r.Start("c", 2*limit, ""))
			r.await("a worker for it", sites.Settled(3))
			r.expectWork()
			if r.Kills > 0 {
				t.Errorf("%d kills", r.Kills)
			}
		})
	}
}

// A file in memory counts towards the limit, and Go knows nothing of it.
func TestMemoryKillIsNotRepeated(t *testing.T) {
	const limit = 150 * mebibyte
	r := startMemoryRig(t)
	file := Must(os.CreateTemp("/dev/shm", "kubeshard-"))(t)
	t.Cleanup(func() { Check(t, errors.Join(file.Close(), os.Remove(file.Name()))) })
	Check(t, r.Start("a", limit, fmt.Sprintf("head -c %d /dev/zero > %s", 40*mebibyte, file.Name())))
	r.await("a shortage", hasNoRoom)
	Check(t, r.Start("b", limit, ""))
	r.await("two shares", sites.Settled(2))
	kills := r.Kills
	r.expectWork()
	if t.Logf("%d kills", kills); kills == 0 || kills > 3 || r.Kills != kills {
		t.Errorf("%d kills at first, and %d in all", kills, r.Kills)
	}
}
