package source

import (
	"context"
	"math/rand/v2"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Stream is a watch that covers some ranges. Its events may include other objects.
type Stream struct {
	watch.Interface
	source  *Source
	request request
}

// Watch opens a Stream.
func (s *Source) Watch(ctx context.Context, ranges shard.Set, resourceVersion string) (*Stream, error) {
	r, err := s.plan(ctx, ranges)
	if err != nil {
		return nil, err
	}
	events, err := send(ctx, s, &r, watchOptions(resourceVersion, 300+rand.Int64N(300)), s.ListWatch.WatchWithContext)
	if err != nil {
		return nil, err
	}
	return &Stream{events, s, r}, nil
}

// Stop implements watch.Interface.
func (w *Stream) Stop() { stopAndDrain(w.Interface) }

// stopAndDrain also takes any event that the watch still offers. A watch.Filter, which controller-runtime puts on
// watches of metadata, would otherwise wait for ever to deliver it.
func stopAndDrain(w watch.Interface) {
	w.Stop()
	go func() {
		for range w.ResultChan() {
		}
	}()
}

func watchOptions(resourceVersion string, timeoutSeconds int64) metav1.ListOptions {
	return metav1.ListOptions{
		Watch: true, ResourceVersion: resourceVersion, AllowWatchBookmarks: true, TimeoutSeconds: &timeoutSeconds,
	}
}

// IsUnfiltered reports whether the stream was opened without the selector that its ranges called for.
func (w *Stream) IsUnfiltered() bool { return w.request.local }

// NoteBookmark records that the server is filtering, if the bookmark repeats the stream's selector.
func (w *Stream) NoteBookmark(ctx context.Context, bookmark metav1.Object) {
	if proof := bookmark.GetAnnotations()[keyspace.ProofAnnotation]; proof != "" && proof == w.request.selector {
		_ = w.source.note(ctx, Server) // Only Local can be an error.
	}
}

// Locate finds the point of an event's object. If that lies outside the selector, it records that the server is not
// filtering.
func (w *Stream) Locate(ctx context.Context, obj runtime.Object) (Item, error) {
	item, err := w.source.Locate(obj)
	if err == nil && !w.request.covers.Contains(item.Point) {
		err = w.source.note(ctx, Local)
	}
	return item, err
}
