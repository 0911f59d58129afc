// Package robustness runs real processes under seeded faults, and checks what they recorded.
package robustness

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	coordinationclient "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/test/internal/history"
	"github.com/kubeshard/kubeshard/test/internal/tcpproxy"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var faultCount = flag.Int("faults", 12, "the number of faults to inject")

const leaseDuration = 2 * time.Second

// rig is API servers on one etcd, and some replicas behind a load balancer each.
type rig struct {
	t       *testing.T
	rng     *rand.Rand
	cluster *controlplane.Cluster
	servers []*controlplane.Server
	config  *rest.Config
	client  kubernetes.Interface
	fleet   *bundles.Fleet
	proxies map[*bundles.Replica]*tcpproxy.Proxy
	log     *history.Log
	// command gives the program and the arguments of each new replica.
	command func() (binary string, args []string)
	// uneven is set if the replicas' shares need not be even.
	uneven bool
}

func startRig(t *testing.T, servers int) *rig {
	t.Logf("seed %d", *Seed)
	dir := t.ArtifactDir()
	r := &rig{
		t:       t,
		rng:     rand.New(rand.NewPCG(*Seed, 0)),
		cluster: Cluster(t),
		proxies: map[*bundles.Replica]*tcpproxy.Proxy{},
	}
	for range servers {
		r.servers = append(r.servers, Server(t, r.cluster))
	}
	r.config = r.servers[0].Config()
	r.config.Host = "https://" + r.balancer().Address()
	r.client, r.log = Must(kubernetes.NewForConfig(r.impatient()))(t), Must(history.Open(filepath.Join(dir, "history")))(t)
	r.fleet = &bundles.Fleet{Dir: dir, Server: r.servers[0]}
	t.Cleanup(r.fleet.Kill)
	return r
}

// impatient returns a configuration whose requests do not outlast a fault.
func (r *rig) impatient() *rest.Config {
	config := rest.CopyConfig(r.config)
	config.Timeout = 2 * time.Second
	return config
}

func (r *rig) leases() coordinationclient.LeaseInterface {
	return r.client.CoordinationV1().Leases(r.fleet.Account().LeaseNamespace)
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
	r.fleet.Binary, r.fleet.Args = r.command()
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
	list, err := r.leases().List(r.t.Context(), metav1.ListOptions{})
	if err != nil {
		return nil
	}
	slices.SortStableFunc(list.Items, func(a, b coordinationv1.Lease) int {
		return a.CreationTimestamp.Compare(b.CreationTimestamp.Time)
	})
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
		if r.uneven {
			return r.checkCovered()
		}
		_, err := r.fleet.Account().Shares(r.t.Context(), r.client, r.fleet.Identities())
		return err
	})
}

// checkCovered is for a group whose shares need not be even. It adds a replica if all are in the pool.
func (r *rig) checkCovered() error {
	list, err := r.leases().List(r.t.Context(), metav1.ListOptions{LabelSelector: leases.GroupLabel})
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

// planner returns the replica that wrote the bulletin, or else any.
func (r *rig) planner() *bundles.Replica {
	bulletin, err := r.leases().Get(r.t.Context(), leases.BulletinName(r.fleet.Account().Group), metav1.GetOptions{})
	if err == nil {
		if i := slices.Index(r.fleet.Identities(), *bulletin.Spec.HolderIdentity); i >= 0 {
			return r.fleet.Running[i]
		}
	}
	return r.anyReplica()
}

type fault struct {
	name   string
	inject func(*rig)
}

// changes cause only graceful handoffs.
var changes = []fault{
	{"scale up", func(r *rig) { r.add() }},
	{"scale down", func(r *rig) { r.stop(r.anyReplica()) }},
	{"rolling restart", (*rig).roll},
}

var failures = []fault{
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
			return r.leases().DeleteCollection(r.t.Context(), metav1.DeleteOptions{},
				metav1.ListOptions{LabelSelector: "!apiserver.kubernetes.io/identity"})
		})
	}},
	{"API server restart", func(r *rig) { Check(r.t, r.servers[r.rng.IntN(len(r.servers))].Restart(r.t.Context())) }},
	{"etcd restart", func(r *rig) {
		r.cluster.StopEtcd()
		r.sleep(time.Second)
		Check(r.t, r.cluster.StartEtcd(r.t.Context()))
	}},
}

func (r *rig) inject(count int, more ...fault) {
	r.injectOnly(count, slices.Concat(changes, failures, more))
}

func (r *rig) injectOnly(count int, faults []fault) {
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
