package workloads

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"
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

// syncs are those that are under way in one namespace. The fence's lock guards the fields.
type syncs struct {
	count int
	// owned ends when the replica loses the namespace, and staying as soon as a handoff begins.
	owned, staying context.Context
	leave          context.CancelFunc
	// patched holds the paths that have been patched. endsJob is set once a pod has been deleted without that.
	patched sets.Set[string]
	endsJob bool
}

// open admits requests in a namespace until end is called.
func (f *fence) open(namespace string, owned, untilHandoff context.Context) (end func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	s := f.syncs[namespace]
	if s == nil {
		s = &syncs{owned: owned, patched: sets.New[string]()}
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
	if s == nil && request.Method == http.MethodGet { // A restored CronJob's status can name another namespace.
		return request.Context(), f.limiter.Wait(request.Context())
	}
	if s == nil {
		return nil, errors.New("the request belongs to no sync, so its namespace may be another replica's")
	}
	_ = f.limiter.Wait(s.staying) // It fails only when staying ends.
	f.mu.Lock()
	defer f.mu.Unlock()
	if s.owned.Err() != nil || s.staying.Err() != nil && !f.mustFinishLocked(s, request) {
		return nil, errLeaving
	}
	if request.Method == http.MethodPatch {
		s.patched.Insert(request.URL.Path)
	} else if request.Method == http.MethodDelete && !s.patched.Has(request.URL.Path) {
		s.endsJob = true
	}
	return s.owned, nil
}

// mustFinishLocked reports whether a request completes something that the next owner would get wrong if left half done.
func (f *fence) mustFinishLocked(s *syncs, request *http.Request) bool {
	deletes := request.Method == http.MethodDelete
	switch {
	case f.controller == CronJob:
		return true // A CronJob whose Job is not recorded in its status could fire again.
	case f.controller == Deployment:
		return true // A rollout whose new ReplicaSet is not recorded in its status could have no progress deadline.
	case f.controller != Job:
		return false
	case deletes && s.patched.Has(request.URL.Path):
		return true // The pod has lost its finalizer. If it ran on, its result would not be counted.
	default:
		// A Job that ends has its pods deleted first, and the outcome is stored only if all of them were. Without it the
		// next owner would count those pods as failures, and could fail a Job that has succeeded.
		storesStatus := request.Method == http.MethodPut && strings.HasSuffix(request.URL.Path, "/status")
		return s.endsJob && (deletes || storesStatus)
	}
}
