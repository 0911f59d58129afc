package memory

import (
	"runtime"
	"runtime/debug"
	"testing"
	"testing/synctest"
	"time"
)

const testLimit = 100 << 20

func adoptLimit(t *testing.T) {
	before := debug.SetMemoryLimit(testLimit)
	t.Cleanup(func() {
		debug.SetMemoryLimit(before)
		limit.Store(0)
	})
	if err := Adopt(); err != nil {
		t.Fatal(err)
	}
}

func TestUseCountsWhatIsLiveAndNotGarbage(t *testing.T) {
	if Read() != (Use{}) {
		t.Errorf("before Adopt, the use is %v", Read())
	}
	adoptLimit(t)
	runtime.GC()
	idle, objects := Read().Live, make([]byte, testLimit/2)
	runtime.GC()
	if grown := Read().Live - idle; grown < 0.48 || grown > 0.54 {
		t.Errorf("half the limit shows as %.2f", grown)
	}
	runtime.KeepAlive(objects)
	runtime.GC()
	if grown := Read().Live - idle; grown > 0.04 {
		t.Errorf("%.2f stays after a collection", grown)
	}
}

func TestReserveLowersTheRuntimesLimitAndCanBeUndone(t *testing.T) {
	adoptLimit(t)
	for _, part := range []float64{0.25, 0.25, 0.5, 0} {
		Reserve(part)
		if err := Adopt(); err != nil {
			t.Fatal(err)
		}
		if got := debug.SetMemoryLimit(-1); got != int64((1-part)*testLimit) || limit.Load() != testLimit {
			t.Errorf("with %v reserved, the runtime may use %d of %d", part, got, limit.Load())
		}
	}
}

func TestBrakeHoldsAListOnlyInDangerAndNotForEver(t *testing.T) {
	adoptLimit(t)
	synctest.Test(t, func(t *testing.T) {
		var brake Brake
		began := time.Now()
		brake.Wait(t.Context())
		safe, objects := time.Since(began), make([]byte, testLimit)
		runtime.GC()
		brake.Wait(t.Context())
		brake.Wait(t.Context())
		if safe != 0 || time.Since(began) != longestPause {
			t.Errorf("it paused for %v when safe, and for %v in danger", safe, time.Since(began))
		}
		runtime.KeepAlive(objects)
	})
	runtime.GC()
}
