package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/examples/sites/api"
	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/test/internal/sites"
	"github.com/kubeshard/kubeshard/test/internal/tcpproxy"
)

// plainProcess stands for the unsharded example, where a number of replicas is asked for.
const plainProcess = 0

// sitesLab runs the example that owns namespaces, behind a proxy that counts its bytes.
type sitesLab struct {
	*server
	world             *sites.World
	fleet             *bundles.Fleet
	proxy             *tcpproxy.Proxy
	metrics, profiles []string
	random            *rand.Rand
}

func newSitesLab(ctx context.Context, base *lab, binary string, flags ...string) (_ *sitesLab, err error) {
	l := &sitesLab{random: rand.New(rand.NewPCG(1, 1))}
	if l.server, err = base.start(ctx, binary, 0, flags...); err != nil {
		return nil, err
	}
	l.fleet = &bundles.Fleet{As: sites.Account, Binary: base.binary("example-sites"), Dir: base.dir, Server: l.Server}
	if l.proxy, err = tcpproxy.Start(ctx, l.Address()); err != nil {
		return nil, err
	}
	l.world, err = sites.Install(ctx, l.Config(), base.root)
	return l, err
}

func (l *sitesLab) close() {
	l.fleet.Kill()
	l.Kill()
}

func (l *sitesLab) addReplica(ctx context.Context, flags ...string) error {
	metrics, metricsErr := freeAddress(ctx)
	profiles, profilesErr := freeAddress(ctx)
	l.metrics, l.profiles = append(l.metrics, metrics), append(l.profiles, profiles)
	l.fleet.Args = slices.Concat(flags, []string{"--metrics-address", metrics, "--pprof-address", profiles})
	_, err := l.fleet.Add(l.proxy.Address())
	return errors.Join(metricsErr, profilesErr, err)
}

// start replaces the group with a new one, and returns once that has reconciled every Site.
func (l *sitesLab) start(ctx context.Context, replicas int, flags ...string) error {
	l.fleet.Kill()
	l.metrics, l.profiles = nil, nil
	if replicas == plainProcess {
		flags = append(flags, "--plain")
	}
	err := l.forgetGroup(ctx, sites.Account.LeaseNamespace)
	for range max(replicas, 1) {
		err = errors.Join(err, l.addReplica(ctx, flags...))
	}
	if err == nil && replicas != plainProcess {
		err = l.awaitShares(ctx)
	}
	if err != nil {
		return err
	}
	last := -1.0
	return until(ctx, func() (bool, error) {
		time.Sleep(3 * time.Second)
		each, err := scrape(ctx, l.metrics, "controller_runtime_reconcile_total")
		done := err == nil && sum(each) == last && last > float64(l.world.Sites)
		last = sum(each)
		return done, l.fleet.Crashed()
	})
}

func (l *sitesLab) awaitShares(ctx context.Context) error {
	return until(ctx, func() (bool, error) {
		time.Sleep(time.Second)
		return sites.AllWork(ctx, l.client, l.fleet.Identities()) == nil, l.fleet.Crashed()
	})
}

func (l *sitesLab) awaitConvergence(ctx context.Context) error {
	return until(ctx, func() (bool, error) {
		time.Sleep(time.Second)
		return l.world.Converged(ctx) == nil, l.fleet.Crashed()
	})
}

// receivedDuring returns the bytes that all replicas receive while work runs.
func (l *sitesLab) receivedDuring(work func() error) (float64, error) {
	before := l.proxy.Received()
	err := work()
	return float64(l.proxy.Received() - before), err
}

// requests counts those that the server has answered for the example's types.
func (l *sitesLab) requests(ctx context.Context) (count float64, err error) {
	metrics, err := l.Metrics(ctx)
	for _, resource := range []string{"sites", "authorities", "secrets"} {
		count += metrics.Sum("apiserver_request_total", "resource="+resource)
	}
	return count, err
}

// change gives random Sites new keys at a steady rate. It returns how long each took to show in its Site's status.
func (l *sitesLab) change(ctx context.Context, perSecond float64, period time.Duration) (seconds []float64, err error) {
	ctx, cancel := context.WithTimeout(ctx, period+time.Minute)
	defer cancel()
	var now api.SiteList
	if err := l.world.List(ctx, &now, client.Limit(1)); err != nil {
		return nil, err
	}
	events, err := l.world.Watch(ctx, &api.SiteList{},
		&client.ListOptions{Raw: &metav1.ListOptions{ResourceVersion: now.ResourceVersion}})
	if err != nil {
		return nil, err
	}
	defer events.Stop()
	chosen := l.random.Perm(l.world.Sites)[:min(int(perSecond*period.Seconds()), l.world.Sites)]
	var sentAt sync.Map // by the fingerprint that is expected
	var writers errgroup.Group
	for i, site := range chosen {
		writers.Go(func() error {
			time.Sleep(time.Duration(float64(i) / perSecond * float64(time.Second)))
			return l.world.ChangeKey(ctx, site, func(fingerprint string) { sentAt.Store(fingerprint, time.Now()) })
		})
	}
	for len(seconds) < len(chosen) {
		site, open := (<-events.ResultChan()).Object.(*api.Site)
		if !open {
			return nil, errors.Join(fmt.Errorf("%d of %d changes were served", len(seconds), len(chosen)), writers.Wait())
		}
		if at, expected := sentAt.LoadAndDelete(site.Status.Fingerprint); expected {
			seconds = append(seconds, time.Since(at.(time.Time)).Seconds())
		}
	}
	return seconds, writers.Wait()
}

func sum(values []float64) (total float64) {
	for _, value := range values {
		total += value
	}
	return total
}
