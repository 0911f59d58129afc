package guard

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// slowCache takes a second to catch up, and its event handlers are half a minute behind.
type slowCache struct{ ranges shard.Set }

func (c *slowCache) SetRanges(ranges shard.Set) { c.ranges = ranges }

func (*slowCache) CatchUp(context.Context, shard.Set) error {
	time.Sleep(time.Second)
	return nil
}

func (*slowCache) WaitForHandlers(context.Context) error {
	time.Sleep(30 * time.Second)
	return nil
}

// handoverCounter is a guard with no requests.
type handoverCounter struct {
	member
	handovers int
}

func (*handoverCounter) release(shard.Set) {}

func (g *handoverCounter) forwarder(shard.Set, bool) func() {
	g.handovers++
	return func() {}
}

// After the loss of its Lease a replica goes on caching its ranges, and may hear of deletions that no other does.
func TestRangeThatIsDroppedLaterThanItIsLostIsHandedOverAgain(t *testing.T) {
	for delay, want := range map[time.Duration]int{0: 1, 10 * time.Second: 2, time.Hour: 2} {
		synctest.Test(t, func(t *testing.T) {
			cache, guard := &slowCache{}, &handoverCounter{}
			s := NewSet(nil, cache, nil, "g", nil)
			defer s.stop()
			s.add(guard)
			s.SetRanges(shard.All())
			s.Synced(shard.All())
			s.Lost(shard.All())
			time.Sleep(delay)
			s.SetRanges(shard.None())
			s.handing.Wait()
			if guard.handovers != want || !cache.ranges.IsEmpty() {
				t.Errorf("dropped after %v: %d handovers, want %d; still cached: %v", delay, guard.handovers, want, cache.ranges)
			}
		})
	}
}
