package sites

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/cgroup"
)

// Pods runs replicas under real memory limits, and restarts those that are killed, as a kubelet does.
type Pods struct {
	*bundles.Fleet
	Client kubernetes.Interface
	// Kills counts the replicas that have ended by themselves.
	Kills int

	groups   map[string]cgroup.Group // by identity
	backOffs map[string]time.Duration
	restarts map[string]time.Time
}

// NewPods takes a Fleet that has no replicas.
func NewPods(fleet *bundles.Fleet, client kubernetes.Interface) *Pods {
	return &Pods{
		Fleet: fleet, Client: client,
		groups: map[string]cgroup.Group{}, backOffs: map[string]time.Duration{}, restarts: map[string]time.Time{},
	}
}

// Start starts a replica with a limit in bytes. It first runs the shell command setup within that limit.
func (p *Pods) Start(identity string, limit int64, setup string) error {
	group, err := cgroup.New(limit)
	if err != nil {
		return err
	}
	p.groups[identity] = group
	_, err = p.AddAs(identity, "", append(group.Wrapper(), "/bin/sh", "-c", setup+"\n"+`exec "$0" "$@"`))
	return err
}

// Restart starts a replica again, within the limit that it had.
func (p *Pods) Restart(identity string) error {
	_, err := p.AddAs(identity, "", p.groups[identity].Wrapper())
	return err
}

// Close ends all replicas.
func (p *Pods) Close() (err error) {
	p.Kill()
	for _, group := range p.groups {
		err = errors.Join(err, group.Remove())
	}
	return err
}

func (p *Pods) restartKilled() (err error) {
	for _, r := range slices.Clone(p.Running) {
		select {
		case <-r.Done():
			p.Kills++
			backOff := p.backOffs[p.Remove(r).Identity]
			p.restarts[r.Identity], p.backOffs[r.Identity] = time.Now().Add(backOff), max(2*backOff, 10*time.Second)
		default:
		}
	}
	for identity, at := range p.restarts {
		if time.Now().After(at) {
			delete(p.restarts, identity)
			err = errors.Join(err, p.Restart(identity))
		}
	}
	return err
}

// Follow looks at the group five times a second, until done reports true or the time is over, and reports which.
func (p *Pods) Follow(ctx context.Context, limit time.Duration, done func(groupstatus.Group) bool) (bool, error) {
	for end := time.Now().Add(limit); time.Now().Before(end); time.Sleep(time.Second / 5) {
		list, err := p.Client.CoordinationV1().Leases(Account.LeaseNamespace).List(ctx,
			metav1.ListOptions{LabelSelector: leases.GroupLabel + "=" + Account.Group})
		if err := errors.Join(err, p.restartKilled()); err != nil {
			return false, err
		}
		if groups := groupstatus.Describe(list.Items, time.Now()); len(groups) == 1 && done(groups[0]) {
			return true, nil
		}
	}
	return false, nil
}

// Await is Follow for something that must happen. It returns how long that took.
func (p *Pods) Await(ctx context.Context, what string, done func(groupstatus.Group) bool) (time.Duration, error) {
	const limit = 3 * time.Minute
	var last groupstatus.Group
	began := time.Now()
	happened, err := p.Follow(ctx, limit, func(g groupstatus.Group) bool {
		last = g
		return done(g)
	})
	if err == nil && !happened {
		err = fmt.Errorf("waiting %v for %s, with %d kills: %s", limit, what, p.Kills, last.Unsettled(0))
	}
	return time.Since(began), err
}

// Settled returns a condition for Await: so many replicas work on all objects, and none is moving.
func Settled(replicas int) func(groupstatus.Group) bool {
	return func(g groupstatus.Group) bool { return g.Unsettled(replicas) == "" }
}

// Point returns that of the i-th Site's namespace.
func Point(i int) uint64 { return keyspace.FNV1a.Sum(Key(i).Namespace) }

// TeamsIn counts the namespaces in some ranges.
func TeamsIn(ranges shard.Set) (n int) {
	for i := range Teams {
		if ranges.Contains(Point(i)) {
			n++
		}
	}
	return n
}
