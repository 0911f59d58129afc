package feed

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/shard"
)

// A server that advertises sharding sends a watch of promptTimeout its bookmark at once. A stock
// one sends it two seconds before the timeout, at its next tick. Neither is waited for beyond its patience.
const (
	promptTimeout, promptPatience = 1, 250 * time.Millisecond
	stockTimeout, stockPatience   = 3, 3 * time.Second
)

// change is an event, without its object.
type change struct {
	Item
	deleted bool
}

// peek lists one object, for what the list says of the collection.
func (s *Source) peek(ctx context.Context) (metav1.ListInterface, error) {
	list, err := send(ctx, s, &request{}, metav1.ListOptions{Limit: 1}, s.ListWatch.ListWithContext)
	if err != nil {
		return nil, err
	}
	return meta.ListAccessor(list)
}

// changesSince spares a catch-up its list. It finds the collection's present revision, and the events
// from a resourceVersion up to that. It returns nil if a list would be quicker, or if anything fails.
func (f *Feed) changesSince(ctx context.Context, ranges shard.Set, from string) *listing {
	if f.source.Discovery == nil || parseRevision(from) == 0 {
		return nil // A fake client keeps no history.
	}
	present, err := f.source.peek(ctx)
	if err != nil || parseRevision(present.GetResourceVersion()) == 0 {
		return nil
	}
	changes := &listing{resourceVersion: present.GetResourceVersion(), changesOnly: true}
	goal := parseRevision(changes.resourceVersion)
	if parseRevision(f.ResourceVersion()) >= goal {
		return changes
	}
	r, err := f.source.planSelector(ctx, ranges)
	if err != nil {
		return nil
	}
	timeout, patience := int64(promptTimeout), promptPatience
	if !f.source.isAdvertised() || r.local {
		remaining := present.GetRemainingItemCount()
		isSmall := present.GetContinue() == "" || remaining != nil && *remaining < pageSize
		if isSmall || !r.local && !f.source.ignoresSelectors.Load() {
			return nil
		}
		timeout, patience = stockTimeout, stockPatience
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	options := metav1.ListOptions{Watch: true, ResourceVersion: from, AllowWatchBookmarks: true, TimeoutSeconds: &timeout}
	stream, err := send(ctx, f.source, &r, options, f.source.ListWatch.WatchWithContext)
	if err != nil {
		return nil
	}
	defer stream.Stop()
	if !f.collectChanges(ctx, stream, goal, changes) {
		return nil
	}
	return changes
}

// collectChanges reports whether a watch has reached a revision.
func (f *Feed) collectChanges(ctx context.Context, stream watch.Interface, goal uint64, changes *listing) bool {
	// On a busy collection the feed's own watch may get there first.
	poll := time.NewTicker(10 * time.Millisecond)
	defer poll.Stop()
	for {
		select {
		case <-ctx.Done():
			return false
		case <-poll.C:
			if parseRevision(f.ResourceVersion()) >= goal {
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
			revision := parseRevision(accessor.GetResourceVersion())
			if event.Type != watch.Bookmark && revision <= goal {
				item, err := f.source.locate(event.Object)
				if err != nil {
					return false
				}
				item.Object = nil
				changes.events = append(changes.events, change{item, event.Type == watch.Deleted})
			}
			if revision >= goal {
				return true
			}
		}
	}
}

// needChanges makes a job wait for the last of the changes that concern its ranges. The feed's own watch brings each of those.
func (l *loop) needChanges(j *job, changes *listing) {
	inRanges := map[cache.ObjectName]bool{}
	for _, item := range changes.events {
		was, changed := inRanges[item.Name]
		if old, known := l.known[item.Name]; !changed && known {
			was = j.ranges.Contains(old.Point) && old.Revision < item.Revision
		}
		// An object whose key has changed may have left the ranges with this event.
		is := j.ranges.Contains(item.Point)
		inRanges[item.Name] = is && !item.deleted
		if was || is {
			j.need = item.Revision
		}
	}
	changes.events = nil
	j.listed = changes
}
