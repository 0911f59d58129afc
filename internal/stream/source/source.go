// Package source makes sharded requests to any API server. It reads discovery, builds shard selectors, checks whether
// each response repeats the selector as proof that it was applied, and filters in the client where the server does not.
package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/keyspace"
	"github.com/kubeshard/kubeshard/internal/stream/capability"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// Mode says who filtered the latest response.
type Mode string

// Server means that the response carried the proof, and Local that it had to be filtered in the client. Unproven means
// that it had no proof but held only requested objects: a stock server filters custom resources and metadata-only lists
// without saying so.
const (
	Server   Mode = "server"
	Unproven Mode = "unproven"
	Local    Mode = "local"
)

// ErrNotFiltered is returned if RequireServer is set and the server does not filter.
var ErrNotFiltered = errors.New("the API server does not filter by this shard selector")

// Source makes the sharded requests for one resource. Correctness never depends on the server applying a selector: the
// client computes the point of each object that arrives, and filters again. So it does not matter which server behind a
// load balancer answers which page.
type Source struct {
	ListWatch cache.ListerWatcherWithContext
	Resource  schema.GroupVersionResource
	Locator   shard.Locator
	// Discovery is nil for a fake client. No selector is then sent.
	Discovery *capability.Directory
	Tweak     func(*metav1.ListOptions)
	// Selectors describes what Tweak sets, for comparing replicas.
	Selectors     string
	RequireServer bool
	// Moves is set if ListWatch sends keyspace.MovesParameter with its watches, and honours a list's FieldSelector.
	Moves bool
	// OnMode, if set, is told who filtered each response.
	OnMode func(context.Context, Mode)

	// ignoresSelectors is set while the latest response was filtered here.
	ignoresSelectors atomic.Bool
	// advertised is set if discovery last described sharding, as only a patched server's does.
	advertised atomic.Bool
}

// Item is an object with what was read from it before any transform.
type Item struct {
	Object   runtime.Object
	Name     cache.ObjectName
	Revision uint64 // 0 if the object has none, as with a fake client
	Point    uint64
}

// ParseRevision returns 0 for a resourceVersion that is not a number.
func ParseRevision(resourceVersion string) uint64 {
	revision, _ := strconv.ParseUint(resourceVersion, 10, 64)
	return revision
}

// IsOpaque reports whether a server gave a resourceVersion that is not a number, as an aggregated API may.
func IsOpaque(resourceVersion string) bool {
	_, err := strconv.ParseUint(resourceVersion, 10, 64)
	return err != nil && resourceVersion != ""
}

// Locate finds the point of an object.
func (s *Source) Locate(obj runtime.Object) (Item, error) {
	accessor, err := meta.Accessor(obj)
	if err != nil {
		return Item{}, err
	}
	point, err := s.Locator.Point(accessor)
	return Item{obj, cache.MetaObjectToName(accessor), ParseRevision(accessor.GetResourceVersion()), point}, err
}

// ObjectsMove reports whether an object's point can change during its life.
func (s *Source) ObjectsMove() bool {
	_, byName := s.Locator.PointOfName("", "")
	return !byName && s.Locator.Key() != shard.UID
}

// A request is the selector that is sent for some ranges.
type request struct {
	selector string    // empty if none is sent
	covers   shard.Set // what the selector asks for, which may be more than is wanted
	local    bool      // set if a selector is needed and cannot be sent
	aside    bool      // set if it is not for the shard, and so says nothing about who filters that
}

var unfiltered = request{covers: shard.All(), local: true}

// plan chooses the selector to send for some ranges. The whole hash space needs none.
func (s *Source) plan(ctx context.Context, ranges shard.Set) (request, error) {
	if ranges.Equal(shard.All()) {
		return request{covers: ranges}, nil
	}
	r, err := s.planSelector(ctx, ranges)
	if err == nil && r.local {
		err = s.note(ctx, Local)
	}
	return r, err
}

// planSelector is like the method plan, but returns a selector even for the whole hash space, if the server takes one.
func (s *Source) planSelector(ctx context.Context, ranges shard.Set) (request, error) {
	sharding, err := s.discover(ctx)
	if err != nil {
		return request{}, err
	}
	if !sharding.Supports(s.Locator) {
		return unfiltered, nil
	}
	// A selector with too many ranges for a proxy's limits asks for more than is wanted, and the rest is dropped here.
	for limit := min(sharding.MaxRanges, len(ranges.Ranges())); limit > 0; limit = limit * 7 / 8 {
		covers := coarsen(ranges, limit)
		text, err := shard.Selector{Key: s.Locator.Key(), Hash: s.Locator.Hash(), Ranges: covers}.Text()
		if err == nil && len(text) <= keyspace.MaxHeaderBytes {
			return request{selector: text, covers: covers}, nil
		}
	}
	return unfiltered, nil
}

// coarsen merges the ranges that are closest together until the set has at most limit ranges.
func coarsen(set shard.Set, limit int) shard.Set {
	ranges := set.Ranges()
	if len(ranges) <= limit {
		return set
	}
	gaps := make([]shard.Range, len(ranges)-1)
	for i := range gaps {
		gaps[i] = shard.Range{First: ranges[i].Last + 1, Last: ranges[i+1].First - 1}
	}
	slices.SortFunc(gaps, func(a, b shard.Range) int { return cmp.Compare(a.Last-a.First, b.Last-b.First) })
	return set.Union(shard.NewSet(gaps[:len(ranges)-limit]...))
}

func (s *Source) discover(ctx context.Context) (capability.Sharding, error) {
	if s.Discovery == nil {
		return capability.Sharding{}, nil
	}
	entry, err := s.Discovery.Lookup(ctx, s.Resource)
	if err != nil {
		return capability.Sharding{}, err
	}
	s.advertised.Store(entry != nil)
	// With no entry, assume what a stock server supports. If its gate is off it ignores the selector, which is harmless.
	return *cmp.Or(entry, &capability.Upstream), nil
}

// ForgetServer drops the cached discovery. It is called when the next request may reach a different server.
func (s *Source) ForgetServer() {
	if s.Discovery != nil {
		s.Discovery.Forget(s.Resource.GroupVersion())
	}
}

// note records who filtered a response. It fails if that was the client and RequireServer is set.
func (s *Source) note(ctx context.Context, mode Mode) error {
	s.ignoresSelectors.Store(mode == Local)
	if mode == Local && s.RequireServer {
		return fmt.Errorf("%w: %s by %s with %s", ErrNotFiltered, s.Resource.GroupResource(),
			s.Locator.Key(), s.Locator.Hash())
	}
	if s.OnMode != nil {
		s.OnMode(ctx, mode)
	}
	return nil
}

// send makes a call with the request's selector, and again without it if the server refuses that.
func send[T any](
	ctx context.Context,
	s *Source,
	r *request,
	options metav1.ListOptions,
	call func(context.Context, metav1.ListOptions) (T, error),
) (T, error) {
	if s.Tweak != nil {
		var selectors metav1.ListOptions
		s.Tweak(&selectors)
		options.LabelSelector, options.FieldSelector = selectors.LabelSelector, selectors.FieldSelector
	}
	options.ShardSelector = r.selector
	result, err := call(ctx, options)
	if r.selector == "" || !capability.IsRejection(err) {
		return result, err
	}
	if err := s.note(ctx, Local); err != nil {
		return result, err
	}
	*r, options.ShardSelector = unfiltered, ""
	return call(ctx, options)
}

// FiltersLocally reports whether the latest response had to be filtered in this process.
func (s *Source) FiltersLocally() bool { return s.ignoresSelectors.Load() }
