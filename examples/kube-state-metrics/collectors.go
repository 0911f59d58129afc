package main

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/cache"
	"k8s.io/kube-state-metrics/v2/pkg/builder"
	generator "k8s.io/kube-state-metrics/v2/pkg/metric_generator"
	metricsstore "k8s.io/kube-state-metrics/v2/pkg/metrics_store"
	"k8s.io/kube-state-metrics/v2/pkg/optin"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

type listWatchFunc = func(client kubernetes.Interface, namespace, fieldSelector string) cache.ListerWatcher

// startCollectors runs kube-state-metrics' collectors on a shard, until ctx ends.
func startCollectors(
	ctx context.Context, client kubernetes.Interface, mine *informer.Shard, resources []string,
) (metricsstore.MetricsWriterList, error) {
	withoutOptIns, err := optin.NewMetricFamilyFilter(nil)
	collectors := builder.NewBuilder()
	if err := errors.Join(err, collectors.WithEnabledResources(resources)); err != nil {
		return nil, err
	}
	collectors.WithFamilyGeneratorFilter(withoutOptIns)
	var problems []error
	collectors.WithGenerateStoresFunc(
		func(families []generator.FamilyGenerator, example any, listWatch listWatchFunc, _ bool, _ int64) []cache.Store {
			families = generator.FilterFamilyGenerators(withoutOptIns, families)
			store := metricsstore.NewMetricsStore(generator.ExtractMetricFamilyHeaders(families),
				generator.ComposeMetricGenFuncs(families))
			problems = append(problems, follow(ctx, mine,
				informer.Source{ListWatch: listWatch(client, "", ""), Object: example.(runtime.Object)}, store))
			return []cache.Store{store}
		})
	writers := collectors.Build()
	return writers, errors.Join(problems...)
}

// follow keeps a store equal to the shard. An object that leaves with its range is deleted from it, and so
// are its metrics.
func follow(ctx context.Context, mine *informer.Shard, source informer.Source, store cache.Store) error {
	kinds, _, err := scheme.Scheme.ObjectKinds(source.Object)
	if err != nil {
		return err
	}
	resource, _ := meta.UnsafeGuessKindToResource(kinds[0])
	listWatch, err := informer.NewListerWatcher(mine, informer.Config{Resource: resource, Source: source, Key: shard.UID})
	if err != nil {
		return err
	}
	go cache.NewReflector(listWatch, source.Object, store, 0).RunWithContext(ctx)
	return nil
}
