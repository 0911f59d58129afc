package library

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func TestReadYourWrites(t *testing.T) {
	onBoth(t, func(s *scene) {
		s.managerOptions.Client.Cache = &client.CacheOptions{EnableReadYourWritesConsistency: new(true)}
		s.options.Keys = map[client.Object]shard.Key{&corev1.Service{}: shard.NamespacedName}
		s.scale(2)
		n := s.nodes[0]
		c := n.GetClient()
		n.net.setLag(20*time.Millisecond, "services")
		ctx, cancel := context.WithTimeout(s.Context(), time.Minute)
		defer cancel()
		for _, read := range []func(name string) (*corev1.Service, error){
			func(name string) (*corev1.Service, error) {
				service := &corev1.Service{}
				return service, client.IgnoreNotFound(c.Get(ctx, s.key(name), service))
			},
			func(string) (*corev1.Service, error) {
				var list corev1.ServiceList
				err := c.List(ctx, &list)
				return &append(list.Items, corev1.Service{})[0], err
			},
		} {
			for i := range 8 {
				service := &corev1.Service{
					ObjectMeta: s.meta(fmt.Sprint("s", i)),
					Spec:       corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: "a"},
				}
				patch := func(format string) client.Patch {
					return client.RawPatch("application/merge-patch+json", []byte(format))
				}
				last := ""
				for step, write := range []func() error{
					func() error { return c.Create(ctx, service) },
					func() error { service.Spec.ExternalName = "b"; return c.Update(ctx, service) },
					func() error { return c.Patch(ctx, service, patch(`{"spec":{"externalName":"c"}}`)) },
					func() error { return c.Status().Patch(ctx, service, patch(`{"metadata":{"annotations":{"a":"b"}}}`)) },
					func() error { service.Annotations["a"] = "c"; return c.Status().Update(ctx, service) },
					func() error {
						return c.Apply(ctx, corev1apply.Service(service.Name, s.namespace).WithLabels(map[string]string{"a": "b"}),
							client.FieldOwner("test"))
					},
					func() error {
						return c.Status().Apply(ctx, corev1apply.Service(service.Name,
							s.namespace).WithAnnotations(map[string]string{"b": "c"}), client.FieldOwner("test"))
					},
					func() error { return c.Delete(ctx, &corev1.Service{ObjectMeta: s.meta(service.Name)}) },
				} {
					Check(s, write())
					got, want := Must(read(service.Name))(s), &corev1.Service{}
					Check(s, client.IgnoreNotFound(s.admin.Get(ctx, s.key(service.Name), want)))
					if got.ResourceVersion != want.ResourceVersion || want.ResourceVersion == last {
						s.Fatalf("%s, write %d: read version %q, and wrote %q after %q",
							service.Name, step, got.ResourceVersion, want.ResourceVersion, last)
					}
					last = want.ResourceVersion
				}
			}
		}
	})
}

// There is no control: controller-runtime documents that its own consistency fails with several namespaces.
func TestReadYourWritesWhenOneNamespaceLags(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	s.managerOptions.Client.Cache = &client.CacheOptions{EnableReadYourWritesConsistency: new(true)}
	namespaces := s.addNamespaces(1)
	s.scale(1)
	c := s.nodes[0].GetClient()
	ctx, cancel := context.WithTimeout(s.Context(), 30*time.Second) // A quiet watch's bookmark would come later.
	defer cancel()
	Check(s, c.List(ctx, &corev1.SecretList{}))
	s.nodes[0].net.setLag(300*time.Millisecond, namespaces[0]+"/secrets")
	late := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespaces[0], Name: "late"}}
	prompt := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespaces[1], Name: "prompt"}}
	Check(s, errors.Join(c.Create(ctx, late), c.Create(ctx, prompt)))
	for _, secret := range []*corev1.Secret{prompt, late} {
		Check(s, c.Get(ctx, client.ObjectKeyFromObject(secret), secret))
	}

	late.StringData = map[string]string{"a": "b"}
	Check(s, errors.Join(c.Update(ctx, late), c.Delete(ctx, late)))
	for range 2 {
		if err := c.Get(ctx, client.ObjectKeyFromObject(late), late); !apierrors.IsNotFound(err) {
			s.Errorf("after the deletion: %v", err)
		}
	}
}

