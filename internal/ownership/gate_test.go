package ownership

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeshard/kubeshard/internal/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

var firstSlot = shard.NewSet(slots.Run{}.Range())

func openGate() *Gate {
	g := NewGate(SystemClock{}, func() {})
	g.Extend(time.Now().Add(10 * time.Second))
	g.Open(firstSlot, 7)
	g.Open(shard.All().Difference(firstSlot), 8)
	return g
}

func TestALateRenewalDoesNotReopenTheGate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := openGate()
		ctx, done, _ := g.Begin(t.Context(), 0)
		defer done()
		time.Sleep(9 * time.Second)
		g.Extend(time.Now().Add(10 * time.Second))
		time.Sleep(9 * time.Second)
		if ctx.Err() != nil || !g.Owns(0) {
			t.Fatal("a renewal in time did not keep the gate open")
		}
		time.Sleep(time.Second)
		g.Extend(time.Now().Add(10 * time.Second))
		g.Open(shard.All(), 9)
		if ctx.Err() == nil || !errors.Is(context.Cause(ctx), ErrLeaseLost) || g.Owns(0) || !g.Expired() {
			t.Errorf("cause %v; owns: %v", context.Cause(ctx), g.Owns(0))
		}
	})
}

func TestTenureOutlastsWorkAndEndsWithItsSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type key struct{}
		g := openGate()
		var tenures []context.Context
		for value, point := range []uint64{0, 1, 1 << 63} {
			work, done, _ := g.Begin(context.Background(), point)
			tenures = append(tenures, Tenure(context.WithValue(t.Context(), key{}, value), work))
			done()
		}
		if token, _ := Token(tenures[1]); token != 7 || tenures[1].Value(key{}) != 1 || tenures[1].Err() != nil ||
			len(g.work) != 0 || len(g.tenures) != 2 {
			t.Errorf("after the work: token %d, value %v, error %v, %d tenures",
				token, tenures[1].Value(key{}), tenures[1].Err(), len(g.tenures))
		}
		g.Cancel(firstSlot, ErrReleased)
		if !errors.Is(context.Cause(tenures[0]), ErrReleased) || tenures[1].Err() == nil || tenures[2].Err() != nil {
			t.Errorf("after the release: %v, %v and %v", context.Cause(tenures[0]), tenures[1].Err(), tenures[2].Err())
		}
	})
}

func TestEachPartOfASlotHasItsOwnToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := openGate()
		gained := shard.NewSet(shard.Range{First: 1, Last: 1})
		g.Close(gained)
		g.Open(gained, 500)
		for point, want := range []uint64{7, 500} {
			work, done, _ := g.Begin(context.Background(), uint64(point))
			if token, _ := Token(Tenure(t.Context(), work)); token != want {
				t.Errorf("point %d has the token %d, want %d", point, token, want)
			}
			done()
		}
	})
}

func TestUntilHandoffEndsBeforeTheWorkMust(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := openGate()
		leaving, doneLeaving, _ := g.Begin(context.Background(), 0)
		defer doneLeaving()
		staying, doneStaying, _ := g.Begin(context.Background(), 1<<63)
		before, other := UntilHandoff(Tenure(t.Context(), leaving)), UntilHandoff(Tenure(t.Context(), staying))
		g.Close(firstSlot)
		for _, ctx := range []context.Context{before, UntilHandoff(leaving)} {
			if !errors.Is(context.Cause(ctx), ErrReleased) {
				t.Errorf("the cause is %v", context.Cause(ctx))
			}
		}
		if leaving.Err() != nil || other.Err() != nil {
			t.Errorf("the work itself ended with %v, and other work was interrupted with %v", leaving.Err(), other.Err())
		}
		doneStaying()
		if other.Err() == nil {
			t.Error("the context outlasts its work")
		}
	})
}
