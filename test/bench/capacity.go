package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/sites"
)

const (
	capacitySites, capacityKey = 5000, 20 << 10
	// ample is a memory limit that nothing comes near.
	ample  = 1 << 30
	outage = 5 * time.Minute
)

// capacityLab runs the example that owns namespaces in cgroups.
type capacityLab struct {
	*sitesLab
	pods *sites.Pods
}

// replace ends the group, and starts n replicas of a new one.
func (l *capacityLab) replace(ctx context.Context, n int, limit int64, flags ...string) error {
	err := errors.Join(l.pods.Close(), l.forgetGroup(ctx, sites.Account.LeaseNamespace))
	l.pods, l.fleet.Args = sites.NewPods(l.fleet, l.client), flags
	for i := range n {
		err = errors.Join(err, l.pods.Start(fmt.Sprint("pod-", i), limit, ""))
	}
	return err
}

// need returns the bytes that one replica needs for all Sites that there are.
func (l *capacityLab) need(ctx context.Context) (float64, error) {
	metrics, metricsErr := freeAddress(ctx)
	profiles, profilesErr := freeAddress(ctx)
	err := l.replace(ctx, 1, ample, "--skip-first-wait", "--metrics-address", metrics, "--pprof-address", profiles)
	if err := errors.Join(metricsErr, profilesErr, err, l.awaitConvergence(ctx)); err != nil {
		return 0, err
	}
	time.Sleep(2 * time.Second)
	_, err = liveHeaps(ctx, []string{metrics}, []string{profiles})
	time.Sleep(6 * time.Second) // It measures every five.
	ratios, scrapeErr := scrape(ctx, []string{metrics}, "kubeshard_memory_ratio")
	return sum(ratios) * 0.9 * ample, errors.Join(err, scrapeErr)
}

func (l *capacityLab) loseTwoOfFour(ctx context.Context, limit int64, result *report) error {
	err := l.replace(ctx, 4, limit)
	if _, waitErr := l.pods.Await(ctx, "four shares", sites.Settled(4)); errors.Join(err, waitErr) != nil {
		return errors.Join(err, waitErr)
	}
	l.pods.Remove(l.pods.Running[0]).Kill()
	l.pods.Remove(l.pods.Running[0]).Kill()
	if _, err := l.pods.Await(ctx, "a shortage", func(g groupstatus.Group) bool { return g.NoRoom != "" }); err != nil {
		return err
	}
	least := sites.Teams
	changeErr := l.world.ChangeCertificate(ctx)
	_, err = l.pods.Follow(ctx, outage, func(g groupstatus.Group) bool {
		least = min(least, sites.Teams-sites.TeamsIn(g.Gaps.Points))
		return false
	})
	right, rightErr := l.world.Right(ctx)
	restartErr := errors.Join(l.pods.Restart("pod-0"), l.pods.Restart("pod-1"))
	took, waitErr := l.pods.Await(ctx, "workers", func(g groupstatus.Group) bool { return g.Gaps.Points.IsEmpty() })
	result.add(fmt.Sprintf("four replicas of %d MiB, which each hold 45%%; two are lost for five minutes", limit>>20),
		fmt.Sprintf("%d kills; at least %d namespaces have a worker, and %d%% of the Sites follow a change",
			l.pods.Kills, least, 100*right/capacitySites),
		verdict("no kill; the two keep working", l.pods.Kills == 0 && 2*right >= capacitySites))
	result.add("from their return until all objects have a worker", fmt.Sprintf("%.1f s", took.Seconds()),
		verdict("within 30 s", took < 30*time.Second))
	return errors.Join(changeErr, err, rightErr, restartErr, waitErr, l.awaitConvergence(ctx))
}

// mostHeld returns the most namespaces that any replica has been told to cache, or has claimed, while work ran.
func (l *capacityLab) mostHeld(ctx context.Context, work func() error) (most int, err error) {
	events, err := l.client.CoordinationV1().Leases(sites.Account.LeaseNamespace).Watch(ctx, metav1.ListOptions{})
	if err != nil {
		return 0, err
	}
	var watcher sync.WaitGroup
	watcher.Go(func() {
		claims := map[string]shard.Set{}
		for event := range events.ResultChan() {
			lease, isLease := event.Object.(*coordinationv1.Lease)
			if !isLease {
				continue
			}
			if member, err := leases.Read[leases.Member](lease); err == nil && member.Identity != "" {
				claims[lease.Name] = member.Claims.Set
				most = max(most, sites.TeamsIn(member.Claims.Union(member.Target.Set)))
			}
			for name, claimed := range claims {
				if _, order, _ := leases.ReadBulletin(lease, name); order != nil { // Other Leases have no orders.
					most = max(most, sites.TeamsIn(claimed.Union(order.Share.Set).Union(order.Prepare.Set)))
				}
			}
		}
	})
	err = work()
	events.Stop()
	watcher.Wait()
	return most, err
}

