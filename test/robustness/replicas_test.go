// Package robustness runs real processes under seeded faults, and checks what they recorded.
package robustness

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/internal/groupstatus"
	"github.com/kubeshard/kubeshard/internal/leases"
	"github.com/kubeshard/kubeshard/test/internal/bundles"
	"github.com/kubeshard/kubeshard/test/internal/controlplane"
	"github.com/kubeshard/kubeshard/test/internal/history"
	"github.com/kubeshard/kubeshard/test/internal/tcpproxy"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var faultCount = flag.Int("faults", 12, "the number of faults to inject")

const (
	leaseDuration = 2 * time.Second
	parents       = 150
	// unchanged is how many parents are never written again, so that only a handoff can enqueue them.
	unchanged = 50
)

// rig is two API servers on one etcd, some replicas behind a load balancer each, and a writer.
type rig struct {
	t       *testing.T
	rng     *rand.Rand
	cluster *controlplane.Cluster
	servers []*controlplane.Server
	client  kubernetes.Interface
	fleet   *bundles.Fleet
	proxies map[*bundles.Replica]*tcpproxy.Proxy
	log     *history.Log
	args    []string
	// moreArgs, if set, is called for each new replica of this release.
	moreArgs func() []string
	// released is the chance that a new replica is of the last release.
	released float64
	// stopWriter waits for the last write.
	stopWriter func()
}

func newRig(t *testing.T, servers int, args ...string) *rig {
	t.Logf("seed %d", *Seed)
	dir := t.ArtifactDir()
	r := &rig{t: t, rng: rand.New(rand.NewPCG(*Seed, 0)), cluster: Cluster(t), proxies: map[*bundles.Replica]*tcpproxy.Proxy{}}
	for range servers {
		r.servers = append(r.servers, Server(t, r.cluster))
	}
	config := r.servers[0].Config()
	Check(t, bundles.Install(t.Context(), config))
	config.Host, config.Timeout = "https://"+r.balancer().Address(), 2*time.Second
	r.client, r.log = Must(kubernetes.NewForConfig(config))(t), Must(history.Open(filepath.Join(dir, "history")))(t)
	r.fleet = &bundles.Fleet{Dir: dir, Server: r.servers[0]}
	r.args = append([]string{"--history", filepath.Join(dir, "history"), "--lease-duration", leaseDuration.String(), "--work=60ms"}, args...)
	t.Cleanup(r.fleet.Kill)

	objects := Must(bundles.Client(config))(t)
	Eventually(t, func() error { return bundles.Create(t.Context(), objects, "default", parents, 0) })
	for i := range parents {
		r.log.Record(history.Event{Kind: history.Wrote, Object: bundles.Name(i), Generation: 1})
	}
	ctx, cancel := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	writer.Go(func() {
		rng := rand.New(rand.NewPCG(*Seed, 1))
		// A write that fails under a fault may or may not be stored. Only confirmed ones are owed a reconcile.
		for n, live := 1, parents; ctx.Err() == nil; n++ {
			if i := unchanged + rng.IntN(live-unchanged); n%400 == 0 && live > parents*2/3 {
				live--
				r.log.Record(history.Event{Kind: history.Deleted, Object: bundles.Name(live)})
				_ = objects.Namespace("default").Delete(ctx, bundles.Name(live), metav1.DeleteOptions{})
			} else if generation, err := bundles.SetMessage(ctx, objects.Namespace("default"), i, n); err == nil {
				r.log.Record(history.Event{Kind: history.Wrote, Object: bundles.Name(i), Generation: generation})
			}
			time.Sleep(30 * time.Millisecond)
		}
	})
	r.stopWriter = func() { cancel(); writer.Wait() }
	t.Cleanup(r.stopWriter)
	return r
}

func (r *rig) balancer() *tcpproxy.Proxy {
	var backends []string
	for _, s := range r.servers {
		backends = append(backends, s.Address())
	}
	return Must(tcpproxy.Start(r.t.Context(), backends...))(r.t)
}

func (r *rig) launch() *bundles.Replica {
	proxy := r.balancer()
	r.fleet.Binary, r.fleet.Args = Binary("../tools/replica"), append(slices.Clip(r.args), "--depend-on", bundles.Name(0))
	if r.moreArgs != nil {
		r.fleet.Args = append(r.fleet.Args, r.moreArgs()...)
	}
	if r.rng.Float64() < r.released {
		r.fleet.Binary, r.fleet.Args = Binary("../tools/replica-released"), r.args
	}
	replica := Must(r.fleet.Add(proxy.Address()))(r.t)
	r.proxies[replica] = proxy
	return replica
}

