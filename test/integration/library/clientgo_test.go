package library

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/metadata"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kubeshard/kubeshard/pkg/clientgo"
	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/informer"
	"github.com/kubeshard/kubeshard/pkg/shard"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

type nameQueue = workqueue.TypedRateLimitingInterface[toolscache.ObjectName]

func newNameQueue() nameQueue {
	return workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[toolscache.ObjectName]())
}

// issuer is one process of a program on plain client-go. Its users read the shared Secret through a lister, and it also
// works on each Namespace. Its handlers add to the queues that it made, and know nothing of the guards.
type issuer struct {
	*tenancy
	*node
	replica *clientgo.Replica // nil for the control
	factory informers.SharedInformerFactory
	worked  *tally
	ended   chan error
	read    readCA
}

// readCA is how a user reads the shared Secret.
type readCA func(context.Context, *issuer) (*corev1.Secret, error)

func getCA(_ context.Context, i *issuer) (*corev1.Secret, error) {
	return i.factory.Core().V1().Secrets().Lister().Secrets(i.shared).Get("ca")
}

func getCALive(ctx context.Context, i *issuer) (*corev1.Secret, error) {
	ca := i.ca()
	return ca, i.admin.Get(ctx, client.ObjectKeyFromObject(ca), ca)
}

func findCAInAllNamespaces(_ context.Context, i *issuer) (*corev1.Secret, error) {
	all, err := i.factory.Core().V1().Secrets().Lister().List(labels.Everything())
	if at := slices.IndexFunc(all, func(s *corev1.Secret) bool { return s.Name == "ca" }); at >= 0 {
		return all[at], nil
	}
	return nil, errors.Join(errors.New("no Secret is named ca"), err)
}

func (t *tenancy) selection() clientgo.Selection {
	return clientgo.Selection{TweakListOptions: func(o *metav1.ListOptions) { o.LabelSelector = t.labels.String() }}
}

func (t *tenancy) startIssuer(worked *tally) *issuer { return t.startIssuerWith(worked, getCA) }

func (t *tenancy) startIssuerWith(worked *tally, read readCA) *issuer {
	t.started++
	n := &node{id: t.started, net: newNetwork(t.T, *usual), registry: prometheus.NewRegistry()}
	i := &issuer{tenancy: t, node: n, worked: worked, ended: make(chan error, 1), read: read}
	i.factory = informers.NewSharedInformerFactoryWithOptions(Must(kubernetes.NewForConfig(n.net.config()))(t), 0,
		informers.WithTweakListOptions(t.selection().TweakListOptions))
	run := i.work
	if !t.plain {
		i.replica = Must(clientgo.NewReplica(n.net.config(),
			clientgo.Options{Group: "g", Namespace: t.namespace, Metrics: n.registry}))(t)
		Check(t, clientgo.Shard(i.replica, i.factory, scheme.Scheme, t.selection()))
		run = func(ctx context.Context) error { return i.replica.Run(ctx, i.work) }
	}
	n.stop = background(t.T, func(ctx context.Context) { i.ended <- run(ctx) })
	return i
}

func (i *issuer) work(ctx context.Context) error {
	core := i.factory.Core().V1()
	users := core.ConfigMaps().Lister()
	userQueue, namespaceQueue := newNameQueue(), newNameQueue()
	on := func(informer toolscache.SharedIndexInformer, do func(toolscache.ObjectName)) error {
		hear := func(obj any) { do(Must(toolscache.DeletionHandlingObjectToName(obj))(i.T)) }
		_, err := informer.AddEventHandler(toolscache.ResourceEventHandlerFuncs{
			AddFunc: hear, UpdateFunc: func(_, obj any) { hear(obj) }, DeleteFunc: hear,
		})
		return err
	}
	err := errors.Join(on(core.ConfigMaps().Informer(), userQueue.Add),
		on(core.Namespaces().Informer(), namespaceQueue.Add),
		on(core.Secrets().Informer(), func(secret toolscache.ObjectName) {
			if secret.Name == "ca" {
				for _, user := range Must(users.List(labels.Everything()))(i.T) {
					userQueue.Add(toolscache.MetaObjectToName(user))
				}
			}
		}))
	i.factory.Start(ctx.Done())
	defer i.factory.Shutdown()
	i.factory.WaitForCacheSync(ctx.Done())
	var workers sync.WaitGroup
	for name, queue := range map[string]nameQueue{"users": userQueue, "namespaces": namespaceQueue} {
		if i.replica != nil {
			queue = clientgo.Guard(i.replica, name, queue)
		}
		context.AfterFunc(ctx, queue.ShutDown)
		workers.Go(func() {
			for item, done := queue.Get(); !done; item, done = queue.Get() {
				i.worked.add(name, item.String(), fmt.Sprint("by ", i.id))
				if ca, err := i.read(ctx, i); name == "users" && ctx.Err() == nil {
					i.noteRead(item, ca, err)
				}
				queue.Done(item)
			}
		})
	}
	workers.Wait()
	return err
}

