package clientgo

import (
	"context"
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/tools/cache"

	shardinformer "github.com/kubeshard/kubeshard/pkg/informer"
)

// DynamicFactory takes the place of dynamicinformer's factory. Its informers hold the replica's namespaces.
func (r *Replica) DynamicFactory(
	client dynamic.Interface, resync time.Duration, selection Selection,
) shardinformer.GenericFactory {
	return newGenericFactory(r, &unstructured.Unstructured{}, resync, selection,
		func(resource schema.GroupVersionResource, namespace string) shardinformer.Client[*unstructured.UnstructuredList] {
			return client.Resource(resource).Namespace(namespace)
		})
}

// MetadataFactory is the same for metadatainformer's.
func (r *Replica) MetadataFactory(
	client metadata.Interface, resync time.Duration, selection Selection,
) shardinformer.GenericFactory {
	return newGenericFactory(r, &metav1.PartialObjectMetadata{}, resync, selection,
		func(resource schema.GroupVersionResource, namespace string) shardinformer.Client[*metav1.PartialObjectMetadataList] {
			return client.Resource(resource).Namespace(namespace)
		})
}

type genericFactory struct {
	newInformer func(schema.GroupVersionResource) *informer
	running     sync.WaitGroup

	mu        sync.Mutex // guards the fields below
	informers map[schema.GroupVersionResource]*informer
	started   map[schema.GroupVersionResource]*informer
	shutDown  bool
}

func newGenericFactory[List runtime.Object](
	r *Replica, example runtime.Object, resync time.Duration, selection Selection,
	clientOf func(resource schema.GroupVersionResource, namespace string) shardinformer.Client[List],
) *genericFactory {
	r.noteSelection(selection)
	f := &genericFactory{
		informers: map[schema.GroupVersionResource]*informer{}, started: map[schema.GroupVersionResource]*informer{},
	}
	f.newInformer = func(resource schema.GroupVersionResource) *informer {
		return r.newInformer(example, resync, selection, func() (*meta.RESTMapping, cache.ListerWatcherWithContext, error) {
			gvk, err := r.mapper.KindFor(resource)
			if err != nil {
				return nil, nil, err
			}
			mapping, err := r.mapper.RESTMapping(gvk.GroupKind(), gvk.Version)
			if err != nil {
				return nil, nil, err
			}
			return mapping, selected(clientOf(resource, selection.namespaceOf(mapping)), selection), nil
		})
	}
	return f
}

func selected[List runtime.Object](client shardinformer.Client[List], selection Selection) *cache.ListWatch {
	return &cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			selection.apply(&options)
			return client.List(ctx, options)
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			selection.apply(&options)
			return client.Watch(ctx, options)
		},
	}
}

func (f *genericFactory) ForResource(resource schema.GroupVersionResource) informers.GenericInformer {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.informers[resource] == nil {
		f.informers[resource] = f.newInformer(resource)
		f.informers[resource].use()
	}
	return genericInformer{f.informers[resource], resource.GroupResource()}
}

func (f *genericFactory) Start(stop <-chan struct{}) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for resource, i := range f.informers {
		if f.started[resource] == nil && !f.shutDown {
			f.started[resource] = i
			f.running.Go(func() { i.Run(stop) })
		}
	}
}

func (f *genericFactory) WaitForCacheSync(stop <-chan struct{}) map[schema.GroupVersionResource]bool {
	f.mu.Lock()
	started := maps.Clone(f.started)
	f.mu.Unlock()
	synced := map[schema.GroupVersionResource]bool{}
	for resource, i := range started {
		synced[resource] = cache.WaitForCacheSync(stop, i.HasSynced)
	}
	return synced
}

func (f *genericFactory) Shutdown() {
	f.mu.Lock()
	f.shutDown = true
	f.mu.Unlock()
	f.running.Wait()
}

type genericInformer struct {
	informer *informer
	resource schema.GroupResource
}

func (g genericInformer) Informer() cache.SharedIndexInformer { return g.informer }

func (g genericInformer) Lister() cache.GenericLister {
	return cache.NewGenericLister(g.informer.GetIndexer(), g.resource)
}
