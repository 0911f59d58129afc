package feed

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/relay"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type jobKind int

const (
	// backfill lists gained ranges, to add the objects that have not changed since the gain and so will not arrive on
	// the watch.
	backfill jobKind = iota
	// catchUp adds no objects. It only finds out how far the watch must get for the store to be up to date.
	catchUp
	// relist replaces the contents of ranges, when there is no revision to watch from.
	relist
)

// A job is a list of some ranges, and then a wait until the store is as recent as that list.
type job struct {
	kind   jobKind
	ranges shard.Set // shrinks as ranges are lost
	since  uint64    // the revision from which the watch covers a backfill's ranges

	listed *listing // nil until the list has returned
	need   uint64   // the latest revision among the listed items in ranges
	// stale holds the stored objects that the list did not find, whose Deleted events are still to come. It is computed
	// once the watch has reached need.
	stale []cache.ObjectName
	// replaced is set on a catch-up if a relist began after the job did, so that the store will be recent enough.
	replaced bool

	abandoned atomic.Bool
	done      bool // guarded by Feed.mu
}

type listing struct {
	items           []source.Item
	resourceVersion string
	// changesOnly is set if no list was made. Instead of items there are events: all those between the watch's position
	// and resourceVersion.
	changesOnly bool
	events      []source.Change
}

// list reads ranges once. Unless withObjects is set, it keeps only each object's name, UID, revision and point.
func (f *Feed) list(ctx context.Context, ranges shard.Set, withObjects bool) (result listing, err error) {
	collect := func(page source.Page) error {
		result.resourceVersion = page.ResourceVersion
		for _, item := range page.Items {
			if item.Revision > source.ParseRevision(page.ResourceVersion) {
				item.Revision = 0 // A fake client's objects have whatever version a test gave them.
			}
			if !withObjects {
				item.Object = nil
			} else if err := f.transform(&item); err != nil {
				return err
			}
			result.items = append(result.items, item)
		}
		return nil
	}
	err = f.source.List(ctx, ranges, source.PageSize, collect)
	if apierrors.IsResourceExpired(err) {
		// The continue token expired before the last page, and probably would again, so list without paging.
		result = listing{}
		err = f.source.List(ctx, ranges, 0, collect)
	}
	if err != nil {
		return result, fmt.Errorf("failed to list %s: %w", f.source.Resource.GroupResource(), err)
	}
	return result, nil
}

// narrow limits a job to the ranges that are still wanted, and recomputes the revision that it waits for.
func (j *job) narrow(ranges shard.Set) {
	if j.listed != nil && j.listed.changesOnly {
		if ranges.Covers(j.ranges) {
			return
		}
		j.listed = nil // The event that it waits for may be of a range that is lost.
	}
	j.ranges, j.need, j.stale = j.ranges.Intersect(ranges), 0, nil
	if j.listed != nil {
		j.listed.items = slices.DeleteFunc(j.listed.items, func(item source.Item) bool {
			return !j.ranges.Contains(item.Point)
		})
		for _, item := range j.listed.items {
			j.need = max(j.need, item.Revision)
		}
	}
}

// startFetch lists for the first job that has no list yet. One list runs at a time.
func (l *loop) startFetch(ctx context.Context) {
	if l.fetch != nil {
		return
	}
	i := slices.IndexFunc(l.jobs, func(j *job) bool { return j.listed == nil })
	if i < 0 {
		return
	}
	l.fetching, l.watched = l.jobs[i], map[cache.ObjectName]struct{}{}
	if l.fetching.kind == catchUp && l.source.ObjectsMove() && !l.source.IsAdvertised() {
		// This server sends every object anyway. Only a list of all the ranges tells one that moved from one that is gone.
		l.fetching.ranges = l.held
	}
	ranges, withObjects := l.fetching.ranges, l.fetching.kind != catchUp
	mayProbe, from := l.fetching.kind == catchUp && l.resumable && !l.fetching.replaced, l.resourceVersion
	l.fetch = startTask(ctx, func(ctx context.Context) *listing {
		if mayProbe {
			reached := func() uint64 { return source.ParseRevision(l.ResourceVersion()) }
			if changes := l.source.ChangesSince(ctx, ranges, from, reached); changes != nil {
				return &listing{resourceVersion: changes.ResourceVersion, changesOnly: true, events: changes.Events}
			}
		}
		for failures := 0; pause(ctx, failures); failures++ {
			result, err := l.list(ctx, ranges, withObjects)
			if err == nil {
				l.health.worked()
				return &result
			}
			l.report(ctx, err)
		}
		return nil
	})
}

func (l *loop) stopFetch() {
	if l.fetch != nil {
		l.fetch.stop()
	}
	l.fetch, l.fetching, l.watched = nil, nil, nil
}

