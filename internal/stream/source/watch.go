package source

import (
	"context"
	"math/rand/v2"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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

// These are the timeoutSeconds of a brief watch. A server that advertises sharding sends a bookmark at once to a
// sharded watch as short as promptTimeout. Any server sends one two seconds before a longer timeout, at its next tick.
const promptTimeout, stockTimeout = 1, 3

// Length says how long a watch lasts.
type Length int

const (
	// Long is some minutes.
	Long Length = iota
	// Brief gets a bookmark from any server within two seconds.
	Brief
	// Briefest gets one at once if discovery says that the server allows that, and is otherwise Brief. Behind a load
	// balancer it may reach another server, and get none.
	Briefest
)

// IsPrompt reports whether the server was last known to allow a Briefest watch.
func (s *Source) IsPrompt() bool { return s.advertised.Load() }

// Watch opens a Stream.
func (s *Source) Watch(ctx context.Context, ranges shard.Set, resourceVersion string, length Length) (*Stream, error) {
	r, err := s.plan(ctx, ranges)
	if err != nil {
		return nil, err
	}
	timeout := 300 + rand.Int64N(300)
	if length != Long {
		timeout = stockTimeout
	}
	if length == Briefest {
		// Even a watch of the whole hash space needs a selector to be answered promptly.
		if sharded, err := s.planSelector(ctx, ranges); err == nil && !sharded.local && s.IsPrompt() {
			r, timeout = sharded, promptTimeout
		}
	}
	options := metav1.ListOptions{
		Watch: true, ResourceVersion: resourceVersion, AllowWatchBookmarks: true, TimeoutSeconds: &timeout,
	}
	events, err := send(ctx, s, &r, options, s.ListWatch.WatchWithContext)
	if err != nil {
		return nil, err
	}
	return &Stream{events, s, r}, nil
}

// Stop implements watch.Interface. It also takes any event that the watch still offers. A watch.Filter, which
// controller-runtime puts on watches of metadata, would otherwise wait for ever to deliver it.
func (w *Stream) Stop() {
	w.Interface.Stop()
	go func() {
		for range w.ResultChan() {
		}
	}()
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
// filtering. A watch that asks for moves gets such objects anyway.
func (w *Stream) Locate(ctx context.Context, event watch.Event) (Item, error) {
	item, err := w.source.Locate(event.Object)
	mayHaveLeft := w.source.Moves && w.source.ObjectsMove()
	if err == nil && !mayHaveLeft && !w.request.covers.Contains(item.Point) {
		err = w.source.note(ctx, Local)
	}
	return item, err
}
