package sharded

import (
	"context"
	"fmt"
	"reflect"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// maxLiveRequests bounds the requests for one live read. A cache that is limited to some namespaces has an informer for
// each, and does not say which informer has which namespace, so a live read may have to try them all.
const maxLiveRequests = 8

// getLive reads one object from the API server, and returns nil if there is none. It lists by name through the
// informers' own ListerWatchers, so the cache's selectors and transform apply, and no permission to "get" is needed.
// Where that cannot be done, it starts to cache the type in full and returns answered false.
func getLive(ctx context.Context, s *store, key types.NamespacedName) (found client.Object, answered bool, err error) {
	parts := s.currentParts()
	if len(parts) == 0 || len(parts) > maxLiveRequests {
		return nil, false, s.widen(getTooCostly)
	}
	if err := s.stores.fallbacks.note(s.form, s.kind, toLive, getElsewhere); err != nil {
		return nil, false, err
	}
	byName := fields.Set{"metadata.name": key.Name}
	if s.kind.namespaced {
		byName["metadata.namespace"] = key.Namespace
	}
	for _, p := range parts {
		list, err := p.lister.ListWithContext(ctx, metav1.ListOptions{FieldSelector: byName.AsSelector().String(), Limit: 2})
		if err != nil {
			return nil, false, fmt.Errorf("reading %s %s from the API server: %w", s.form, key, err)
		}
		items, err := meta.ExtractList(list)
		switch {
		case err != nil:
			return nil, false, err
		case len(items) == 0:
			continue
		case client.ObjectKeyFromObject(items[0].(client.Object)) != key:
			return nil, false, s.widen(getTooCostly) // The cache has put its own field selector in place of ours.
		}
		found, err = p.transformed(items[0].(client.Object))
		if err != nil {
			return nil, false, err
		}
		found.GetObjectKind().SetGroupVersionKind(s.gvk)
		return found, true, nil
	}
	return nil, true, nil
}

func (p *part) transformed(obj client.Object) (client.Object, error) {
	if p.transform == nil {
		return obj, nil
	}
	result, err := p.transform(obj)
	if err != nil {
		return nil, fmt.Errorf("transform: %w", err)
	}
	if reflect.TypeOf(result) != reflect.TypeOf(obj) {
		return nil, fmt.Errorf("the cache's transform turned a %T into a %T", obj, result)
	}
	return result.(client.Object), nil
}