func (r *rig) add() *bundles.Replica {
	replica := r.launch()
	// A replica that cannot reach a server at its start exits, to be restarted by its kubelet.
	Eventually(r.t, func() error {
		Check(r.t, r.fleet.Crashed())
		if !slices.ContainsFunc(r.members(), func(m leases.Member) bool { return m.Identity == replica.Identity }) {
			return errors.New("the new replica has not joined")
		}
		return nil
	})
	return replica
}

// members returns the records in the Leases, oldest first, or none if they cannot be read now.
func (r *rig) members() (members []leases.Member) {
	list, err := r.client.CoordinationV1().Leases(bundles.LeaseNamespace).List(r.t.Context(), metav1.ListOptions{})
	if err != nil {
		return nil
	}
	slices.SortStableFunc(list.Items, func(a, b coordinationv1.Lease) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	for i := range list.Items {
		if member, err := leases.Read[leases.Member](&list.Items[i]); err == nil && member.Identity != "" {
			members = append(members, member)
		}
	}
	return members
}

func (r *rig) anyReplica() *bundles.Replica { return r.fleet.Running[r.rng.IntN(len(r.fleet.Running))] }

func (r *rig) kill(replica *bundles.Replica) {
	r.fleet.Remove(replica).Kill()
	r.log.Record(history.Event{Kind: history.Killed, Replica: replica.Identity})
}

func (r *rig) stop(replica *bundles.Replica) {
	r.fleet.Remove(replica).Signal(syscall.SIGTERM)
	if replica.Err() != nil {
		r.t.Fatal(replica.Failure())
	}
}

func (r *rig) sleep(upTo time.Duration) { time.Sleep(time.Duration(r.rng.Int64N(int64(upTo)))) }

func (r *rig) settle() {
	Eventually(r.t, func() error {
		Check(r.t, r.fleet.Crashed())
		if r.moreArgs != nil {
			return r.checkCovered()
		}
		_, err := bundles.Shares(r.t.Context(), r.client, r.fleet.Identities())
		return err
	})
}

// checkCovered is for a group whose shares need not be even. It adds a replica if all are in the pool.
func (r *rig) checkCovered() error {
	list, err := r.client.CoordinationV1().Leases(bundles.LeaseNamespace).List(r.t.Context(), metav1.ListOptions{LabelSelector: leases.GroupLabel})
	if err != nil || len(list.Items) != len(r.fleet.Running)+1 {
		return errors.Join(err, fmt.Errorf("%d Leases for %d replicas", len(list.Items), len(r.fleet.Running)))
	}
	g := groupstatus.Describe(list.Items, time.Now())[0]
	if !slices.ContainsFunc(g.Replicas, func(r groupstatus.Replica) bool { return r.Pool == "" }) {
		r.add()
	}
	if !g.Gaps.Points.IsEmpty() || len(g.Handoffs) > 0 {
		return fmt.Errorf("%v has no worker; handoffs: %v", g.Gaps.Points, g.Handoffs)
	}
	return nil
}

func (r *rig) roll() {
	for _, old := range slices.Clone(r.fleet.Running) {
		r.add()
		r.stop(old)
	}
}

// planner returns the replica that wrote the bulletin or is the oldest, as the releases differ, or else any.
func (r *rig) planner() *bundles.Replica {
	var identities []string
	bulletin, err := r.client.CoordinationV1().Leases(bundles.LeaseNamespace).Get(r.t.Context(), leases.BulletinName(bundles.Group), metav1.GetOptions{})
	members := r.members()
	if err == nil && len(members) > 0 && members[0].ReadsBulletin() {
		identities = append(identities, *bulletin.Spec.HolderIdentity)
	}
	for _, member := range members {
		identities = append(identities, member.Identity)
	}
	for _, identity := range identities {
		if i := slices.Index(r.fleet.Identities(), identity); i >= 0 {
			return r.fleet.Running[i]
		}
	}
	return r.anyReplica()
}

type fault struct {
	name   string
	inject func(*rig)
}

var faults = []fault{
	{"scale up", func(r *rig) { r.add() }},
	{"scale down", func(r *rig) { r.stop(r.anyReplica()) }},
	{"rolling restart", (*rig).roll},
	{"SIGKILL", func(r *rig) { r.kill(r.anyReplica()) }},
	{"SIGKILL of the planner", func(r *rig) { r.kill(r.planner()) }},
	{"SIGKILL in mid-handoff", func(r *rig) {
		r.settle()
		giver, taker := r.anyReplica(), r.add()
		r.sleep(100 * time.Millisecond)
		r.kill([]*bundles.Replica{giver, taker}[r.rng.IntN(2)])
	}},
	{"SIGSTOP past the Lease", func(r *rig) {
		replica := r.anyReplica()
		r.log.Record(history.Event{Kind: history.Paused, Replica: replica.Identity})
		replica.Signal(syscall.SIGSTOP)
		time.Sleep(leaseDuration + 500*time.Millisecond)
		r.sleep(time.Second)
		r.log.Record(history.Event{Kind: history.Resumed, Replica: replica.Identity})
		replica.Signal(syscall.SIGCONT)
	}},
	{"cut off", func(r *rig) {
		proxy := r.proxies[r.anyReplica()]
		proxy.Cut(true)
		r.sleep(2 * leaseDuration)
		proxy.Cut(false)
	}},
	{"Leases deleted", func(r *rig) {
		Eventually(r.t, func() error {
			return r.client.CoordinationV1().Leases(bundles.LeaseNamespace).DeleteCollection(r.t.Context(), metav1.DeleteOptions{}, metav1.ListOptions{})
		})
	}},
	{"API server restart", func(r *rig) { Check(r.t, r.servers[r.rng.IntN(len(r.servers))].Restart(r.t.Context())) }},
	{"etcd restart", func(r *rig) {
		r.cluster.StopEtcd()
		r.sleep(time.Second)
		Check(r.t, r.cluster.StartEtcd(r.t.Context()))
	}},
}

func TestReplicasUnderFaults(t *testing.T) {
	r := newRig(t, 2)
	r.inject(*faultCount)
	r.check()
}

// The group starts on the last release, is upgraded, and is rolled back. Faults strike while either release plans for the other.
func TestReleasesShareAGroupUnderFaults(t *testing.T) {
	r := newRig(t, 2)
	r.released = 1
	for range 3 {
		r.add()
	}
	for _, released := range []float64{0, 1} {
		r.settle()
		r.released = released
		r.add()
		r.settle() // The oldest is of the other release.
		r.roll()
		r.settle()
	}
	r.released = 0.5
	r.inject(*faultCount)
	r.check()
}

func (r *rig) inject(count int, more ...fault) {
	faults := slices.Concat(faults, more)
	injected := map[string]int{}
	var order []int
	for n := range count {
		for len(r.fleet.Running) < 3 {
			r.add()
		}
		if len(r.fleet.Running) > 5 {
			r.stop(r.anyReplica())
		}
		// Half the faults strike before the group has recovered from the last.
		if n == 0 || r.rng.IntN(2) == 0 {
			r.settle()
		}
		r.sleep(300 * time.Millisecond)
		if len(order) == 0 {
			order = r.rng.Perm(len(faults))
		}
		f := faults[order[0]]
		order = order[1:]
		injected[f.name]++
		f.inject(r)
	}
	r.t.Log(injected)
}

func (r *rig) check() {
	t := r.t
	r.settle()
	r.stopWriter()
	Eventually(t, func() error {
		events := Must(r.log.Read())(t)
		return errors.Join(append(history.Unreconciled(events), history.Abandoned(events)...)...)
	})
	for len(r.fleet.Running) > 0 {
		r.stop(r.anyReplica())
	}
	summary, err := history.Check(Must(r.log.Read())(t))
	t.Logf("%+v", summary)
	if Check(t, err); summary.Handoffs == 0 || summary.Children < parents {
		t.Error("the history is too thin to show anything")
	}
}

func TestCheckerCatchesABrokenHandoff(t *testing.T) {
	r := newRig(t, 1, "--break-drain")
	for range 2 {
		r.add()
		r.settle()
	}
	Eventually(t, func() error {
		if _, err := history.Check(Must(r.log.Read())(t)); !errors.Is(err, history.ErrTwoOwners) {
			return fmt.Errorf("a handoff that does not wait for work went unnoticed: %w", err)
		}
		return nil
	})
}
