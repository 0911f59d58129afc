package guard

import (
	"context"
	"slices"
	"testing"
	"time"

	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/group/ownership"
	"github.com/kubeshard/kubeshard/internal/queue/mailbox"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type noCache struct{}

func (noCache) SetRanges(shard.Set)                      {}
func (noCache) CatchUp(context.Context, shard.Set) error { return nil }

type noObjects struct{ Objects }

func (noObjects) Point(cache.ObjectName) (point uint64, found bool) { return 0, false }

type outbox struct {
	Mail
	letters []mailbox.Letter
}

func (o *outbox) Post(letters ...mailbox.Letter) { o.letters = append(o.letters, letters...) }

// Under the UID key, the request is then placed by its name, at a replica that has never heard of the object.
func TestDeletionThatLeavesTheQueueDuringAHandoffIsForwarded(t *testing.T) {
	const point = 7
	admitter, mail := ownership.NewAdmitter(ownership.SystemClock{}, func() {}), &outbox{}
	locator, err := shard.NewLocator(shard.UID, "")
	if err != nil {
		t.Fatal(err)
	}
	g := New(NewSet(func() *ownership.Admitter { return admitter }, noCache{}, mail), Config[cache.ObjectName]{
		Locator: locator, Objects: noObjects{},
		NameOf:  func(name cache.ObjectName) cache.ObjectName { return name },
		Enqueue: func(cache.ObjectName, Request) {}, Forget: func(cache.ObjectName) {},
		Find: func(cache.ObjectName) (uint64, bool, error) { return 0, false, nil },
	})
	item, ranges := cache.NewObjectName("team", "site"), shard.NewSet(shard.Range{First: point, Last: point})
	admitter.Extend(time.Now().Add(time.Hour))
	admitter.Open(ranges, 1)
	g.Add(item, Request{}, Origin{Shared: true, Place: func(cache.ObjectName) (uint64, bool) { return point, true }})
	admitter.Close(ranges)
	if g.Admit(item) {
		t.Fatal("the item was admitted in a closed range")
	}
	g.lost(ranges)
	if len(mail.letters) != 1 || mail.letters[0].Name != item.Name {
		t.Errorf("the letters are %+v", mail.letters)
	}
}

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
