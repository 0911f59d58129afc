package informer

import (
	"fmt"
	"maps"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"
)

func namespaceIndex() cache.Indexers {
	return cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}
}

// TypedFactory is a SharedInformerFactory of client-go, or one generated for custom resources.
type TypedFactory[NewFunc any] interface {
	InformerFor(runtime.Object, NewFunc) cache.SharedIndexInformer
}

// Register shards one type of a factory. The factory's informer and lister for that type then
// hold the shard, and its other types stay whole. Call it before anything asks for the type.
//
// The factory's resync period and transform apply. Its namespace and TweakListOptions do not, because the factory does
// not expose them: give them again in the Config.
func Register[Clientset any, NewFunc ~func(Clientset, time.Duration) cache.SharedIndexInformer](
	s *Shard, factory TypedFactory[NewFunc], config Config,
) (*Informer, error) {
	if _, err := s.source(config); err != nil {
		return nil, err
	}
	var sharded *Informer
	err := fmt.Errorf("the factory already has an informer for %T; call Register before anything asks for that type",
		config.Source.Object)
	factory.InformerFor(config.Source.Object, func(_ Clientset, resync time.Duration) cache.SharedIndexInformer {
		sharded, err = New(s, config, resync, namespaceIndex())
		return sharded
	})
	return sharded, err
}

// GenericFactory is the factory of dynamicinformer or of metadatainformer.
type GenericFactory interface {
	Start(stop <-chan struct{})
	ForResource(schema.GroupVersionResource) informers.GenericInformer
	WaitForCacheSync(stop <-chan struct{}) map[schema.GroupVersionResource]bool
	Shutdown()
}

// Overlay returns a factory that serves the configured resources from sharded informers, and all
// others from base. Dynamic and metadata factories need it, as they have no InformerFor.
// No option of base applies to the sharded informers.
func Overlay(s *Shard, base GenericFactory, resync time.Duration, configs ...Config) (GenericFactory, error) {
	o := &overlay{base: base, sharded: map[schema.GroupVersionResource]*Informer{}}
	for _, config := range configs {
		sharded, err := New(s, config, resync, namespaceIndex())
		if err == nil && o.sharded[config.Resource] != nil {
			sharded.mirror.OnStop()
			err = fmt.Errorf("%s is configured twice", config.Resource.GroupResource())
		}
		if err != nil {
			for _, made := range o.sharded {
				made.mirror.OnStop()
			}
			return nil, err
		}
		o.sharded[config.Resource] = sharded
	}
	return o, nil
}

type overlay struct {
	base    GenericFactory
	sharded map[schema.GroupVersionResource]*Informer
	start   sync.Once
	running sync.WaitGroup
}

func (o *overlay) Start(stop <-chan struct{}) {
	o.base.Start(stop)
	o.start.Do(func() {
		for _, sharded := range o.sharded {
			o.running.Go(func() { sharded.Run(stop) })
		}
	})
}

func (o *overlay) ForResource(resource schema.GroupVersionResource) informers.GenericInformer {
	if sharded := o.sharded[resource]; sharded != nil {
		return genericInformer{sharded}
	}
	return o.base.ForResource(resource)
}

func (o *overlay) WaitForCacheSync(stop <-chan struct{}) map[schema.GroupVersionResource]bool {
	synced := map[schema.GroupVersionResource]bool{}
	for resource, sharded := range o.sharded {
		synced[resource] = cache.WaitForCacheSync(stop, sharded.HasSynced)
	}
	maps.Copy(synced, o.base.WaitForCacheSync(stop))
	return synced
}

func (o *overlay) Shutdown() {
	o.start.Do(func() {})
	o.base.Shutdown()
	o.running.Wait()
}

type genericInformer struct{ informer *Informer }

func (g genericInformer) Informer() cache.SharedIndexInformer { return g.informer }

func (g genericInformer) Lister() cache.GenericLister {
	return cache.NewGenericLister(g.informer.GetIndexer(), g.informer.mirror.Feed.Source.Resource.GroupResource())
}
