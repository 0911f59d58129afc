package sharded

import (
	"testing"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A read starts again when the freshness is replaced, and a lister on the leader awaits the widening at each use.
func TestWideningIsRecordedOnce(t *testing.T) {
	s := &store{shard: informer.NewShard(nil, shard.All(), informer.Options{}), widened: span{shard.All(), 1}}
	s.fresh.Store(&freshness{})
	await := func() *freshness {
		if err := s.awaitWidening(t.Context()); err != nil {
			t.Fatal(err)
		}
		return s.fresh.Load()
	}
	first := await()
	if !first.covers(anywhere, 1) {
		t.Error("the widened ranges are not fresh")
	}
	if await() != first {
		t.Error("the freshness was replaced again")
	}
}
