package guard

import (
	"fmt"
	"slices"
	"time"
)

// lateStart is how long a controller that is added to a working replica may take to start.
const lateStart = 30 * time.Second

func (g *Guard[T]) duty() string { return g.config.Duty }

func (g *Guard[T]) unservedSince() time.Time {
	if g.served.Load() {
		return time.Time{}
	}
	return g.madeAt
}

// Duties returns the Config.Duty of each guard, sorted.
func (s *Set) Duties() (duties []string) {
	for _, g := range s.members() {
		duties = append(duties, g.duty())
	}
	slices.Sort(duties)
	return duties
}

// Check fails if a queue has no worker. A controller starts its workers once its sources have synced.
func (s *Set) Check() error {
	for _, g := range s.members() {
		since := g.unservedSince()
		if !since.IsZero() && (!s.started.Load() || time.Since(since) > lateStart) {
			return fmt.Errorf("the controller of the queue %q has not started", g.name())
		}
	}
	s.started.Store(true)
	return nil
}
