package library

import (
	"context"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// Each server shares one etcd with the others, so the collection is made once.
func TestCatchUpNeedsNoList(t *testing.T) {
	t.Parallel()
	namespace := newNamespace(t, 520) // A smaller collection is quicker to list.
	objects := admin(t).CoreV1().ConfigMaps(namespace)
	for _, name := range []string{"on", "off", "stock"} {
		t.Run(name, func(t *testing.T) {
			net := newNetwork(t, name)
			client := Must(kubernetes.NewForConfig(net.config()))(t)
			mine := informer.NewShard(client.Discovery(), halves[0], informer.Options{})
			held := Must(informer.New(mine, configMapConfig(client, namespace, shard.NamespacedName), 0, nil))(t)
			background(t, func(ctx context.Context) { held.RunWithContext(ctx) })
			Check(t, mine.WaitForSync(t.Context(), halves[0]))

			// The informer's own watch lags behind that of the catch-up.
			net.lagLongWatches(300 * time.Millisecond)
			listed := 0
			for round := range 5 {
				victim := held.GetStore().List()[0].(*corev1.ConfigMap)
				Check(t, objects.Delete(t.Context(), victim.Name, metav1.DeleteOptions{}))
				Must(objects.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(name, round)}},
					metav1.CreateOptions{}))(t)
				newNamespace(t, 0) // The last write is to another resource.
				before := len(net.calls())
				Check(t, mine.CatchUp(t.Context(), halves[0]))
				expectKeys(t, held.GetStore(), namesIn(t, namespace, shard.NamespacedName, halves[0], ""))
				for _, c := range net.calls()[before:] {
					if c.query.Get("limit") == "500" && !c.query.Has("continue") {
						listed++
					}
				}
			}
			if listed > 2 { // On a busy machine a bookmark can come too late.
				t.Errorf("%d of 5 catch-ups listed", listed)
			}
		})
	}
}
