package sharded

import (
	"context"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"
)

// OwnChildren declares that reads made with the returned context are looking only for the reconciled object's own
// children: objects whose controller it is. A Get that finds nothing, and a List by label, are then answered from the
// shard with no fallback. Pass it to single reads, or replace Reconcile's context with it.
//
// It affects only the types in Options.Owns. If such a read was meant to find
// anything else, such as an orphan to adopt, the read may miss it.
func OwnChildren(ctx context.Context) context.Context {
	return context.WithValue(ctx, ownChildrenKey{}, true)
}

type ownChildrenKey struct{}

// scope describes the reconcile that a context belongs to: its object, and the epoch in which that was gained.
type scope struct {
	kind   *kind
	name   types.NamespacedName
	point  uint64
	gained epoch

	mu sync.Mutex
	// uids are the UIDs that the reconcile may have seen for its object. There are several if the object was recreated.
	uids []types.UID
}

// scopeKey holds the stores, so that another manager's client takes no notice of the scope.
type scopeKey struct{ stores *stores }

// scopeOf returns nil outside a reconcile.
func (ss *stores) scopeOf(ctx context.Context) *scope {
	s, _ := ctx.Value(scopeKey{ss}).(*scope)
	return s
}

// isOf reports whether the name is that of the reconciled object.
func (s *scope) isOf(k *kind, name types.NamespacedName) bool {
	return s != nil && s.kind == k && s.name == name
}

func (s *scope) declaresChildren(ctx context.Context, k *kind) bool {
	return s != nil && ctx.Value(ownChildrenKey{}) != nil && !k.reconciled && k.follows(s.kind)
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
