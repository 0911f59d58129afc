package guard

import (
	"fmt"
	"slices"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/leases"
)

const (
	// lateStart is how long a controller that is added to a working replica may take to start.
	lateStart = 30 * time.Second
	// maxDutyBytes bounds the names of a replica's duties, which its Lease holds.
	maxDutyBytes = 48 << 10
)

// description is what a Set needs to know of any guard.
type description struct {
	name, duty string
	scope      func() string
	// unservedSince is zero once the queue has a worker.
	unservedSince time.Time
}

func (g *Guard[T]) describe() description {
	d := description{name: g.config.Name, duty: g.config.Duty, scope: g.config.Scope}
	if !g.HasWorker() {
		d.unservedSince = g.madeAt
	}
	return d
}

// Duties returns the Config.Duty of each guard, sorted.
func (s *Set) Duties() (duties []string) {
	for _, g := range s.members() {
		duties = append(duties, g.describe().duty)
	}
	slices.Sort(duties)
	return duties
}

// Scopes returns the leases.Member.Scopes of the guards whose Config.Scope is known.
func (s *Set) Scopes() map[string]string {
	byDuty := map[string][]string{}
	for _, g := range s.members() {
		if d := g.describe(); d.scope != nil {
			duty := leases.Digest(d.duty)
			byDuty[duty] = append(byDuty[duty], d.scope())
		}
	}
	digests := map[string]string{}
	for duty, scopes := range byDuty {
		if slices.Sort(scopes); scopes[0] != "" {
			digests[duty] = leases.Digest(fmt.Sprintf("%q", slices.Compact(scopes)))
		}
	}
	return digests
}

// Check fails if a queue has no worker. A controller starts its workers once its sources have synced.
func (s *Set) Check() error {
	size := 0
	for _, g := range s.members() {
		d := g.describe()
		if !d.unservedSince.IsZero() && (!s.started.Load() || time.Since(d.unservedSince) > lateStart) {
			return fmt.Errorf("the controller of the queue %q has not started", d.name)
		}
		size += len(d.duty)
	}
	if size > maxDutyBytes {
		return fmt.Errorf("the names of its queues take %d bytes, and the limit is %d", size, maxDutyBytes)
	}
	s.started.Store(true)
	return nil
}
