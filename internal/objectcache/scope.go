package objectcache

import (
	"context"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
)

// OwnChildren is sharded.OwnChildren.
func OwnChildren(ctx context.Context) context.Context {
	return context.WithValue(ctx, ownChildrenKey{}, true)
}

type ownChildrenKey struct{}

// ShardOnly is sharded.ShardOnly.
func ShardOnly(ctx context.Context) context.Context {
	return context.WithValue(ctx, shardOnlyKey{}, true)
}

type shardOnlyKey struct{}

// isShardOnly is false in the handler of an event that other replicas rely on this one to map.
func isShardOnly(ctx context.Context) bool {
	return ctx.Value(shardOnlyKey{}) != nil && eventOf(ctx) == nil
}

// scope describes the reconcile that a context belongs to: its object, and the epoch in which that was gained.
type scope struct {
	kind   *Kind
	name   toolscache.ObjectName
	point  uint64
	gained epoch

	mu sync.Mutex // guards uids; no other lock is taken under it
	// uids are the UIDs that the reconcile may have seen for its object. There are several if the object was recreated.
	uids []types.UID
}

// scopeKey holds the Cache, so that another manager's client takes no notice of the scope.
type scopeKey struct{ cache *Cache }

// InReconcile returns the context of a reconcile of one of the store's objects, which was admitted at a point.
func (s *Store) InReconcile(ctx context.Context, name toolscache.ObjectName, point uint64) context.Context {
	scope := &scope{kind: s.Kind, name: name, point: point, gained: s.cache.gains.Load().at(point)}
	if obj := s.cached(name); obj != nil {
		scope.noteUID(obj.GetUID())
	}
	return context.WithValue(ctx, scopeKey{s.cache}, scope)
}

// scopeOf returns nil outside a reconcile.
func (c *Cache) scopeOf(ctx context.Context) *scope {
	s, _ := ctx.Value(scopeKey{c}).(*scope)
	return s
}

// isOf reports whether the name is that of the reconciled object.
func (s *scope) isOf(k *Kind, name toolscache.ObjectName) bool {
	return s != nil && s.kind == k && s.name == name
}

func (s *scope) declaresChildren(ctx context.Context, k *Kind) bool {
	return s != nil && ctx.Value(ownChildrenKey{}) != nil && !k.Reconciled && k.follows(s.kind)
}

func (s *scope) noteUID(uid types.UID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Contains(s.uids, uid) {
		s.uids = append(s.uids, uid)
	}
}

func (s *scope) knownUIDs() []types.UID {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.uids)
}