// finishFetch applies the list of the job that was being fetched.
func (l *loop) finishFetch(ctx context.Context, result *listing) error {
	j, watched := l.fetching, l.watched
	l.stopFetch()
	if result == nil {
		return ctx.Err()
	}
	if source.IsOpaque(result.resourceVersion) && j.kind != relist && !j.replaced {
		l.startOver() // These resourceVersions cannot be ordered, so only a relist makes the store surely as recent.
		return nil
	}
	if result.changesOnly {
		j.need = 0
		l.needChanges(j, result)
		return nil
	}
	result.items = slices.DeleteFunc(result.items, func(item source.Item) bool { return !j.ranges.Contains(item.Point) })
	if j.kind == relist {
		if err := l.replace(ctx, result); err != nil {
			return err
		}
	}
	for i, item := range result.items {
		_, known := l.known[item.Name]
		_, changed := watched[item.Name]
		if j.kind == backfill && item.Revision <= j.since && !known && !changed {
			if err := l.put(ctx, item); err != nil {
				return err
			}
		}
		result.items[i].Object = nil
	}
	j.listed = result
	j.narrow(l.held)
	return nil
}

// replace makes the store equal to a list, sending only what differs, and lets the watch start from it.
func (l *loop) replace(ctx context.Context, result *listing) error {
	uids := make(map[cache.ObjectName]string, len(result.items))
	for _, item := range result.items {
		uids[item.Name] = item.UID
	}
	for name, item := range l.known {
		if uid, listed := uids[name]; !listed || uid != item.UID || l.passing.names.Has(name) {
			if err := l.remove(ctx, item, l.lastState(item, relay.Vanished)); err != nil {
				return err
			}
		}
	}
	for _, item := range result.items {
		if old, known := l.known[item.Name]; !known || old.Revision != item.Revision || item.Revision == 0 {
			if err := l.put(ctx, item); err != nil {
				return err
			}
		}
	}
	l.resumable = true
	l.advance(result.resourceVersion)
	for _, j := range l.jobs {
		j.since = l.revision // Ranges gained during the relist are watched from here.
	}
	return nil
}

// caughtUp reports whether the store is as recent as the job's list, in the job's ranges.
//
// A quiet watch may not pass the list's revision for a minute, so the objects are compared instead. The store is as
// recent once the watch has delivered the newest listed object, and the deletion of each stored object that the list
// did not find.
func (l *loop) caughtUp(j *job) bool {
	if j.listed == nil || l.revision < j.need {
		return false
	}
	listedAt := source.ParseRevision(j.listed.resourceVersion)
	if l.revision >= listedAt || j.listed.changesOnly {
		return true
	}
	outdated := func(name cache.ObjectName) bool {
		item, known := l.known[name]
		return known && item.Revision != 0 && item.Revision <= listedAt && j.ranges.Contains(item.Point)
	}
	for len(j.stale) > 0 && !outdated(j.stale[0]) {
		j.stale = j.stale[1:]
	}
	// Look again before finishing: the watch may since have added other objects that were deleted before the list.
	if len(j.stale) == 0 {
		listed := make(map[cache.ObjectName]bool, len(j.listed.items))
		for _, item := range j.listed.items {
			listed[item.Name] = true
		}
		for name := range l.known {
			if !listed[name] && outdated(name) {
				j.stale = append(j.stale, name)
			}
		}
	}
	return len(j.stale) == 0
}

// settle ends the jobs that are done or no longer wanted. Once the store has processed all events sent so far, it tells
// waiting callers which ranges are synced.
func (l *loop) settle(ctx context.Context) error {
	var ended []*job
	l.jobs = slices.DeleteFunc(l.jobs, func(j *job) bool {
		if wanted := (j.kind == relist || !j.ranges.IsEmpty()) && !j.abandoned.Load(); wanted {
			if !l.caughtUp(j) {
				return false
			}
			l.noteAgreement(j)
		}
		ended = append(ended, j)
		return true
	})
	if slices.Contains(ended, l.fetching) {
		l.stopFetch()
	}
	if len(ended) == 0 && !l.dirty {
		return nil
	}
	if err := l.flush(ctx); err != nil {
		l.jobs = append(l.jobs, ended...)
		return err
	}
	synced := l.held
	for _, j := range l.jobs {
		if j.kind == backfill {
			synced = synced.Difference(j.ranges)
		}
	}
	l.dirty = false
	l.update(func() {
		l.applied = l.taken
		if l.resumable {
			l.synced = synced
		}
		for _, j := range ended {
			j.done = true
		}
	})
	return nil
}

// needChanges makes a job wait for the last of the events that concern its ranges. The feed's own watch is sure to
// deliver that event, whereas it may not reach the collection's revision for a long time.
func (l *loop) needChanges(j *job, changes *listing) {
	inRanges := map[cache.ObjectName]bool{}
	for _, item := range changes.events {
		was, changed := inRanges[item.Name]
		if old, known := l.known[item.Name]; !changed && known {
			was = j.ranges.Contains(old.Point) && old.Revision < item.Revision
		}
		// An object whose key value has changed may have left the ranges with this event.
		is := j.ranges.Contains(item.Point)
		inRanges[item.Name] = is && !item.Deleted
		if was || is {
			j.need = item.Revision
		}
	}
	changes.events = nil
	j.listed = changes
}
