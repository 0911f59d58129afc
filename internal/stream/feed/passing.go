package feed

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/relay"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// passing finds the objects that came and went before a list, and whose events the watch brings only after it.
//
// A job ends when the store agrees with its list, and the watch may then still be behind that list. Any object that the
// watch adds on its way there is gone already, or the job would have waited for it. Readers have been told that the
// store is as recent as the list, so such an object must not enter it. Event handlers must still hear of it.
type passing struct {
	ahead []agreement
	// names are the known objects that the handlers have been given, and the store has not.
	names sets.Set[cache.ObjectName]
}

// An agreement says that the store was found to equal a list of some ranges, made at a revision.
type agreement struct {
	ranges   shard.Set
	revision uint64
}

// noteAgreement records the list of a job that has caught up.
func (l *loop) noteAgreement(j *job) {
	switch {
	case !l.RelayPassing, j.listed.changesOnly:
		return
	case l.source.Discovery == nil:
		return // The versions of a fake client's objects say nothing about its lists.
	case l.source.ObjectsMove() && !j.ranges.Covers(l.held):
		return // An object that the list did not find may be alive in another of the feed's ranges.
	}
	latest := agreement{j.ranges, source.ParseRevision(j.listed.resourceVersion)}
	l.passing.ahead = slices.DeleteFunc(l.passing.ahead, func(a agreement) bool {
		return a.revision <= l.revision || a.revision <= latest.revision && latest.ranges.Covers(a.ranges)
	})
	if latest.revision > l.revision {
		l.passing.ahead = append(l.passing.ahead, latest)
	}
}

// includes reports whether the object of a watch event is one that a later list did not find.
func (p *passing) includes(item source.Item) bool {
	return item.Revision != 0 && slices.ContainsFunc(p.ahead, func(a agreement) bool {
		return item.Revision <= a.revision && a.ranges.Contains(item.Point)
	})
}

// putWatched is put for the object of a watch event.
func (l *loop) putWatched(ctx context.Context, item source.Item) error {
	previous, known := l.known[item.Name]
	stored := known && !l.passing.names.Has(item.Name)
	if !stored && l.passing.includes(item) {
		l.maker.Learn(item.Object)
		if err := l.send(ctx, watch.Deleted, relay.NewPassing(item.Object, false)); err != nil {
			return err
		}
		l.known[item.Name] = item
		l.passing.names.Insert(item.Name)
		return nil
	}
	if known && !stored {
		// Its key value took it out of the shard, into a range that has been gained since the list.
		if err := l.remove(ctx, previous, l.lastState(previous, relay.Deleted)); err != nil {
			return err
		}
	}
	return l.put(ctx, item)
}
