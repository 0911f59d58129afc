package sharded

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kubeshard/kubeshard/internal/objectcache"
	"github.com/kubeshard/kubeshard/internal/queue/guard"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// guardedController is a guarded of any request type.
type guardedController interface {
	reconciles() *objectcache.Store
	// reachesAcross reports whether an event in one replica's namespace may concern an object in another's.
	reachesAcross() bool
	gained(guard.Gain)
}

func (m *shardedManager) addController(g guardedController) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.controllers = append(m.controllers, g)
}

func (m *shardedManager) guardedControllers() []guardedController {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.controllers)
}

// released calls Options.OnRelease once for each reconciled object in the ranges: in the form that Options.For names,
// or else in that of the type's first controller.
func (m *shardedManager) released(ranges shard.Set) {
	if m.options.OnRelease == nil {
		return
	}
	stores := map[schema.GroupKind]*objectcache.Store{}
	for _, g := range slices.Backward(m.guardedControllers()) {
		stores[g.reconciles().Kind.GVK.GroupKind()] = g.reconciles()
	}
	for _, k := range m.cache.Listed() {
		if k.Reconciled {
			stores[k.GVK.GroupKind()] = m.cache.Declared(k)
		}
	}
	for _, s := range stores {
		release(s, ranges, m.options.OnRelease)
	}
}

// prepare makes the informers of the reconciled types. That of a type in Options.For has the form of its controllers,
// and the form that the options name only if it has none, or if Options.OnRelease needs that.
func (m *shardedManager) prepare(ctx context.Context) error {
	for _, k := range m.cache.Listed() {
		guarded := slices.ContainsFunc(m.guardedControllers(), func(g guardedController) bool {
			return g.reconciles().Kind == k
		})
		if k.Reconciled && (!guarded || m.options.OnRelease != nil) {
			m.cache.Declared(k)
		}
		if k.Reconciled && !guarded {
			m.logger.Error(nil,
				"No sharded controller reconciles this type in sharded.Options.For, unless one is added later",
				"type", k.GVK.GroupKind().String(),
				"fix", "build its controller with sharded.NewControllerManagedBy or sharded.Guard, or take it out of For")
		}
	}
	if m.cache.ByNamespace() && len(m.guardedControllers()) == 0 {
		m.logger.Error(nil, "No controller is sharded, unless one is added later",
			"fix", "build the controllers with sharded.NewControllerManagedBy or sharded.Guard")
	}
	return m.cache.Prepare(ctx)
}