func (i *issuer) noteRead(user toolscache.ObjectName, ca *corev1.Secret, err error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	switch {
	case err == nil:
		i.saw[user.String()] = valueOf(ca)
	case apierrors.IsNotFound(err):
		i.saw[user.String()] = absent
	default:
		i.saw[user.String()] = err.Error()
	}
}

func TestClientGoProgramOwnsNamespaces(t *testing.T) {
	onTenancies(t, func(t *tenancy) {
		var worked tally
		all := []*issuer{t.startIssuer(&worked)}
		if !t.plain {
			all = append(all, t.startIssuer(&worked), t.startIssuer(&worked))
		}
		time.Sleep(10 * settleTime)
		t.awaitUsers(tenants, "1")
		worked.reset()
		t.annotate(t.ca(), "2")
		for _, namespace := range t.namespaces {
			t.annotate(&corev1.Namespace{ObjectMeta: t.in("", namespace, "")}, "changed")
		}
		t.awaitUsers(tenants, "2")
		time.Sleep(settleTime)
		Check(t, errors.Join(worked.has(tenants, "users")(), worked.has(tenants, "namespaces")())) // Each has one worker.
		own := 0
		for _, i := range all {
			if count, _ := worked.with("namespaces", fmt.Sprint("by ", i.id)); count == 0 {
				t.Errorf("replica %d has worked on no cluster-scoped object", i.id)
			}
			own += len(clientgo.ShardOnly(i.factory.Core().V1().Secrets().Informer().GetIndexer()).List())
			for _, c := range i.net.calls() {
				if path.Base(c.path) == "serviceaccounts" {
					t.Fatal("nobody asked for an informer of ServiceAccounts")
				}
			}
		}
		Check(t, expect("Secrets in all shards", own, tenants+1))

		worked.reset()
		all[0].stop()
		Check(t, <-all[0].ended)
		if t.plain {
			t.startIssuer(&worked)
		}
		Check(t, t.admin.Delete(t.Context(), t.ca()))
		t.awaitUsers(tenants, absent)
		if count, _ := worked.with("namespaces"); count == 0 {
			t.Error("no cluster-scoped object was worked on by its next owner")
		}
	})
}

// onTwoIssuers runs a test with the replica that owns the shared Secret, another, and a namespace of that other one.
// In the control they are the same.
func onTwoIssuers(t *testing.T, test func(t *tenancy, home, other *issuer, tenant string)) {
	for name, read := range map[string]readCA{"get": getCA, "live": getCALive, "list": findCAInAllNamespaces} {
		t.Run(name, func(t *testing.T) {
			onTenancies(t, func(t *tenancy) {
				var worked tally
				home := t.startIssuerWith(&worked, read)
				other := home
				if !t.plain {
					other = t.startIssuerWith(&worked, read)
				}
				time.Sleep(10 * settleTime)
				t.awaitUsers(tenants, "1")
				if !t.plain && other.replica.Owns(t.shared, "ca") {
					home, other = other, home
				}
				at := slices.IndexFunc(t.namespaces, func(name string) bool { return t.plain || other.replica.Owns(name, "") })
				test(t, home, other, t.namespaces[at])
			})
		})
	}
}

