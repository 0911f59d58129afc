package library

import (
	"flag"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/test/internal/memserver"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var (
	only    = flag.String("only", "", "run only the tests on the model, or only those on a server: model, or server")
	forReal = flag.Bool("real", false, "run the model's tests on a real server, in real time, with the default timings")
)

// models holds the *memserver.Server of each *testing.T that runs in one.
var models sync.Map

func modelOf(t *testing.T) *memserver.Server {
	model, _ := models.Load(t)
	server, _ := model.(*memserver.Server)
	return server
}

// inModel runs a test on a server in memory and on fake time, which moves only when all goroutines wait. A sleep then
// puts events in order for certain, and costs nothing. The test fails if it leaves a goroutine behind.
func inModel(t *testing.T, kind memserver.Kind, seed uint64, test func(*testing.T)) {
	if *only == "server" || *forReal {
		t.Skip("it runs on the model")
	}
	synctest.Test(t, func(t *testing.T) {
		models.Store(t, memserver.New(kind, seed))
		t.Cleanup(func() {
			time.Sleep(time.Hour) // Goroutines that only wait for a timer are no leak.
			models.Delete(t)
		})
		test(t)
	})
}

// modelled runs a test in the model of each kind of server, or with -short of a stock one. With -real it runs on the
// real server.
func modelled(t *testing.T, test func(*testing.T)) {
	if *forReal {
		t.Parallel()
		test(t)
		return
	}
	kinds := []memserver.Kind{memserver.Stock, memserver.Patched}
	if testing.Short() {
		kinds = kinds[:1]
	}
	for _, kind := range kinds {
		t.Run(string(kind), func(t *testing.T) { inModel(t, kind, *Seed, test) })
	}
}

// onShardedModel runs a test that has no control.
func onShardedModel(t *testing.T, test func(*scene)) {
	modelled(t, func(t *testing.T) { test(newScene(t, false)) })
}

// onBothModels is onBothWithKeys in the model. Without keys it uses the default.
func onBothModels(t *testing.T, test func(*scene), keys ...shard.Key) {
	if *forReal {
		t.Parallel()
	}
	t.Run("plain", func(t *testing.T) { modelled(t, func(t *testing.T) { test(newScene(t, true)) }) })
	if len(keys) == 0 {
		keys = []shard.Key{shard.NamespacedName}
	}
	for _, key := range keys {
		t.Run(string(key), func(t *testing.T) {
			onShardedModel(t, func(s *scene) {
				s.options.Key = key
				test(s)
			})
		})
	}
}