// otherShardsNames starts two replicas with read-your-writes consistency, and returns the first. The names are of
// ConfigMaps that do not exist, and would be the second's.
func (s *scene) otherShardsNames() (n *node, names []string) {
	s.managerOptions.Client.Cache = &client.CacheOptions{EnableReadYourWritesConsistency: new(true)}
	all := s.createParents("p")
	s.scale(2)
	n = s.nodes[0]
	Eventually(s, func() error { return expect("cached", cachedIn(s, n)+cachedIn(s, s.nodes[1]), parents) })
	for _, obj := range all {
		if n.GetCache().Get(sharded.ShardOnly(s.Context()), s.key(obj.Name), &corev1.ConfigMap{}) != nil {
			names = append(names, obj.Name)
		}
	}
	s.deleteParents()
	Eventually(s, func() error { return expect("cached", cachedIn(s, n), 0) })
	return n, names
}

// The List widens the cache, whose watch then brings the other shard's events from before the deletions.
func TestListThatWidensTheCacheOmitsWhatWasDeleted(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	n, names := s.otherShardsNames()
	ctx, c := s.Context(), n.GetClient()
	var listed atomic.Bool
	Check(s, n.GetCache().IndexField(ctx, &corev1.ConfigMap{}, "spy", func(obj client.Object) []string {
		if listed.Load() && slices.Contains(names, obj.GetName()) {
			s.Errorf("%s entered the cache after the List", obj.GetName())
		}
		return nil
	}))
	n.net.setLag(time.Second, "configmaps")
	for _, name := range names {
		Check(s, errors.Join(c.Create(ctx, &corev1.ConfigMap{ObjectMeta: s.meta(name)}),
			c.Delete(ctx, &corev1.ConfigMap{ObjectMeta: s.meta(name)})))
	}
	var list corev1.ConfigMapList
	Check(s, errors.Join(c.List(ctx, &list), expect("objects", len(list.Items), 0)))
	listed.Store(true)
	s.create(&corev1.ConfigMap{ObjectMeta: s.meta("last")})
	Eventually(s, func() error { return c.Get(ctx, s.key("last"), &corev1.ConfigMap{}) })
}

// The list that widens the cache has the object, and is still on its way when the object is deleted.
func TestDeletionIsReadWhileTheCacheWidens(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		n, names := s.otherShardsNames()
		ctx, c := s.Context(), n.GetClient()
		doomed, own := &corev1.ConfigMap{ObjectMeta: s.meta(names[0])}, &corev1.ConfigMap{ObjectMeta: s.meta("p0")}
		for i := 1; slices.Contains(names, own.Name); i++ {
			own.Name = fmt.Sprint("p", i)
		}
		s.create(doomed)
		s.create(own)
		s.awaitCached(n, own) // The watch has passed the other object's revision.

		n.net.setLag(2*time.Second, "configmaps")
		fetched, noteFetched := context.WithCancel(ctx)
		deleted, noteDeleted := context.WithCancel(ctx)
		defer noteDeleted()
		n.net.afterEach(http.MethodGet, "configmaps", func(resp *http.Response) {
			if resp.Request.URL.Query().Get("limit") == "500" {
				noteFetched()
				<-deleted.Done()
				time.Sleep(100 * time.Millisecond) // The second List is waiting by now.
			}
		})
		background(s.T, func(ctx context.Context) { _ = c.List(ctx, &corev1.ConfigMapList{}) })
		<-fetched.Done()
		Check(s, c.Delete(ctx, doomed))
		noteDeleted()
		var list corev1.ConfigMapList
		Check(s, errors.Join(c.List(ctx, &list), expect("objects", len(list.Items), 1)))
	})
}

