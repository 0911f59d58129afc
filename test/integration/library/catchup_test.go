package library

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	"github.com/kubeshard/kubeshard/test/internal/memserver"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// Each server shares one etcd with the others, so the collection is made once.
func TestCatchUpNeedsNoList(t *testing.T) {
	t.Parallel()
	namespace := newNamespace(t, 30)
	objects := admin(t).CoreV1().ConfigMaps(namespace)
	for _, name := range []string{"on", "off", "stock", "stock-v1.38"} {
		t.Run(name, func(t *testing.T) {
			net := newNetwork(t, name)
			client := Must(kubernetes.NewForConfig(net.config()))(t)
			mine := informer.NewShard(client.Discovery(), halves[0], informer.Options{})
			held := Must(informer.New(mine, configMapConfig(client, namespace, shard.NamespacedName), 0, nil))(t)
			background(t, func(ctx context.Context) { held.RunWithContext(ctx) })
			Check(t, mine.WaitForSync(t.Context(), halves[0]))

			net.setLag(300*time.Millisecond, "configmaps")
			listed := 0
			for round := range 5 {
				victim := held.GetStore().List()[0].(*corev1.ConfigMap)
				Check(t, objects.Delete(t.Context(), victim.Name, metav1.DeleteOptions{}))
				Must(objects.Create(t.Context(),
					&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(name, "-", round)}},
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
			if listed > 0 {
				t.Errorf("%d of 5 catch-ups listed", listed)
			}
		})
	}
}

// quietInformer is an informer of a quiet type, whose server can be kept from sending bookmarks.
type quietInformer struct {
	net         *network
	shard       *informer.Shard
	noBookmarks atomic.Bool
	logs        tally
}

func newQuietInformer(t *testing.T) *quietInformer {
	q := &quietInformer{net: newNetwork(t, *usual)}
	q.net.setIntercept(func(req *http.Request) (*http.Response, error) {
		if query := req.URL.Query(); q.noBookmarks.Load() {
			query.Del("allowWatchBookmarks")
			req.URL.RawQuery = query.Encode()
		}
		return nil, nil
	})
	client := Must(kubernetes.NewForConfig(q.net.config()))(t)
	q.shard = informer.NewShard(client.Discovery(), halves[0], informer.Options{})
	config := configMapConfig(client, newNamespace(t, 10), shard.NamespacedName)
	background(t, q.logs.logging(Must(informer.New(q.shard, config, 0, nil))(t).RunWithContext))
	Check(t, q.shard.WaitForSync(t.Context(), halves[0]))
	return q
}

// catchUp writes to another resource, and counts the lists of the catch-up that follows.
func (q *quietInformer) catchUp(t *testing.T) (lists int) {
	newNamespace(t, 0)
	before := len(q.net.calls())
	Check(t, q.shard.CatchUp(t.Context(), halves[0]))
	for _, c := range q.net.calls()[before:] {
		if c.query.Get("limit") == "500" {
			lists++
		}
	}
	return lists
}

func TestServerThatSendsNoBookmarksIsListedAtOnce(t *testing.T) {
	inModel(t, memserver.Stock, *Seed, func(t *testing.T) {
		q := newQuietInformer(t)
		q.noBookmarks.Store(true)
		Check(t, expect("the first catch-up's lists", q.catchUp(t), 1))
		began := time.Now()
		Check(t, expect("the second catch-up's lists", q.catchUp(t), 1))
		Check(t, expect("it waited for a bookmark", time.Since(began) >= time.Second, false))
		_, logged := q.logs.with("for want of a bookmark", "configmaps")
		Check(t, expect("the lists that were logged", logged, 2))
	})
}

func TestServerThatMissesSomeBookmarksIsNotListed(t *testing.T) {
	inModel(t, memserver.Stock, *Seed, func(t *testing.T) {
		q := newQuietInformer(t)
		Check(t, expect("lists", q.catchUp(t), 0))
		q.noBookmarks.Store(true)
		time.AfterFunc(9*time.Second, func() { q.noBookmarks.Store(false) })
		Check(t, expect("lists during the lapse", q.catchUp(t), 0))
		Check(t, expect("lists after it", q.catchUp(t), 0))
	})
}

// A list cannot show an object that is gone again, while a watch that is behind the list still has its events to bring.
func TestObjectThatCameAndWentHasPassedWhenTheWaitEnds(t *testing.T) {
	for way, first := range map[string]shard.Set{"gain": halves[0], "catch-up": shard.All()} {
		t.Run(way, func(t *testing.T) {
			modelled(t, func(t *testing.T) {
				ctx, net, namespace := t.Context(), newNetwork(t, *usual), newNamespace(t, 10)
				client, objects := Must(kubernetes.NewForConfig(net.config()))(t), admin(t).CoreV1().ConfigMaps(namespace)
				mine := informer.NewShard(client.Discovery(), first, informer.Options{})
				held := Must(informer.New(mine, configMapConfig(client, namespace, shard.NamespacedName), 0, nil))(t)
				seen := record(t, held)
				background(t, held.RunWithContext)
				Check(t, mine.WaitForSync(ctx, first))

				net.setLag(500*time.Millisecond, "configmaps")
				brief := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "brief"}}
				locator := Must(shard.NewLocator(shard.NamespacedName, ""))(t)
				for halves[0].Contains(Must(locator.Point(brief))(t)) {
					brief.Name += "x"
				}
				brief = Must(objects.Create(ctx, brief, metav1.CreateOptions{}))(t)
				brief.Data = map[string]string{"v": "2"}
				Must(objects.Update(ctx, brief, metav1.UpdateOptions{}))(t)
				Check(t, objects.Delete(ctx, brief.Name, metav1.DeleteOptions{}))
				if way == "gain" {
					mine.SetRanges(shard.All())
					Check(t, mine.WaitForSync(ctx, shard.All()))
				} else {
					Check(t, mine.CatchUp(ctx, shard.All()))
				}
				Check(t, mine.WaitForHandlers(ctx))
				var events []string
				for _, n := range seen.of("") {
					if n.obj.Name == brief.Name {
						events = append(events, n.kind+n.obj.Data["v"])
					}
				}
				Check(t, expect("its events", strings.Join(events, " "), "add update2 delete2"))
			})
		})
	}
}

