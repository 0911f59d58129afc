package source

import (
	"testing"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

func TestCoarsenFillsTheSmallestGaps(t *testing.T) {
	r := func(first, last uint64) shard.Range { return shard.Range{First: first, Last: last} }
	set := shard.NewSet(r(0, 1), r(10, 11), r(13, 14), r(100, 101))
	for limit, want := range map[int]shard.Set{
		4: set, 3: shard.NewSet(r(0, 1), r(10, 14), r(100, 101)), 1: shard.NewSet(r(0, 101)),
	} {
		if got := coarsen(set, limit); !got.Equal(want) {
			t.Errorf("limit %d: got %v, want %v", limit, got, want)
		}
	}
}