// The user's replica has an old copy of the Secrets, and the Secret's owner has looked for its users already.
func TestClientGoUserThatIsCreatedJustAfterAChangeSeesIt(t *testing.T) {
	onTwoIssuers(t, func(t *tenancy, _, other *issuer, tenant string) {
		Must(other.read(t.Context(), other))(t)
		other.net.setLag(20*time.Second, "secrets")
		t.annotate(t.ca(), "2")
		time.Sleep(2 * settleTime)
		t.create(&corev1.ConfigMap{ObjectMeta: t.in(tenant, "new", "ca")})
		t.awaitUsers(tenants+1, "2")
	})
}

// The Secret's owner would look for its users in an old copy of them.
func TestClientGoUserThatIsCreatedJustBeforeAChangeSeesIt(t *testing.T) {
	onTwoIssuers(t, func(t *tenancy, home, _ *issuer, tenant string) {
		Must(home.factory.Core().V1().ConfigMaps().Lister().List(labels.Everything()))(t)
		home.net.setLag(5*time.Second, "configmaps")
		t.create(&corev1.ConfigMap{ObjectMeta: t.in(tenant, "new", "ca")})
		t.awaitUsers(tenants+1, "1")
		t.annotate(t.ca(), "2")
		t.awaitUsers(tenants+1, "2")
	})
}

func TestClientGoWorkEndsWithTheLease(t *testing.T) {
	onShardedTenancy(t, func(t *tenancy) {
		var worked tally
		first := t.startIssuer(&worked)
		t.awaitUsers(tenants, "1")
		first.cutOff()
		t.startIssuer(&worked)
		if err := <-first.ended; !errors.Is(err, coordinator.ErrLeaseLost) {
			t.Fatalf("Run has returned %v", err)
		}
		t.annotate(t.ca(), "2")
		t.awaitUsers(tenants, "2")
	})
}

func TestClientGoGenericFactoriesHoldTheShard(t *testing.T) {
	onShardedTenancy(t, func(t *tenancy) {
		var worked tally
		all := []*issuer{t.startIssuer(&worked), t.startIssuer(&worked)}
		time.Sleep(10 * settleTime)
		own := 0
		for _, i := range all {
			for _, factory := range []informer.GenericFactory{
				i.replica.DynamicFactory(Must(dynamic.NewForConfig(i.net.config()))(t), 0, t.selection()),
				i.replica.MetadataFactory(Must(metadata.NewForConfig(i.net.config()))(t), 0, t.selection()),
			} {
				secrets := factory.ForResource(corev1.SchemeGroupVersion.WithResource("secrets"))
				t.Cleanup(factory.Shutdown)
				factory.Start(t.Context().Done())
				factory.WaitForCacheSync(t.Context().Done())
				own += len(clientgo.ShardOnly(secrets.Informer().GetIndexer()).List())
				Must(secrets.Lister().ByNamespace(t.shared).Get("ca"))(t)
				Check(t, expect("listed", len(Must(secrets.Lister().List(labels.Everything()))(t)), tenants+1))
			}
		}
		Check(t, expect("Secrets in all shards of both", own, 2*(tenants+1)))
	})
}

func TestClientGoTypeMayHaveASelectionOfItsOwn(t *testing.T) {
	onShardedTenancy(t, func(t *tenancy) {
		r := Must(clientgo.NewReplica(server(t.T, *usual).Config(), clientgo.Options{Group: "g", Namespace: t.namespace}))(t)
		factory := informers.NewSharedInformerFactory(admin(t.T), 0)
		none := clientgo.Selection{TweakListOptions: func(o *metav1.ListOptions) { o.LabelSelector = "none" }}
		Check(t, errors.Join(clientgo.Shard(r, factory, scheme.Scheme, none, &corev1.Secret{}),
			clientgo.Shard(r, factory, scheme.Scheme, t.selection())))
		secrets, users := factory.Core().V1().Secrets().Lister(), factory.Core().V1().ConfigMaps().Lister()
		ctx, stop := context.WithCancel(t.Context())
		Check(t, r.Run(ctx, func(ctx context.Context) error {
			defer stop()
			factory.Start(ctx.Done())
			factory.WaitForCacheSync(ctx.Done())
			return errors.Join(expect("Secrets", len(Must(secrets.List(labels.Everything()))(t)), 0),
				expect("ConfigMaps", len(Must(users.List(labels.Everything()))(t)), tenants))
		}))
	})
}

