package source

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// These are the timeoutSeconds of the watch that ChangesSince opens, and how long it waits for that watch's bookmark. A
// server that advertises sharding sends the bookmark at once if the timeout is promptTimeout. A stock server sends one
// two seconds before the timeout, at its next bookmark tick.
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

// ChangesSince lets a catch-up avoid a full list. It lists one object to learn the collection's present revision, and
// opens a short watch to collect the events between from and that revision. It returns nil if a list would be quicker,
// or if anything fails.
//
// reached returns the revision that the caller's own watch has reached. Events up to that may be left out.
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
	if !s.IsAdvertised() || r.local {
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
	defer stopAndDrain(stream)
	if !s.collectChanges(ctx, stream, goal, reached, changes) {
		return nil
	}
	return changes
}

// collectChanges adds a watch's events up to the revision goal to changes. It reports whether that watch, or the
// caller's own, reached the goal.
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
