package capacity

import (
	"testing"
	"time"

	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A replica that joins again keeps its cache, but has to be told anew that it is synced.
func TestCacheThatIsNotKnownToBeSyncedIsNotEmpty(t *testing.T) {
	in, now, half := Intake{LeaseDuration: time.Second}, time.Now(), shard.NewSet(shard.Range{Last: 1<<63 - 1})
	advance := func(live float64, synced shard.Set) { in.Advance(now, memory.Use{Live: live, AtMost: live}, synced) }
	const tight = (nearlyFull + memory.Ceiling) / 2
	in.Offer(half, shard.None(), 0)
	advance(0.1, shard.None())
	advance(tight, half)

	in.Offer(shard.All(), shard.None(), 0)
	advance(tight, shard.None())
	advance(memory.Danger, shard.None())
	in.Met(now, nil)
	advance(tight, shard.None())
	if in.Unbounded() || !in.Full() || !in.Taken().Equal(half) {
		t.Errorf("it takes %v; unbounded: %v, full: %v", in.Taken(), in.Unbounded(), in.Full())
	}
}
