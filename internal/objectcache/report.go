package objectcache

import (
	"context"
	"errors"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kubeshard/kubeshard/internal/group/leases"
)

// CountObjects is a method of guard.Host.
func (c *Cache) CountObjects(ctx context.Context, onlyReconciled bool, add func(uint64, string)) (err error) {
	for _, p := range c.shardedParts() {
		from, selected := p.Feed.Source, p.selection.Load()
		if selected != nil && (!onlyReconciled || p.store.IsReconciled()) {
			client := p.store.in.metadata.Resource(from.Resource).Namespace(selected.namespace)
			options := metav1.ListOptions{LabelSelector: selected.labels, FieldSelector: selected.fields}
			err = errors.Join(err, from.Count(ctx, client, options, add))
		}
	}
	return err
}

// FiltersLocally is an optional method of coordinator.Cache.
func (c *Cache) FiltersLocally() bool {
	return slices.ContainsFunc(c.shardedParts(), func(p *part) bool { return p.Feed.Source.FiltersLocally() })
}

// CachesWhole reports whether a sharded type is cached in full.
func (c *Cache) CachesWhole() bool {
	return slices.ContainsFunc(c.Stores(), func(s *Store) bool { return s.followsShare() && s.holding.State().Whole })
}

// WholeCaches is a method of guard.Host.
func (c *Cache) WholeCaches() (all []leases.WholeCache) {
	for _, s := range c.Stores() {
		if parts := s.partsIn(""); len(parts) > 0 && s.holding.State().Whole {
			objects, bytes := s.holding.Size()
			all = append(all, leases.WholeCache{Resource: parts[0].resource(), Objects: objects, Bytes: bytes})
		}
	}
	return all
}

// Failures is a method of guard.Host.
func (c *Cache) Failures() (err error) {
	for _, p := range c.parts() {
		err = errors.Join(err, p.Feed.Trouble().Err)
	}
	return err
}