func addMostHeld(result *report, what string, most, replicas int) {
	shares := float64(most*replicas) / sites.Teams
	result.add(what, fmt.Sprintf("the most on one is %d namespaces, %.2f times its share", most, shares),
		verdict("at most 2×", shares <= 2))
}

// restartAll stops each replica within five seconds, and starts it again five seconds later.
func (l *capacityLab) restartAll(ctx context.Context, crash bool) (err error) {
	replicas, random := slices.Clone(l.pods.Running), rand.New(rand.NewPCG(1, 1))
	random.Shuffle(len(replicas), func(i, j int) { replicas[i], replicas[j] = replicas[j], replicas[i] })
	var stopping sync.WaitGroup
	defer stopping.Wait()
	pause := 5 * time.Second / time.Duration(len(replicas))
	for _, r := range replicas {
		if l.pods.Remove(r); crash {
			r.Kill()
		} else {
			stopping.Go(r.Stop)
		}
		time.Sleep(pause)
	}
	for _, r := range replicas {
		err = errors.Join(err, l.pods.Restart(r.Identity))
		time.Sleep(pause)
	}
	_, waitErr := l.pods.Await(ctx, "the new replicas", func(g groupstatus.Group) bool {
		return len(g.Replicas) == len(replicas) && sites.Settled(len(replicas))(g)
	})
	return errors.Join(err, waitErr)
}

func (l *capacityLab) restartEight(ctx context.Context, result *report) error {
	err := l.replace(ctx, 8, ample)
	_, waitErr := l.pods.Await(ctx, "eight shares", sites.Settled(8))
	for _, how := range []string{"stop", "crash"} {
		if err = errors.Join(err, waitErr); err == nil {
			var most int
			most, err = l.mostHeld(ctx, func() error { return l.restartAll(ctx, how == "crash") })
			addMostHeld(result, "all of 8 replicas "+how+" and start again within 10 s", most, 8)
		}
	}
	return err
}

func (l *capacityLab) startSixteen(ctx context.Context, result *report) error {
	const replicas = 16
	if err := l.replace(ctx, 0, ample); err != nil {
		return err
	}
	began := time.Now()
	var took time.Duration
	most, err := l.mostHeld(ctx, func() error {
		err := l.replace(ctx, replicas, ample)
		_, waitErr := l.pods.Await(ctx, "even shares", func(g groupstatus.Group) bool {
			return g.Gaps.Points.IsEmpty() && !slices.ContainsFunc(g.Replicas, func(r groupstatus.Replica) bool {
				return sites.TeamsIn(r.Owns.Points) > sites.Teams/replicas+1
			})
		})
		took = time.Since(began)
		return errors.Join(err, waitErr)
	})
	addMostHeld(result, "a first start of 16", most, replicas)
	result.add("the same, until all objects have a worker and none has more than 7 namespaces",
		fmt.Sprintf("%.1f s", took.Seconds()), verdict("within 30 s", took < 30*time.Second))
	return err
}

func capacitySuite(ctx context.Context, c config) (_ *report, err error) {
	base, err := newLab(ctx, c)
	if err != nil {
		return nil, err
	}
	defer base.close()
	l := &capacityLab{}
	if l.sitesLab, err = newSitesLab(ctx, base, stockNext); err != nil {
		return nil, err
	}
	l.pods, l.world.KeySize = sites.NewPods(l.fleet, l.client), capacityKey
	defer func() { err = errors.Join(err, l.pods.Close()) }()
	idle, idleErr := l.need(ctx)
	populateErr := l.world.Populate(ctx, capacitySites)
	all, err := l.need(ctx)
	if err := errors.Join(idleErr, populateErr, err); err != nil {
		return nil, err
	}
	logf("a replica needs %.0f MB with no Sites, and %.0f MB with all", idle/1e6, all/1e6)
	result := newReport("case", "result", "target")
	// At this limit, 45% of the objects are the most that a replica takes.
	if err := l.loseTwoOfFour(ctx, int64((idle+0.45*(all-idle))/0.9/memory.Ceiling), result); err != nil {
		return nil, err
	}
	return result, errors.Join(l.restartEight(ctx, result), l.startSixteen(ctx, result))
}
