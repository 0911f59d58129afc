package objectcache

import (
	"time"

	"github.com/kubeshard/kubeshard/internal/stream/holding"
)

// The terms on which a replica holds more than its shard.
var (
	// A reconcile or a handler that reads in another namespace will do so again, perhaps only at its next requeue.
	namespaceForWork = holding.Terms{Reads: 1, Idle: time.Hour, Watched: true}
	// Any other reader, such as a webhook, may never come back to that namespace.
	namespaceForOthers = holding.Terms{Reads: 3, Idle: 10 * time.Minute}
	// A cluster-scoped parent reads one child in each of many namespaces. Keeping those would cache most of the type.
	// It is reconciled several times in a row when it is created or gained, and that must not be enough.
	namespaceForFanOut = holding.Terms{Reads: 10, Idle: holding.Window}
	allNamespaces      = holding.Terms{Reads: 3, Idle: holding.Window}
	// This is for a read that cannot be made live: one by a lister, or a List of a listed type.
	allAtOnce = holding.Terms{Reads: 1, Idle: 10 * time.Minute}
)

// fewNamespaces is how many loans of a type are taken to be of namespaces that objects share.
const fewNamespaces = 4

// termsOfNamespace returns those on which the read may borrow one namespace.
func (r *read) termsOfNamespace() holding.Terms {
	switch {
	case r.scope == nil && r.event == nil:
		return namespaceForOthers
	case r.scope != nil && !r.scope.kind.Namespaced && !r.mayMapByState.Load() && r.holding.Loans() >= fewNamespaces:
		return namespaceForFanOut
	default:
		return namespaceForWork
	}
}

// borrow notes a read outside the replica's namespaces, which may start a loan. It does not wait for the objects.
func (r *read) borrow(where holding.Region) {
	to, why, outcome := toNamespace, readElsewhere, holding.Crowded
	if where != holding.Anywhere {
		outcome = r.holding.Read(where, r.termsOfNamespace())
	}
	if outcome == holding.Crowded && !r.cache.options.RefuseWhole && !r.holding.State().Pinned {
		if to, why = toWhole, readInMany; where == holding.Anywhere {
			why = listAcross
		}
		outcome = r.holding.Read(holding.Anywhere, allNamespaces)
	}
	if outcome == holding.Lent {
		r.cache.fallbacks.record(r.form, r.Kind, to, why)
	}
}

// borrowAll makes the store hold every object for as long as that is used. It does not wait for them.
func (s *Store) borrowAll(why cause) error {
	if !s.holding.State().Whole {
		if err := s.cache.fallbacks.note(s.form, s.Kind, toWhole, why); err != nil {
			return err
		}
	}
	s.holding.Read(holding.Anywhere, allAtOnce)
	return nil
}

// borrowForLister makes the store hold a region. A lister has no other way to answer.
func (s *Store) borrowForLister(where holding.Region) error {
	if s.cache.ByNamespace() && where == holding.Anywhere {
		s.cache.rehearings.noteList(s, nil)
	}
	if !s.cache.ByNamespace() || where == holding.Anywhere {
		return s.borrowAll(listerRead)
	}
	if err := s.cache.fallbacks.allow(s.form, toNamespace, readElsewhere); err != nil {
		return err
	}
	switch s.holding.Read(where, namespaceForWork) {
	case holding.Crowded:
		return s.borrowAll(readInMany)
	case holding.Lent:
		s.cache.fallbacks.record(s.form, s.Kind, toNamespace, readElsewhere)
	}
	return nil
}

// renew keeps the loan that has answered a read. A namespace gets a loan of its own even while the store is whole, so
// that reads of one namespace do not keep the store whole.
//
// It reports whether the answer stands. The loan may have ended just before.
func (r *read) renew(where holding.Region, v sight) (stands bool) {
	switch {
	case where.IsIn(v.Own), !r.followsShare():
		return true
	case r.cache.ByNamespace():
		r.borrow(where)
	case v.Whole && !v.Pinned:
		r.holding.Read(holding.Anywhere, allAtOnce)
	}
	return r.isStill(v)
}

func (r *read) causeOfList() cause {
	if r.scope == nil {
		return listOutsideReconcile
	}
	return listInReconcile
}
