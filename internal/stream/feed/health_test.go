package feed

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

func TestOnlyALastingRunOfFailuresIsUnhealthy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, failure := &Feed{desired: shard.All()}, errors.New("refused")
		for i, step := range []struct {
			fails, works bool
			wait         time.Duration
			want         error
		}{
			{fails: true, wait: 10 * time.Second},
			{wait: time.Minute},
			{fails: true, wait: 3 * time.Second},
			{fails: true, wait: 3 * time.Second},
			{fails: true, wait: 3 * time.Second, want: failure},
			{works: true, want: failure}, // The next event may fail again.
			{wait: 2 * time.Second},
		} {
			if step.fails {
				f.health.failed(failure)
			}
			if step.works {
				f.health.worked()
			}
			time.Sleep(step.wait)
			if err := f.Check(t.Context()); !errors.Is(err, step.want) {
				t.Errorf("step %d: got %v, want %v", i, err, step.want)
			}
		}
	})
}
