//go:build clientgo38

package main

import (
	"fmt"
	"slices"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/sharding"
	clientfeatures "k8s.io/client-go/features"
	featuretesting "k8s.io/client-go/features/testing"
	"k8s.io/client-go/informers"
)

// TestUpstreamShardedInformer uses client-go's own, which compares our proof byte for byte.
func TestUpstreamShardedInformer(t *testing.T) {
	client := startServer(t)
	selector := sharding.NewSelector(
		sharding.ShardRangeRequirement{Key: "object.metadata.uid", Start: "0xc000000000000000", End: "0x10000000000000000"},
		sharding.ShardRangeRequirement{Key: "object.metadata.uid", Start: "0x0000000000000000", End: "0x4000000000000000"},
	)
	list, err := client.CoreV1().ConfigMaps("default").List(t.Context(),
		metav1.ListOptions{ShardSelector: selector.String()})
	check(t, err)
	var want []string
	for _, item := range list.Items {
		want = append(want, "default/"+item.Name)
	}
	if list.ShardInfo == nil || list.ShardInfo.Selector != selector.String() || len(want) == objects {
		t.Fatalf("the list has %d objects and the proof %v", len(want), list.ShardInfo)
	}
	for _, watchList := range []bool{true, false} {
		t.Run(fmt.Sprint("WatchList=", watchList), func(t *testing.T) {
			featuretesting.SetFeatureDuringTest(t, clientfeatures.WatchListClient, watchList)
			factory := informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithNamespace("default"),
				informers.WithShardSelector(selector))
			store := factory.Core().V1().ConfigMaps().Informer().GetStore()
			factory.Start(t.Context().Done())
			t.Cleanup(factory.Shutdown)
			factory.WaitForCacheSync(t.Context().Done())
			if got := slices.Sorted(slices.Values(store.ListKeys())); !slices.Equal(got, want) {
				t.Errorf("the store holds %v, want %v", got, want)
			}
		})
	}
}
