package workloads

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"

	"k8s.io/client-go/util/flowcontrol"
)

var errLeaving = errors.New("the namespace is moving to another replica")

// fence is the transport of one controller. The controllers pass no context for each sync, so a request
// is tied to its sync here, by its namespace. It is cancelled if the replica loses that namespace.
//
// The rate limit is applied here too. One sync can have 500 pods waiting for it, and a handoff would wait for
// them all. So once a handoff begins, requests in flight finish, and the rest fail and are left to the next owner.
type fence struct {
	next    http.RoundTripper
	limiter flowcontrol.RateLimiter
	// controller decides which requests are still made in a handoff, with no rate limit.
	controller Controller

	mu    sync.Mutex
	syncs map[string]*syncs
}

// syncs are those that are under way in one namespace.
type syncs struct {
	count int
	// owned ends when the replica loses the namespace, and staying as soon as a handoff begins.
	owned, staying context.Context
	leave          context.CancelFunc
	// patched holds the paths that have been patched. endsJob is set once a pod has been deleted without that.
	patched sync.Map
	endsJob atomic.Bool
}

// open admits requests in a namespace until end is called.
func (f *fence) open(namespace string, owned, untilHandoff context.Context) (end func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	s := f.syncs[namespace]
	if s == nil {
		s = &syncs{owned: owned}
		s.staying, s.leave = context.WithCancel(context.Background())
		f.syncs[namespace] = s
	}
	s.count++
	stop := context.AfterFunc(untilHandoff, s.leave)
	return func() {
		stop()
		f.mu.Lock()
		defer f.mu.Unlock()
		s.count--
		if s.count == 0 {
			delete(f.syncs, namespace)
		}
	}
}

// RoundTrip implements http.RoundTripper.
func (f *fence) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, err := f.admit(request)
	if err != nil {
		if request.Body != nil {
			_ = request.Body.Close() // It is in memory.
		}
		return nil, err
	}
	return f.next.RoundTrip(request.WithContext(ctx))
}

// admit waits for the rate limit, and returns the context in which to send the request.
func (f *fence) admit(request *http.Request) (context.Context, error) {
	_, path, namespaced := strings.Cut(request.URL.Path, "/namespaces/")
	namespace, path, _ := strings.Cut(path, "/")
	resource, _, _ := strings.Cut(path, "/")
	if !namespaced || resource == "events" { // Events are sent after their sync.
		return request.Context(), f.limiter.Wait(request.Context())
	}
	f.mu.Lock()
	s := f.syncs[namespace]
	f.mu.Unlock()
	if s == nil {
		return nil, errors.New("the request belongs to no sync, so its namespace may be another replica's")
	}
	_ = f.limiter.Wait(s.staying) // It fails only when staying ends.
	if s.owned.Err() != nil || s.staying.Err() != nil && !f.mustFinish(s, request) {
		return nil, errLeaving
	}
	s.note(request)
	return s.owned, nil
}

func (s *syncs) note(request *http.Request) {
	if request.Method == http.MethodPatch {
		s.patched.Store(request.URL.Path, true)
	} else if request.Method == http.MethodDelete && !s.hasPatched(request) {
		s.endsJob.Store(true)
	}
}

func (s *syncs) hasPatched(request *http.Request) bool {
	_, patched := s.patched.Load(request.URL.Path)
	return patched
}

// mustFinish reports whether a request completes something that the next owner would get wrong if it were half done.
func (f *fence) mustFinish(s *syncs, request *http.Request) bool {
	deletes := request.Method == http.MethodDelete
	switch {
	case f.controller == CronJob:
		return true // A CronJob whose Job is not recorded in its status could fire again.
	case f.controller != Job:
		return false
	case deletes && s.hasPatched(request):
		return true // The pod has lost its finalizer. If it ran on, its result would not be counted.
	default:
		// A Job that ends has its pods deleted first, and the outcome is stored only if all of them were. Without it the
		// next owner would count those pods as failures, and could fail a Job that has succeeded.
		storesStatus := request.Method == http.MethodPut && strings.HasSuffix(request.URL.Path, "/status")
		return s.endsJob.Load() && (deletes || storesStatus)
	}
}
