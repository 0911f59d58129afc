package sharded

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// pendingWrites are this process's writes that a store may not show yet, for read-your-writes consistency.
type pendingWrites struct {
	mu     sync.Mutex
	byName map[toolscache.ObjectName]write
	// pruneAt is the size of byName at which the writes that the store already shows are next removed. That bounds the
	// map even if nothing reads the store.
	pruneAt int
}

type write struct {
	revision uint64
	point    uint64
	uid      types.UID
	// deleted is the UID of an object that must be gone, or be marked for deletion.
	deleted types.UID
}

func revisionOf(resourceVersion string) uint64 {
	revision, _ := strconv.ParseUint(resourceVersion, 10, 64)
	return revision
}

// noteWrite records a write for later reads to wait for. obj is the object that the write returned or, for a deletion,
// the one that was passed to Delete.
func (s *store) noteWrite(obj client.Object, isDeletion bool) {
	name := toolscache.MetaObjectToName(obj)
	if !s.kind.namespaced {
		name.Namespace = ""
	}
	s.writes.mu.Lock()
	defer s.writes.mu.Unlock()
	w, known := s.writes.byName[name]
	if revision := revisionOf(obj.GetResourceVersion()); revision > w.revision {
		w.revision = revision
		w.point, _ = s.kind.locator.Point(obj)
		w.uid = obj.GetUID()
	}
	if isDeletion {
		w.deleted = cmp.Or(obj.GetUID(), w.uid)
		if cached := s.cached(name); cached != nil && w.deleted == "" {
			w.deleted = cached.GetUID()
		}
	}
	if !known && len(s.writes.byName) >= s.writes.pruneAt {
		s.pruneLocked()
		s.writes.pruneAt = 2*len(s.writes.byName) + 64
	}
	if s.writes.byName == nil {
		s.writes.byName = map[toolscache.ObjectName]write{}
	}
	s.writes.byName[name] = w
}

func (s *store) pruneLocked() { maps.DeleteFunc(s.writes.byName, s.shows) }

// shows reports whether a write has reached the store, or never will: its object is another replica's.
func (s *store) shows(name toolscache.ObjectName, w write) bool {
	parts := s.currentParts()
	reached := len(parts) == 0 || slices.ContainsFunc(parts, func(p *part) bool {
		return revisionOf(p.GetStore().LastStoreSyncResourceVersion()) >= w.revision
	})
	cached := s.cached(name)
	if cached == nil {
		return reached || !s.whole.Load() && !s.replicaRanges().Contains(w.point)
	}
	awaitsDeletion := cached.GetUID() == w.deleted && cached.GetDeletionTimestamp() == nil
	return revisionOf(cached.GetResourceVersion()) >= w.revision && !awaitsDeletion
}

// awaitWrites returns once the store shows the earlier writes to one object, or to all if the name is empty.
func (s *store) awaitWrites(ctx context.Context, name toolscache.ObjectName) error {
	if !s.kind.namespaced {
		name.Namespace = ""
	}
	awaited := map[toolscache.ObjectName]write{}
	s.writes.mu.Lock()
	if name.Name == "" {
		s.pruneLocked()
		maps.Copy(awaited, s.writes.byName)
	} else if w, pending := s.writes.byName[name]; pending {
		awaited[name] = w
	}
	s.writes.mu.Unlock()
	if len(awaited) == 0 {
		return nil
	}
	err := wait.PollUntilContextCancel(ctx, 2*time.Millisecond, true, func(context.Context) (bool, error) {
		maps.DeleteFunc(awaited, s.shows)
		return len(awaited) == 0, nil
	})
	if err != nil {
		return fmt.Errorf("waiting for the cache of %s to show this process's writes: %w", s.form, err)
	}
	return nil
}
