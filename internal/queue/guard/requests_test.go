package guard

import (
	"context"
	"slices"
	"testing"
	"time"

	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type noCache struct{}

func (noCache) SetRanges(shard.Set)                      {}
func (noCache) CatchUp(context.Context, shard.Set) error { return nil }

// Work is admitted a moment before the gain looks for parked requests. A worker may take the item in between.
func TestRequestThatOvertakesAParkedOneHasItsPriority(t *testing.T) {
	admitter := ownership.NewAdmitter(ownership.SystemClock{}, func() {})
	set := NewSet(func() *ownership.Admitter { return admitter }, noCache{}, nil)
	var priorities []int
	g := New(set, Config[cache.ObjectName]{
		PointOf: func(cache.ObjectName) uint64 { return 0 },
		NameOf:  func(name cache.ObjectName) cache.ObjectName { return name },
		Enqueue: func(_ cache.ObjectName, how Request) { priorities = append(priorities, how.Priority) },
	})
	item := cache.NewObjectName("team", "site")
	set.SetRanges(shard.All())
	g.Add(item, Request{Priority: 7}, Origin{})
	admitter.Extend(time.Now().Add(time.Hour))
	admitter.Open(shard.All(), 1)
	g.Add(item, Request{Priority: -100}, Origin{})
	if !slices.Equal(priorities, []int{7}) {
		t.Errorf("the item was enqueued with the priorities %v", priorities)
	}
}
