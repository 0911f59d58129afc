package source

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A server that advertises sharding sends a watch of promptTimeout its bookmark at once. A stock
// one sends it two seconds before the timeout, at its next tick. Neither is waited for beyond its patience.
const (
	promptTimeout, promptPatience = 1, 250 * time.Millisecond
	stockTimeout, stockPatience   = 3, 3 * time.Second
)

// Changes is the events up to a resourceVersion.
type Changes struct {
	Events          []Change
	ResourceVersion string
}

// Change is an event, without its object.
type Change struct {
	Item
	Deleted bool
}

// ChangesSince spares a catch-up its list. It finds the collection's present revision, and the events
// from a resourceVersion up to that. It returns nil if a list would be quicker, or if anything fails.
// reached returns the revision of the caller's own watch. Events up to that may be left out.
func (s *Source) ChangesSince(ctx context.Context, ranges shard.Set, from string, reached func() uint64) *Changes {
	if s.Discovery == nil || ParseRevision(from) == 0 {
		return nil // A fake client keeps no history.
	}
	present, err := s.Peek(ctx)
	if err != nil || ParseRevision(present.GetResourceVersion()) == 0 {
		return nil
	}
	changes := &Changes{ResourceVersion: present.GetResourceVersion()}
	goal := ParseRevision(changes.ResourceVersion)
	if reached() >= goal {
		return changes
	}
	r, err := s.planSelector(ctx, ranges)
	if err != nil {
		return nil
	}
	timeout, patience := int64(promptTimeout), promptPatience
	if !s.isAdvertised() || r.local {
		remaining := present.GetRemainingItemCount()
		isSmall := present.GetContinue() == "" || remaining != nil && *remaining < PageSize
		if isSmall || !r.local && !s.ignoresSelectors.Load() {
			return nil
		}
		timeout, patience = stockTimeout, stockPatience
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	stream, err := send(ctx, s, &r, watchOptions(from, timeout), s.ListWatch.WatchWithContext)
	if err != nil {
		return nil
	}
	defer stream.Stop()
	if !s.collectChanges(ctx, stream, goal, reached, changes) {
		return nil
	}
	return changes
}

// collectChanges reports whether a watch has reached a revision.
func (s *Source) collectChanges(
	ctx context.Context, stream watch.Interface, goal uint64, reached func() uint64, changes *Changes,
) bool {
	// On a busy collection the caller's own watch may get there first.
	poll := time.NewTicker(10 * time.Millisecond)
	defer poll.Stop()
	for {
		select {
		case <-ctx.Done():
			return false
		case <-poll.C:
			if reached() >= goal {
				return true
			}
		case event, open := <-stream.ResultChan():
			if !open || event.Type == watch.Error {
				return false
			}
			accessor, err := meta.Accessor(event.Object)
			if err != nil {
				return false
			}
			revision := ParseRevision(accessor.GetResourceVersion())
			if event.Type != watch.Bookmark && revision <= goal {
				item, err := s.Locate(event.Object)
				if err != nil {
					return false
				}
				item.Object = nil
				changes.Events = append(changes.Events, Change{item, event.Type == watch.Deleted})
			}
			if revision >= goal {
				return true
			}
		}
	}
}
