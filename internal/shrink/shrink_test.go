package shrink

import (
	"runtime"
	"testing"
)

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestMapGivesMemoryBackAndKeepsTheRest(t *testing.T) {
	const size, every = 200_000, 1000
	var m Map[int, int]
	empty := liveHeap()
	for i := range size {
		m.Set(i, -i)
	}
	full := liveHeap() - empty
	for key := range m.All() {
		if key%every != 0 {
			m.Delete(key)
		}
	}
	if left := liveHeap() - empty; left > full/20 {
		t.Errorf("%d of %d bytes are left", left, full)
	}
	for i := 0; i < size; i += every {
		if value, found := m.Get(i); !found || value != -i || m.Len() != size/every {
			t.Fatalf("of %d entries, that of %d is %d, %v", m.Len(), i, value, found)
		}
	}
}
