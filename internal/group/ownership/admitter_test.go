package ownership

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeshard/kubeshard/internal/group/slots"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

var firstSlot = shard.NewSet(slots.Run{}.Range())

func openAdmitter() *Admitter {
	a := NewAdmitter(SystemClock{}, func() {})
	a.Extend(time.Now().Add(10 * time.Second))
	a.Open(firstSlot, 7)
	a.Open(shard.All().Difference(firstSlot), 8)
	return a
}

func TestALateRenewalDoesNotReopenTheAdmitter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := openAdmitter()
		ctx, done, _ := a.Begin(t.Context(), 0)
		defer done()
		time.Sleep(9 * time.Second)
		a.Extend(time.Now().Add(10 * time.Second))
		time.Sleep(9 * time.Second)
		if ctx.Err() != nil || !a.Owns(0) {
			t.Fatal("a renewal in time did not keep the admitter open")
		}
		time.Sleep(time.Second)
		a.Extend(time.Now().Add(10 * time.Second))
		a.Open(shard.All(), 9)
		if ctx.Err() == nil || !errors.Is(context.Cause(ctx), ErrLeaseLost) || a.Owns(0) || !a.Expired() {
			t.Errorf("cause %v; owns: %v", context.Cause(ctx), a.Owns(0))
		}
	})
}

func TestTenureOutlastsWorkAndEndsWithItsSlot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type key struct{}
		a := openAdmitter()
		var tenures []context.Context
		for value, point := range []uint64{0, 1, 1 << 63} {
			work, done, _ := a.Begin(context.Background(), point)
			tenures = append(tenures, Tenure(context.WithValue(t.Context(), key{}, value), work))
			done()
		}
		if token, _ := Token(tenures[1]); token != 7 || tenures[1].Value(key{}) != 1 || tenures[1].Err() != nil ||
			len(a.work) != 0 || len(a.tenures[t.Context().Done()].spans) != 2 {
			t.Errorf("after the work: token %d, value %v, error %v, %d tenures",
				token, tenures[1].Value(key{}), tenures[1].Err(), len(a.tenures))
		}
		a.Cancel(firstSlot, ErrReleased)
		if !errors.Is(context.Cause(tenures[0]), ErrReleased) || tenures[1].Err() == nil || tenures[2].Err() != nil {
			t.Errorf("after the release: %v, %v and %v", context.Cause(tenures[0]), tenures[1].Err(), tenures[2].Err())
		}
	})
}

func TestEachPartOfASlotHasItsOwnToken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := openAdmitter()
		gained := shard.NewSet(shard.Range{First: 1, Last: 1})
		a.Close(gained)
		a.Open(gained, 500)
		for point, want := range []uint64{7, 500} {
			work, done, _ := a.Begin(context.Background(), uint64(point))
			if token, _ := Token(Tenure(t.Context(), work)); token != want {
				t.Errorf("point %d has the token %d, want %d", point, token, want)
			}
			done()
		}
	})
}

func TestUntilHandoffEndsBeforeTheWorkMust(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := openAdmitter()
		leaving, doneLeaving, _ := a.Begin(context.Background(), 0)
		defer doneLeaving()
		staying, doneStaying, _ := a.Begin(context.Background(), 1<<63)
		before, other := UntilHandoff(Tenure(t.Context(), leaving)), UntilHandoff(Tenure(t.Context(), staying))
		a.Close(firstSlot)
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

func TestWorkHoldsUpOnlyThePointsThatShareItsSpan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, one := openAdmitter(), shard.NewSet(shard.Range{First: 1, Last: 1})
		work, done, _ := a.Begin(context.Background(), 1)
		defer done()
		long := Tenure(t.Context(), work)
		a.Close(firstSlot)
		a.Cancel(firstSlot.Difference(a.Busy()), ErrReleased)
		if !a.Busy().Equal(one) || long.Err() != nil {
			t.Errorf("alone in its slot: %v is busy, and its context has the error %v", a.Busy(), long.Err())
		}

		a.Open(firstSlot, 9)
		neighbour, neighbourDone, _ := a.Begin(context.Background(), 2)
		Tenure(t.Context(), neighbour)
		neighbourDone()
		a.Close(one)
		if !a.Busy().Equal(firstSlot) {
			t.Errorf("with a neighbour that may have kept its context: %v is busy", a.Busy())
		}
		a.Cancel(one, ErrDrainTimeout)
		if bystanders := a.TakeBystanders(); !a.Busy().Equal(one) || !bystanders.Equal(firstSlot.Difference(one)) {
			t.Errorf("once it is cancelled: %v is busy, and the bystanders are %v", a.Busy(), bystanders)
		}
	})
}
