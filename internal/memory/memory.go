// Package memory knows how much memory the process may use, and how much of that it needs.
package memory

import (
	"context"
	"errors"
	"math"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// These are fractions of the limit. A replica takes on no more above Ceiling, and gives objects up above Danger.
const Ceiling, Danger = 0.8, 0.9

// cgroupPart is how much of a cgroup's limit Go may use. The kernel charges the program's text and its sockets too.
const cgroupPart = 0.9

// limit is in bytes. It is zero if there is none, or if Adopt has not been called.
var limit atomic.Int64

// soft is the runtime's memory limit: as the program or its user set it, and as this package left it.
var soft struct {
	sync.Mutex
	own, left int64
	// reserved is the part of the limit that the runtime is not to use.
	reserved float64
}

// Adopt finds the limit, which is the lower of GOMEMLIMIT and most of the cgroup's. It makes that the runtime's own, or
// garbage could end a process whose objects fit. Call it from time to time, since a pod can be resized.
func Adopt() error {
	bytes, err := memlimit.FromCgroup()
	if errors.Is(err, memlimit.ErrNoLimit) || errors.Is(err, memlimit.ErrNoCgroup) ||
		errors.Is(err, memlimit.ErrCgroupsNotSupported) {
		bytes, err = 0, nil
	}
	soft.Lock()
	defer soft.Unlock()
	if now := debug.SetMemoryLimit(-1); now != soft.left {
		soft.own = now
	}
	soft.left = soft.own
	if err == nil && bytes > 0 {
		soft.left = min(soft.own, int64(cgroupPart*float64(bytes)))
	}
	limit.Store(soft.left % math.MaxInt64) // The runtime's value for no limit becomes zero.
	soft.left -= int64(soft.reserved * float64(limit.Load()))
	debug.SetMemoryLimit(soft.left)
	return err
}

// Reserve sets a part of the limit aside for memory that Go does not know of, so that garbage does not fill it. It
// takes effect at the next Adopt. A Use stays a fraction of the whole limit.
func Reserve(part float64) {
	soft.Lock()
	defer soft.Unlock()
	soft.reserved = part
}

// Use is the process's memory in fractions of its limit. It is zero if there is no limit.
type Use struct {
	// Live is what the last garbage collection found to be needed, with the runtime's own memory.
	Live float64
	// AtMost also counts all that has been allocated since.
	AtMost float64
}

// Read is cheap, and does not wait for the garbage collector.
func Read() Use {
	bytes := float64(limit.Load())
	if bytes == 0 {
		return Use{}
	}
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/objects:bytes"}, {Name: "/memory/classes/total:bytes"},
		{Name: "/memory/classes/heap/released:bytes"}, {Name: "/memory/classes/heap/free:bytes"},
		{Name: "/memory/classes/heap/unused:bytes"},
	}
	metrics.Read(samples)
	value := func(i int) float64 { return float64(samples[i].Value.Uint64()) / bytes }
	live, objects, atMost := value(0), value(1), value(2)-value(3)-value(4)-value(5)
	return Use{Live: atMost - objects + live, AtMost: atMost}
}

// longestPause is enough for a replica to hand over what it has no room for.
const longestPause = 20 * time.Second

// A Brake holds one list back while the process is in danger, so that the replica can give ranges up before it is
// killed. If that does not happen, the list goes on.
type Brake struct{ paused time.Duration }

// Wait is called between pages.
func (b *Brake) Wait(ctx context.Context) {
	const pause = 50 * time.Millisecond
	for ; b.paused < longestPause && ctx.Err() == nil && Read().Live > Danger; b.paused += pause {
		time.Sleep(pause)
	}
}
