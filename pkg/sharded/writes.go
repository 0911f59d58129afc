package sharded

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/pkg/informer"
)

// pendingWrites are this process's writes that a store may not show yet, for read-your-writes consistency.
type pendingWrites struct {
	mu     sync.Mutex
	byName map[toolscache.ObjectName]write
	// inFlight has a channel for each request that has not been answered. It is closed once the write is in byName.
	inFlight map[chan struct{}]toolscache.ObjectName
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

// beginWrite makes reads of the object, and lists, wait until end is called.
func (s *store) beginWrite(obj client.Object) (end func()) {
	ended := make(chan struct{})
	s.writes.mu.Lock()
	defer s.writes.mu.Unlock()
	if s.writes.inFlight == nil {
		s.writes.inFlight = map[chan struct{}]toolscache.ObjectName{}
	}
	s.writes.inFlight[ended] = s.nameOf(obj.GetNamespace(), obj.GetName())
	return func() {
		s.writes.mu.Lock()
		defer s.writes.mu.Unlock()
		delete(s.writes.inFlight, ended)
		close(ended)
	}
}

// uidToDelete returns the UID of the object that a Delete is about to remove, as far as it is known. It must be called
// before the request, since afterwards the name may be a new object's.
func (s *store) uidToDelete(
	ctx context.Context, obj client.Object, preconditions *metav1.Preconditions,
) (types.UID, error) {
	if preconditions != nil && preconditions.UID != nil {
		return *preconditions.UID, nil
	}
	if obj.GetUID() != "" {
		return obj.GetUID(), nil
	}
	name := s.nameOf(obj.GetNamespace(), obj.GetName())
	if err := s.awaitAnswers(ctx, name); err != nil { // One of them may be the object's creation.
		return "", err
	}
	s.writes.mu.Lock()
	defer s.writes.mu.Unlock()
	latest := s.writes.byName[name]
	if cached := s.cached(name); cached != nil && revisionOf(cached.GetResourceVersion()) >= latest.revision {
		latest.uid = cached.GetUID()
	}
	return latest.uid, nil
}

// noteWrite records a write for later reads to wait for. obj is the object that the write returned or, for a deletion,
// the one that was passed to Delete. deleted is empty for any other write.
func (s *store) noteWrite(obj client.Object, deleted types.UID) {
	name := s.nameOf(obj.GetNamespace(), obj.GetName())
	s.writes.mu.Lock()
	defer s.writes.mu.Unlock()
	w, known := s.writes.byName[name]
	if revision := revisionOf(obj.GetResourceVersion()); revision > w.revision {
		w.revision = revision
		w.point, _ = s.kind.locator.Point(obj)
		w.uid = obj.GetUID()
	}
	w.deleted = cmp.Or(deleted, w.deleted)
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
	// A part does not know its namespace, so any one that lags may be the one that will bring the write.
	reached := !slices.ContainsFunc(s.currentParts(), func(p *part) bool {
		return revisionOf(p.GetStore().LastStoreSyncResourceVersion()) < w.revision
	})
	cached := s.cached(name)
	if cached == nil {
		return reached || !s.whole.Load() && !s.replicaRanges().Contains(w.point)
	}
	awaitsDeletion := cached.GetUID() == w.deleted && cached.GetDeletionTimestamp() == nil
	return revisionOf(cached.GetResourceVersion()) >= w.revision && !awaitsDeletion
}

// awaitAnswers waits for the writes that are in flight to one object, or to all if the name is empty.
func (s *store) awaitAnswers(ctx context.Context, name toolscache.ObjectName) error {
	s.writes.mu.Lock()
	inFlight := maps.Clone(s.writes.inFlight)
	s.writes.mu.Unlock()
	for ended, written := range inFlight {
		if name.Name != "" && name != written {
			continue
		}
		select {
		case <-ended:
		case <-ctx.Done():
			return fmt.Errorf("waiting for this process's write of %s %s: %w", s.form, written, ctx.Err())
		}
	}
	return nil
}

// awaitWrites returns once the store shows the writes that have begun: to one object, or to all if the key is empty.
func (s *store) awaitWrites(ctx context.Context, key client.ObjectKey) error {
	name := s.nameOf(key.Namespace, key.Name)
	if err := s.awaitAnswers(ctx, name); err != nil {
		return err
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
	began := time.Now()
	err := wait.PollUntilContextCancel(ctx, 2*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		maps.DeleteFunc(awaited, s.shows)
		if len(awaited) == 0 || len(s.currentParts()) == 1 || time.Since(began) < quietPartsPatience {
			return len(awaited) == 0, nil
		}
		return s.catchUpWith(ctx, awaited)
	})
	if err != nil {
		return fmt.Errorf("waiting for the cache of %s to show this process's writes: %w", s.form, err)
	}
	return nil
}

// quietPartsPatience is how long a read waits for a write before it asks the server how far the watches must get.
// The watch of a quiet namespace would otherwise pass the write's revision only at its next bookmark.
const quietPartsPatience = 50 * time.Millisecond

// catchUpWith catches the store up, and then forgets the writes, which it shows from then on.
func (s *store) catchUpWith(ctx context.Context, writes map[toolscache.ObjectName]write) (done bool, err error) {
	if err := s.shard.CatchUp(ctx, s.shard.Ranges()); errors.Is(err, informer.ErrNotOwned) {
		return false, nil // The ranges changed meanwhile.
	} else if err != nil {
		return false, err
	}
	s.writes.mu.Lock()
	defer s.writes.mu.Unlock()
	maps.DeleteFunc(s.writes.byName, func(name toolscache.ObjectName, w write) bool { return writes[name] == w })
	return true, nil
}