func TestClientGoInformerThatIsFirstReadAfterItsStart(t *testing.T) {
	onTenancies(t, func(t *tenancy) {
		var worked tally
		i := t.startIssuer(&worked)
		t.awaitUsers(tenants, "1")
		t.create(&corev1.ServiceAccount{ObjectMeta: t.in(t.shared, "account", "")})
		accounts := i.factory.Core().V1().ServiceAccounts()
		informer := accounts.Informer()
		i.factory.Start(t.Context().Done())
		toolscache.WaitForCacheSync(t.Context().Done(), informer.HasSynced)
		informer.Run(t.Context().Done()) // A second run does nothing.
		Must(accounts.Lister().ServiceAccounts(t.shared).Get("account"))(t)
	})
}

func TestClientGoSelectionMustBeTheFactorys(t *testing.T) {
	onShardedTenancy(t, func(t *tenancy) {
		config := server(t.T, *usual).Config()
		r := Must(clientgo.NewReplica(config, clientgo.Options{Group: "g", Namespace: t.namespace}))(t)
		for _, option := range []informers.SharedInformerOption{
			informers.WithNamespace("one"), informers.WithTweakListOptions(t.selection().TweakListOptions),
		} {
			factory := informers.NewSharedInformerFactoryWithOptions(admin(t.T), 0, option)
			if clientgo.Shard(r, factory, scheme.Scheme, clientgo.Selection{}) == nil {
				t.Error("a selection that is wider than the factory's was accepted")
			}
		}
	})
}

func TestObjectsOfEveryShardedInformerAreCounted(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		clients, registry := admin(s.T), prometheus.NewRegistry()
		s.createParents("p")
		s.create(&corev1.Secret{ObjectMeta: s.meta("unguarded")})
		mine := informer.NewShard(clients.Discovery(), shard.None(), informer.Options{})
		group := Must(coordinator.New(clients.CoordinationV1(),
			coordinator.Options{Namespace: s.namespace, Group: "g", Cache: mine, Metrics: registry}))(s)
		for resource, from := range map[string]informer.Source{
			"configmaps": informer.From(clients.CoreV1().ConfigMaps(s.namespace)),
			"secrets":    informer.From(clients.CoreV1().Secrets(s.namespace)),
		} {
			objects := Must(informer.New(mine, informer.Config{
				Resource: corev1.SchemeGroupVersion.WithResource(resource), Source: from, Key: shard.NamespacedName,
			}, 0, nil))(s)
			background(s.T, objects.RunWithContext)
			if resource == "configmaps" {
				queue := coordinator.GuardQueue(group, "q", objects, newNameQueue())
				s.Cleanup(queue.ShutDown)
				go func() {
					for item, shutdown := queue.Get(); !shutdown; item, shutdown = queue.Get() {
						queue.Done(item)
					}
				}()
			}
		}
		background(s.T, func(ctx context.Context) { Check(s, group.Run(ctx)) })
		Eventually(s, func() error {
			return expect("objects", gather(s.T, registry).Sum("kubeshard_owned_objects"), parents+1)
		})
	})
}

func TestInformerAndCoordinatorMustAgreeOnTheKey(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		clients := admin(s.T)
		mine := informer.NewShard(clients.Discovery(), shard.None(), informer.Options{})
		objects := Must(informer.New(mine, informer.Config{
			Resource: configMaps, Source: informer.From(clients.CoreV1().ConfigMaps("")), Key: shard.Namespace,
		}, 0, nil))(s)
		group := Must(coordinator.New(clients.CoordinationV1(),
			coordinator.Options{Namespace: s.namespace, Group: "g", Cache: mine, Metrics: prometheus.NewRegistry()}))(s)
		defer coordinator.GuardQueue(group, "q", objects, newNameQueue()).ShutDown()
		if err := group.Run(s.Context()); err == nil || !strings.Contains(err.Error(), "set the same Key and Hash") {
			s.Errorf("Run has returned %v", err)
		}
		_, err := corelisters.NewConfigMapLister(objects.GetIndexer()).ConfigMaps("elsewhere").Get("any")
		Check(s, expect("a lister says that the name is another shard's", errors.Is(err, informer.ErrNotOwned), true))
	})
}
