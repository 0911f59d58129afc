package informer_test

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
)

// An aggregated API may have versions that cannot be ordered. This one's watch is also behind for ever.
func TestCatchUpWithVersionsThatAreNotNumbers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var version atomic.Pointer[string]
		lw := &cache.ListWatch{
			ListWithContextFunc: func(context.Context, metav1.ListOptions) (runtime.Object, error) {
				pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web", ResourceVersion: *version.Load()}}
				return &corev1.PodList{
					ListMeta: metav1.ListMeta{ResourceVersion: pod.ResourceVersion}, Items: []corev1.Pod{pod},
				}, nil
			},
			WatchFuncWithContext: func(context.Context, metav1.ListOptions) (watch.Interface, error) {
				return watch.NewFake(), nil
			},
		}
		mine := informer.NewShard(nil, shard.All(), informer.Options{})
		pods, err := informer.New(mine, informer.Config{
			Resource: corev1.SchemeGroupVersion.WithResource("pods"),
			Source:   informer.Source{ListWatch: lw, Object: &corev1.Pod{}}, Key: shard.NamespacedName,
		}, 0, nil)
		must(err)
		version.Store(new("first"))
		go pods.RunWithContext(t.Context())
		for _, want := range []string{"first", "second", "third"} {
			version.Store(&want)
			must(mine.CatchUp(t.Context(), shard.All()))
			if stored, err := pods.Get("", "web"); err != nil || stored.(*corev1.Pod).ResourceVersion != want {
				t.Errorf("after catching up with %q: %v, %v", want, stored, err)
			}
		}
	})
}
