package objectcache

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/internal/stream/source"
)

// pendingWrites are this process's writes that a store may not show yet, for read-your-writes consistency.
type pendingWrites struct {
	// mu guards the fields below. The locks of the store and its indexers may be taken under it.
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

// beginWrite makes reads of the object, and lists, wait until end is called.
func (s *Store) beginWrite(obj client.Object) (end func()) {
	ended := make(chan struct{})
	s.writes.mu.Lock()
	defer s.writes.mu.Unlock()
	if s.writes.inFlight == nil {
		s.writes.inFlight = map[chan struct{}]toolscache.ObjectName{}
	}
	s.writes.inFlight[ended] = s.NameOf(obj.GetNamespace(), obj.GetName())
	return func() {
		s.writes.mu.Lock()
		defer s.writes.mu.Unlock()
		delete(s.writes.inFlight, ended)
		close(ended)
	}
}

// deletionOf returns what to wait for after a Delete, as far as that is known. It must be called before the request,
// since afterwards the name may be a new object's.
func (s *Store) deletionOf(ctx context.Context, obj client.Object, preconditions *metav1.Preconditions) (write, error) {
	name, w := s.NameOf(obj.GetNamespace(), obj.GetName()), s.writeOf(obj)
	if preconditions != nil && preconditions.UID != nil && *preconditions.UID != w.uid {
		w = write{uid: *preconditions.UID}
	}
	if w.revision == 0 || w.uid == "" {
		if err := s.awaitAnswers(ctx, name); err != nil { // One of them may be the object's creation.
			return w, err
		}
		s.writes.mu.Lock()
		latest := s.writes.byName[name]
		s.writes.mu.Unlock()
		if cached := s.cached(name); cached != nil && s.writeOf(cached).revision >= latest.revision {
			latest = s.writeOf(cached)
		}
		if w.uid == "" || w.uid == latest.uid {
			w = latest
		}
	}
	w.deleted = w.uid
	return w, nil
}

func (s *Store) writeOf(obj metav1.Object) write {
	point, _ := s.locator().Point(obj)
	return write{revision: source.ParseRevision(obj.GetResourceVersion()), point: point, uid: obj.GetUID()}
}

// noteUnknownWrite makes later reads wait for every earlier write, for one whose event could not be recognised.
func (s *Store) noteUnknownWrite() {
	s.writes.mu.Lock() // Epochs must be stored in order.
	defer s.writes.mu.Unlock()
	s.mustCatchUp.Store(uint64(s.cache.tick()))
}

// noteWrite records a write for later reads to wait for.
func (s *Store) noteWrite(obj client.Object, w write) {
	name := s.NameOf(obj.GetNamespace(), obj.GetName())
	s.writes.mu.Lock()
	defer s.writes.mu.Unlock()
	earlier, known := s.writes.byName[name]
	deleted := cmp.Or(w.deleted, earlier.deleted)
	if earlier.revision > w.revision {
		w = earlier
	}
	w.deleted = deleted
	if !known && len(s.writes.byName) >= s.writes.pruneAt {
		s.pruneLocked()
		s.writes.pruneAt = 2*len(s.writes.byName) + 64
	}
	if s.writes.byName == nil {
		s.writes.byName = map[toolscache.ObjectName]write{}
	}
	s.writes.byName[name] = w
}

func (s *Store) pruneLocked() {
	maps.DeleteFunc(s.writes.byName, func(name toolscache.ObjectName, w write) bool {
		return !slices.ContainsFunc(s.partsIn(name.Namespace), func(p *part) bool { return !p.shows(name, w) })
	})
}

// shows reports whether a write has reached the part, or never will: its object is another replica's.
func (p *part) shows(name toolscache.ObjectName, w write) bool {
	state := p.Feed.State()
	reached := source.ParseRevision(state.ResourceVersion) >= w.revision
	cached := p.Store().Object(name)
	if cached == nil {
		// A list that is under way may yet bring an object that has been deleted.
		return reached && state.Synced.Contains(w.point) || !state.Ranges.Contains(w.point)
	}
	mayBeDeleted := cached.GetUID() == w.deleted || cached.GetUID() == "" // A transform may drop it.
	return reached && (w.deleted == "" || !mayBeDeleted || cached.GetDeletionTimestamp() != nil)
}

// awaitAnswers waits for the writes that are in flight to one object, or to all if the name is empty.
func (s *Store) awaitAnswers(ctx context.Context, name toolscache.ObjectName) error {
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
func (s *Store) awaitWrites(ctx context.Context, key client.ObjectKey) error {
	name := s.NameOf(key.Namespace, key.Name)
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
	for name, w := range awaited {
		err := each(ctx, s.partsIn(name.Namespace), func(ctx context.Context, p *part) error {
			revision := w.revision
			if w.deleted != "" {
				revision = 0 // The server does not say at which revision it has deleted an object.
			}
			return p.Feed.AwaitEvent(ctx, func() bool { return p.shows(name, w) }, revision, s.cache.untilBroken)
		})
		if err != nil {
			return fmt.Errorf("waiting for the cache of %s to show this process's writes: %w", s.form, err)
		}
		s.writes.mu.Lock()
		if s.writes.byName[name] == w {
			delete(s.writes.byName, name)
		}
		s.writes.mu.Unlock()
	}
	return nil
}
