package memserver

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/ptr"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/internal/stream/source"
)

const (
	// A watch gets a bookmark each bookmarkPeriod, and lastBookmark before its timeout. Either comes at the server's next
	// tick, which here is always tickDelay away.
	bookmarkPeriod, lastBookmark, tickDelay = time.Minute, 2 * time.Second, 750 * time.Millisecond
	defaultTimeoutSeconds                   = 1800
)

// watcher is the body of a watch's response. It finds its events when it is read.
type watcher struct {
	query
	server *Server
	ctx    context.Context
	close  context.CancelFunc
	unread bytes.Buffer
	// passed is the revision up to which events have been written. A bookmark comes only once that is past floor.
	passed, floor        uint64
	bookmarkAt, deadline time.Time
}

func (s *Server) watch(ctx context.Context, q query) io.ReadCloser {
	timeout := time.Duration(ptr.Deref(q.TimeoutSeconds, defaultTimeoutSeconds)) * time.Second
	w := &watcher{query: q, server: s, passed: source.ParseRevision(q.ResourceVersion), deadline: time.Now().Add(timeout)}
	w.ctx, w.close = context.WithCancel(ctx)
	w.planBookmark()
	switch {
	case ptr.Deref(q.SendInitialEvents, w.passed == 0):
		w.passed, q.cached = s.revision, s.revision
		for _, o := range q.matchingAt(w.passed) {
			w.write(watch.Added, o)
		}
		if q.SendInitialEvents != nil {
			w.writeBookmark(map[string]string{metav1.InitialEventsAnnotationKey: "true"})
		}
	case s.kind == Patched && q.ShardSelector != "" && timeout <= lastBookmark && q.cached >= w.passed:
		w.bookmarkAt = time.Now()
		return w
	}
	if w.floor = w.passed; len(q.history) > 0 {
		w.floor = max(w.floor, q.history[len(q.history)-1].revision)
	}
	return w
}

func (w *watcher) planBookmark() {
	wait := min(bookmarkPeriod, time.Until(w.deadline)-lastBookmark)
	if w.bookmarkAt = w.deadline; wait > 0 {
		w.bookmarkAt = time.Now().Add(wait + tickDelay)
	}
}

func (w *watcher) Close() error {
	w.close()
	return nil
}

func (w *watcher) Read(into []byte) (int, error) {
	for w.ctx.Err() == nil {
		if w.unread.Len() > 0 {
			return w.unread.Read(into)
		}
		if !time.Now().Before(w.deadline) {
			return 0, io.EOF
		}
		changed := w.server.changed.Next()
		if w.collect(); w.unread.Len() == 0 {
			select {
			case <-changed:
			case <-w.ctx.Done():
			case <-time.After(time.Until(w.bookmarkAt)):
			}
		}
	}
	return 0, w.ctx.Err()
}

// collect writes the events that are due.
func (w *watcher) collect() {
	w.server.mu.Lock()
	defer w.server.mu.Unlock()
	next, _ := slices.BinarySearchFunc(w.history, w.passed+1, func(c change, revision uint64) int {
		return cmp.Compare(c.revision, revision)
	})
	for _, c := range w.history[next:] {
		was, is := w.matches(c.before), !c.deleted && w.matches(c.after)
		if w.moves && !c.deleted && (w.inShard(c.before) || w.inShard(c.after)) {
			was, is = w.selects(c.before), w.selects(c.after)
		}
		switch {
		case was && is:
			w.write(watch.Modified, c.after)
		case is:
			w.write(watch.Added, c.after)
		case was:
			w.write(watch.Deleted, c.before.at(c.revision))
		}
	}
	w.passed = max(w.passed, w.cached)
	if now := time.Now(); !now.Before(w.bookmarkAt) && now.Before(w.deadline) {
		if w.passed > w.floor {
			w.writeBookmark(map[string]string{})
		}
		w.planBookmark()
	}
}

func (w *watcher) write(eventType watch.EventType, o *object) {
	fmt.Fprintf(&w.unread, `{"type":%q,"object":%s}`+"\n", eventType, o.encoded(w.metadataOnly))
}

func (w *watcher) writeBookmark(annotations map[string]string) {
	if !w.AllowWatchBookmarks {
		return
	}
	if w.server.kind == Patched && w.ShardSelector != "" {
		annotations[keyspace.ProofAnnotation] = w.ShardSelector
	}
	u := &unstructured.Unstructured{}
	u.SetGroupVersionKind(w.GroupVersion().WithKind(w.kind))
	u.SetResourceVersion(strconv.FormatUint(w.passed, 10))
	u.SetAnnotations(annotations)
	w.write(watch.Bookmark, newObject(u))
}