// settleForwarding starts two replicas that use the CA. The function that it returns makes the first or the second
// forward a request to the other, which must serve it in time. Call it for each once, in that order.
func (t *tenancy) settleForwarding(reader func(*node) client.Reader) (forwardFrom func(sender int)) {
	events := channels{}
	t.useCA(reader, watchSecrets, func(n *node, b *sharded.Builder) { events.source(n, mapping("", adding{}))(b) })
	t.settle(2)
	return func(sender int) {
		sent := time.Now()
		events.send(t.nodes[sender], &corev1.ConfigMap{ObjectMeta: t.in(t.tenantOf(t.nodes[1-sender]), "absent", "")})
		t.awaitUsers(tenants+sender+1, "1")
		if took := time.Since(sent); took >= mailTime {
			t.Fatalf("the request took %v", took)
		}
	}
}

// The sender's list is at a later revision than the server's cache of a quiet type, which then sends no bookmark.
func TestForwardedRequestCausesNoListOfAQuietType(t *testing.T) {
	onShardedTenancy(t, func(t *tenancy) {
		forwardFrom := t.settleForwarding(cached)
		for i := range t.nodes {
			receiver := t.nodes[1-i]
			before := receiver.reads("secrets")
			forwardFrom(i)
			Check(t, expect("lists", receiver.reads("secrets"), before))
		}
	})
}

// The last event of the type is one that the receiver never gets. A stock server's cache has nothing later to show.
func TestForwardedRequestIsPromptAfterAnEventOfAnotherShard(t *testing.T) {
	onShardedTenancy(t, func(t *tenancy) {
		forwardFrom := t.settleForwarding(live)
		for i, sender := range t.nodes {
			t.create(&corev1.Secret{ObjectMeta: t.in(t.tenantOf(sender), "unused", "")})
			time.Sleep(settleTime)
			forwardFrom(i)
		}
	})
}
