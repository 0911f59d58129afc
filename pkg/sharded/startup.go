package sharded

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// defaultCacheSyncTimeout is controller-runtime's.
const defaultCacheSyncTimeout = 2 * time.Minute

// queueGrace is how long after the manager has started its runnables a guarded controller may take to make its queue.
// One that has no queue by then is assumed to be started later by other means, and is not waited for.
const queueGrace = time.Second

// startup follows the manager's start, so that the replica takes no share before it can work. It is a runnable.
type startup struct {
	// runningSince is when the manager's cache had synced, and it started its runnables.
	runningSince atomic.Pointer[time.Time]
	// unmade counts the guarded controllers that have not made their queues.
	unmade atomic.Int64
	// timeout is the longest CacheSyncTimeout of a guarded controller, in nanoseconds.
	timeout atomic.Int64
	// lastCheck points to the outcome of the cache's latest Check.
	lastCheck atomic.Pointer[error]
}

func (s *startup) NeedLeaderElection() bool { return false }

func (s *startup) Start(context.Context) error {
	s.runningSince.Store(new(time.Now()))
	return nil
}

func (s *startup) noteController(cacheSyncTimeout time.Duration) {
	s.unmade.Add(1)
	if int64(cacheSyncTimeout) > s.timeout.Load() {
		s.timeout.Store(int64(cacheSyncTimeout))
	}
}

// check is the coordinator's Check. The coordinator itself sees whether a controller that has a queue has started.
func (s *startup) check(context.Context) error {
	since := s.runningSince.Load()
	switch {
	case since == nil:
		return errors.New("the manager's cache has not synced")
	case s.unmade.Load() > 0 && time.Since(*since) < queueGrace:
		return errors.New("its controllers have not started")
	default:
		return nil
	}
}

// failIfNeverSynced stops the manager if a sharded type still cannot be listed after CacheSyncTimeout, as a plain
// manager's controller would. A sharded controller does not notice, because an informer with no ranges counts as
// synced.
func (m *shardedManager) failIfNeverSynced(ctx context.Context) {
	if !m.view.WaitForCacheSync(ctx) {
		return
	}
	timeout, began := time.Duration(m.startup.timeout.Load()), time.Now()
	err := wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(context.Context) (bool, error) {
		if m.coordinator.Ready(nil) == nil {
			return true, nil
		}
		if failure := m.startup.lastCheck.Load(); failure != nil && timeout > 0 && time.Since(began) > timeout {
			return false, *failure
		}
		return false, nil
	})
	if err != nil && ctx.Err() == nil {
		m.fail(fmt.Errorf("timed out waiting for the cache to sync after %v: %w", timeout, err))
	}
}
