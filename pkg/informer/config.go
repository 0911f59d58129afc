package informer

import (
	"context"
	"errors"
	"reflect"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/internal/stream/feed"
	"github.com/kubeshard/kubeshard/internal/stream/source"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

var (
	// ErrNotOwned means that an object or a range is outside the Shard's ranges.
	ErrNotOwned = feed.ErrNotOwned
	// ErrNotSynced means that an object's range is the Shard's, but has not been fetched yet.
	ErrNotSynced = errors.New("this part of the shard is not synced yet")
	// ErrNotInShard means that the shard has no such object, and that the object's point cannot be computed from its
	// name. Only the API server can say whether it exists in another shard.
	ErrNotInShard = errors.New("not found in this replica's shard")
	// ErrNotFiltered is the error of RequireServerFiltering.
	ErrNotFiltered = source.ErrNotFiltered
)

// Config says what to list and watch, and how to shard it.
type Config struct {
	// Resource is looked up in discovery, and names the informer in logs and metrics.
	Resource schema.GroupVersionResource
	// Source makes the requests, and so decides the namespace. See From.
	Source Source
	// Key is required.
	Key shard.Key
	// Hash has a default for each key; see shard.Hash.
	Hash shard.Hash
	// TweakListOptions may set the label and field selectors. Other changes are ignored.
	TweakListOptions func(*metav1.ListOptions)
}

// Source lists and watches objects of one Go type.
type Source struct {
	// ListWatch must pass ShardSelector, Limit, Continue and ResourceVersion on to the server.
	ListWatch cache.ListerWatcher
	// Object is an empty object of the type.
	Object runtime.Object
}

// Client is a typed, dynamic or metadata client of one resource, such as clientset.CoreV1().Pods("").
type Client[List runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (List, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// From makes a Source of a client.
func From[List runtime.Object](client Client[List]) Source {
	source := Source{ListWatch: &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return client.List(ctx, options)
		},
		WatchFuncWithContext: client.Watch,
	}}
	if list := reflect.TypeFor[List](); list.Kind() == reflect.Pointer && list.Elem().Kind() == reflect.Struct {
		if items, ok := list.Elem().FieldByName("Items"); ok && items.Type.Kind() == reflect.Slice {
			source.Object, _ = reflect.New(items.Type.Elem()).Interface().(runtime.Object)
		}
	}
	return source
}

// source validates a Config, and returns the Source that makes its requests.
func (s *Shard) source(config Config) (*source.Source, error) {
	example, ok := config.Source.Object.(metav1.Object)
	switch {
	case config.Source.ListWatch == nil || !ok:
		return nil, errors.New("Config.Source needs a ListWatch and an Object; make it with informer.From")
	case config.Resource.Version == "" || config.Resource.Resource == "":
		return nil, errors.New("Config.Resource needs a version and a resource name")
	case config.Key == "":
		return nil, errors.New("Config.Key is required; shard.NamespacedName suits most controllers")
	}
	locator, err := shard.NewLocator(config.Key, config.Hash)
	if err != nil {
		return nil, err
	}
	if _, err := locator.Point(example); err != nil {
		return nil, err
	}
	var selectors metav1.ListOptions
	if config.TweakListOptions != nil {
		config.TweakListOptions(&selectors)
	}
	return &source.Source{
		Selectors:     selectors.LabelSelector + ";" + selectors.FieldSelector,
		ListWatch:     cache.ToListerWatcherWithContext(config.Source.ListWatch),
		Resource:      config.Resource,
		Locator:       locator,
		Discovery:     s.discovery,
		Tweak:         config.TweakListOptions,
		RequireServer: s.options.RequireServerFiltering,
	}, nil
}