// consistentNode starts one replica with read-your-writes consistency, and its cache of Secrets.
func (s *scene) consistentNode() (*node, context.Context) {
	s.managerOptions.Client.Cache = &client.CacheOptions{EnableReadYourWritesConsistency: new(true)}
	s.scale(1)
	ctx, cancel := context.WithTimeout(s.Context(), 30*time.Second)
	s.Cleanup(cancel)
	Check(s, s.nodes[0].GetClient().List(ctx, &corev1.SecretList{}))
	return s.nodes[0], ctx
}

func (s *scene) awaitCached(n *node, obj client.Object) {
	Eventually(s, func() error {
		cached := obj.DeepCopyObject().(client.Object)
		err := n.GetCache().Get(sharded.ShardOnly(s.Context()), client.ObjectKeyFromObject(obj), cached)
		return errors.Join(err, expect("the cached UID", cached.GetUID(), obj.GetUID()))
	})
}

func TestReadsGoOnWhenADeletedNameIsReusedAtOnce(t *testing.T) {
	onBoth(t, func(s *scene) {
		s.create(&corev1.Secret{ObjectMeta: s.meta("x")})
		n, ctx := s.consistentNode()
		successor := &corev1.Secret{ObjectMeta: s.meta("x")}
		n.net.afterEach(http.MethodDelete, "secrets", func(*http.Response) {
			s.create(successor)
			s.awaitCached(n, successor)
		})
		Check(s, n.GetClient().Delete(ctx, &corev1.Secret{ObjectMeta: s.meta("x")}))
		var got corev1.Secret
		Check(s, n.GetClient().Get(ctx, s.key("x"), &got))
		Check(s, expect("the UID", got.UID, successor.UID))
	})
}

func TestDeletionByNameIsReadAfterAnotherClientReusedTheName(t *testing.T) {
	onBoth(t, func(s *scene) {
		n, ctx := s.consistentNode()
		first, second := &corev1.Secret{ObjectMeta: s.meta("x")}, &corev1.Secret{ObjectMeta: s.meta("x")}
		Check(s, errors.Join(n.GetClient().Create(ctx, first), s.admin.Delete(ctx, first)))
		s.create(second)
		s.awaitCached(n, second)
		n.net.setLag(500*time.Millisecond, "secrets")
		Check(s, n.GetClient().Delete(ctx, &corev1.Secret{ObjectMeta: s.meta("x")}))
		if err := n.GetClient().Get(ctx, s.key("x"), &corev1.Secret{}); !apierrors.IsNotFound(err) {
			s.Errorf("after the deletion: %v", err)
		}
	})
}

func TestListWaitsForAWriteThatIsInFlight(t *testing.T) {
	onBothModels(t, func(s *scene) {
		n, ctx := s.consistentNode()
		n.net.setLag(500*time.Millisecond, "secrets")
		stored, created := make(chan struct{}), make(chan error, 1)
		n.net.afterEach(http.MethodPost, "secrets", func(*http.Response) {
			close(stored)
			time.Sleep(300 * time.Millisecond)
		})
		go func() { created <- n.GetClient().Create(ctx, &corev1.Secret{ObjectMeta: s.meta("x")}) }()
		<-stored
		var list corev1.SecretList
		Check(s, n.GetClient().List(ctx, &list))
		Check(s, errors.Join(expect("Secrets", len(list.Items), 1), <-created))
	})
}

// There is no control: controller-runtime refuses to delete by name an object that it has not cached.
func TestDeletionByNameIsReadWhileTheCreationIsInFlight(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		n, ctx := s.consistentNode()
		n.net.setLag(500*time.Millisecond, "secrets")
		stored, created := make(chan struct{}), make(chan error, 1)
		n.net.afterEach(http.MethodPost, "secrets", func(*http.Response) {
			close(stored)
			time.Sleep(300 * time.Millisecond)
		})
		go func() { created <- n.GetClient().Create(ctx, &corev1.Secret{ObjectMeta: s.meta("x")}) }()
		<-stored
		Check(s, errors.Join(n.GetClient().Delete(ctx, &corev1.Secret{ObjectMeta: s.meta("x")}), <-created))
		if err := n.GetClient().Get(ctx, s.key("x"), &corev1.Secret{}); !apierrors.IsNotFound(err) {
			s.Errorf("after the deletion: %v", err)
		}
	})
}
