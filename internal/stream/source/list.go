package source

import (
	"context"
	"errors"
	"strconv"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/memory"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// PageSize is the usual limit of a list.
const PageSize = 500

// Page is the objects of one response that lie in the requested ranges.
type Page struct {
	Items           []Item
	ResourceVersion string
	IsLast          bool
}

// List reads the current objects in ranges, which must not be empty. It holds one response in memory at a time, and
// each item is a copy, so keeping an item does not keep its whole page. A limit of zero asks for everything in one
// response.
func (s *Source) List(ctx context.Context, ranges shard.Set, limit int64, each func(Page) error) (err error) {
	defer func() {
		if err != nil {
			s.ForgetServer()
		}
	}()
	r, err := s.plan(ctx, ranges)
	if err != nil {
		return err
	}
	return s.list(ctx, r, ranges, metav1.ListOptions{Limit: limit}, each)
}

// ListUnsharded is List for the objects of all shards. With a namespace, it leaves out the others if the ListWatch
// honours a list's FieldSelector.
func (s *Source) ListUnsharded(ctx context.Context, namespace string, each func(Page) error) error {
	options := metav1.ListOptions{Limit: PageSize}
	if namespace != "" { // It is not paged; see firstPage.
		options = metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.namespace", namespace).String()}
	}
	return s.list(ctx, request{covers: shard.All(), aside: true}, shard.All(), options, each)
}

func (s *Source) list(
	ctx context.Context, r request, ranges shard.Set, options metav1.ListOptions, each func(Page) error,
) error {
	var first firstPage
	usual := options.Limit
	for number := 1; ; number++ {
		response, err := s.fetchWithinMemory(ctx, &r, &options)
		if err != nil {
			return err
		}
		page := Page{ResourceVersion: response.resourceVersion, IsLast: response.continueToken == ""}
		for _, item := range response.items {
			if ranges.Contains(item.Point) && !first.names.Has(item.Name) {
				page.Items = append(page.Items, item)
			}
		}
		if err := each(page); err != nil {
			return err
		}
		if number == 1 {
			first = firstPageOf(response)
		}
		switch {
		case response.continueToken != "":
			options.Continue, options.Limit = response.continueToken, min(usual, options.Limit+(options.Limit+3)/4)
		case number == 2 && len(response.items) == 0 && first.inOneNamespace:
			options = metav1.ListOptions{
				ResourceVersion: first.resourceVersion, ResourceVersionMatch: metav1.ResourceVersionMatchExact,
			}
		default:
			return nil
		}
	}
}

// Present returns the collection's present resourceVersion, by a consistent list of one object.
func (s *Source) Present(ctx context.Context) (string, error) {
	list, err := send(ctx, s, &request{}, metav1.ListOptions{Limit: 1}, s.ListWatch.ListWithContext)
	if err != nil {
		return "", err
	}
	listMeta, err := meta.ListAccessor(list)
	if err != nil {
		return "", err
	}
	return listMeta.GetResourceVersion(), nil
}

// ErrNotByName means that a ListWatch ignored the field selector of a list by name.
var ErrNotByName = errors.New("the list was not limited to one name")

// ByName lists one object as it was at a revision, or as it is now if that is zero. The item has no Object if there is
// none that matches the ListWatch's own selectors.
func (s *Source) ByName(ctx context.Context, name cache.ObjectName, revision uint64) (item Item, err error) {
	selected := fields.Set{"metadata.name": name.Name}
	if name.Namespace != "" {
		selected["metadata.namespace"] = name.Namespace
	}
	options := metav1.ListOptions{FieldSelector: selected.AsSelector().String(), Limit: 2}
	if revision != 0 {
		options.ResourceVersion = strconv.FormatUint(revision, 10)
		options.ResourceVersionMatch = metav1.ResourceVersionMatchExact
	}
	list, err := s.ListWatch.ListWithContext(ctx, options)
	if err != nil {
		return item, err
	}
	err = meta.EachListItem(list, func(obj runtime.Object) error {
		if item, err = s.Locate(obj); err == nil && item.Name != name {
			return ErrNotByName
		}
		return err
	})
	return item, err
}

// firstPage guards against a fault of stock API servers. For a cluster-wide list with the field
// selector metadata.namespace=X, they write the first continue token relative to that namespace and
// read it relative to the cluster. The second page then starts over, or is empty. The selector may be
// hidden inside a ListWatch, so the fault is recognised from the responses: repeated objects are
// dropped, and an empty second page is checked by a list without a limit.
type firstPage struct {
	names           sets.Set[cache.ObjectName]
	inOneNamespace  bool
	resourceVersion string
}

func firstPageOf(r response) firstPage {
	if r.continueToken == "" {
		return firstPage{}
	}
	names, namespaces := sets.New[cache.ObjectName](), sets.New[string]()
	for _, item := range r.items {
		names.Insert(item.Name)
		namespaces.Insert(item.Name.Namespace)
	}
	return firstPage{
		names:           names,
		inOneNamespace:  len(namespaces) == 1 && !namespaces.Has(""),
		resourceVersion: r.resourceVersion,
	}
}

// A response is all that one request returned, whether or not it was wanted.
type response struct {
	items           []Item
	resourceVersion string
	continueToken   string
}

// fetchWithinMemory lowers the limit of a page until the process has room for the response.
func (s *Source) fetchWithinMemory(ctx context.Context, r *request, options *metav1.ListOptions) (response, error) {
	for ; options.Limit > 1; options.Limit = (options.Limit + 3) / 4 {
		if response, err := s.fetch(memory.LimitResponse(ctx), r, *options); !errors.Is(err, memory.ErrTooLarge) {
			return response, err
		}
	}
	return s.fetch(ctx, r, *options)
}

func (s *Source) fetch(ctx context.Context, r *request, options metav1.ListOptions) (response, error) {
	list, err := send(ctx, s, r, options, s.ListWatch.ListWithContext)
	if err != nil {
		return response{}, err
	}
	listMeta, err := meta.ListAccessor(list)
	if err != nil {
		return response{}, err
	}
	result := response{resourceVersion: listMeta.GetResourceVersion(), continueToken: listMeta.GetContinue()}
	mode := r.modeOf(listProof(list))
	if err := meta.EachListItemWithAlloc(list, func(obj runtime.Object) error {
		item, err := s.Locate(obj)
		if !r.covers.Contains(item.Point) {
			mode = Local
		}
		result.items = append(result.items, item)
		return err
	}); err != nil || r.aside {
		return result, err
	}
	return result, s.note(ctx, mode)
}

func (r request) modeOf(proof string) Mode {
	switch {
	case r.local:
		return Local
	case proof == r.selector:
		return Server
	default:
		return Unproven
	}
}

func listProof(list runtime.Object) (proof string) {
	switch list := list.(type) {
	case *unstructured.UnstructuredList:
		proof, _, _ = unstructured.NestedString(list.Object, "metadata", "shardInfo", "selector")
	case metav1.ShardedListInterface:
		if info := list.GetShardInfo(); info != nil {
			proof = info.Selector
		}
	}
	return proof
}
