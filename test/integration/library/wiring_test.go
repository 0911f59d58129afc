package library

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	"github.com/kubeshard/kubeshard/test/internal/memserver"
)

// longestDelay is the most that a wiring asks a queue to wait.
const longestDelay = 9 * time.Second

type requestQueue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// wiring is how a random controller is put together, and where it runs.
type wiring struct {
	Server memserver.Kind
	Key    shard.Key
	Hash   shard.Hash
	// Lag is the most by which a replica's watches of objects are behind.
	Lag time.Duration
	// Whole names the sharded type that is cached whole from the start, if any.
	Whole string

	// Guarded uses Guard in place of the builder. OwnQueue gives the controller a queue that shows its priorities.
	Guarded, OwnQueue, Renamed bool
	// These say how the requests of each source are added.
	Account, Secret, Channel, Late adding
	// WatchesSecrets maps Secrets to other shards' objects. WatchesLate adds a watch to the first replica, once it runs.
	WatchesSecrets, WatchesLate bool
	ChildChangesOnly            bool
	SlowPredicate, Transform    bool
	// BreaksInformer takes the rights to a watched type away halfway. LongWork makes one object's reconciles slow.
	BreaksInformer, LongWork bool
	// ReadsAll makes Reconcile list across shards.
	ReadsAll bool
	// ByNamespace lists no type, in place of Key and Hash. The objects that map to a parent then lie in another namespace.
	ByNamespace bool
}

// adding is the delay and the priority of a source's requests.
type adding struct {
	Delay    time.Duration
	Priority int
}

func (a adding) add(q requestQueue, request reconcile.Request) {
	q.(priorityqueue.PriorityQueue[reconcile.Request]).AddWithOpts(
		priorityqueue.AddOpts{After: a.Delay, Priority: &a.Priority}, request)
}

func randomWiring(rng *rand.Rand) wiring {
	oneIn := func(n int) bool { return rng.IntN(n) == 0 }
	how := func() adding { return adding{pick(rng, 0, longestDelay), pick(rng, 0, 0, 7, -3)} }
	w := wiring{
		Server: pick(rng, memserver.Patched, memserver.Stock),
		Key:    pick(rng, shard.NamespacedName, shard.Namespace, shard.UID),
		Lag:    pick(rng, 0, 1500*time.Millisecond), Whole: pick(rng, "", "", "", "configmaps", "secrets"),
		Guarded: oneIn(4), OwnQueue: !oneIn(4), Renamed: oneIn(3),
		Account: how(), Secret: how(), Channel: how(), Late: how(),
		WatchesSecrets: oneIn(3), WatchesLate: oneIn(3), ChildChangesOnly: oneIn(2), SlowPredicate: oneIn(3),
		Transform: oneIn(2), BreaksInformer: oneIn(4), LongWork: oneIn(4), ReadsAll: oneIn(6),
	}
	if w.Server == memserver.Stock && w.Key == shard.Namespace {
		w.Hash = shard.FNV1a
	}
	return w
}

func (w wiring) configure(s *scene) {
	s.options.Key, s.options.Hash = w.Key, w.Hash
	s.options.Owns = append(s.options.Owns, &corev1.Event{})
	s.options.Whole = map[string][]client.Object{"configmaps": s.options.For, "secrets": s.options.Owns[:1]}[w.Whole]
	if w.ByNamespace {
		s.options.For, s.options.Owns, s.options.Key, s.options.Hash = nil, nil, "", ""
	}
	s.managerOptions.Cache.DefaultNamespaces = nil
	s.managerOptions.Controller.MaxConcurrentReconciles = families
	if w.LongWork { // That work ignores its context, and may begin in a replica that is stopping.
		s.managerOptions.GracefulShutdownTimeout = new(2 * longWork)
	}
	if w.Transform {
		s.managerOptions.Cache.DefaultTransform = func(obj any) (any, error) {
			obj.(client.Object).SetUID("")
			obj.(client.Object).SetResourceVersion("")
			return obj, nil
		}
	}
}

// mapping enqueues the parent NAME for an object named PREFIXNAME. That is in the object's namespace, unless
// an annotation names another. It leaves an initial list to the watch of For.
func mapping(prefix string, how adding) handler.EventHandler {
	enqueue := func(obj client.Object, q requestQueue) {
		if name, concerns := strings.CutPrefix(obj.GetName(), prefix); concerns {
			how.add(q, requestFor(cmp.Or(obj.GetAnnotations()["for"], obj.GetNamespace()), name)[0])
		}
	}
	return handler.Funcs{
		CreateFunc: func(_ context.Context, e event.CreateEvent, q requestQueue) {
			if !e.IsInInitialList {
				enqueue(e.Object, q)
			}
		},
		UpdateFunc:  func(_ context.Context, e event.UpdateEvent, q requestQueue) { enqueue(e.ObjectNew, q) },
		DeleteFunc:  func(_ context.Context, e event.DeleteEvent, q requestQueue) { enqueue(e.Object, q) },
		GenericFunc: func(_ context.Context, e event.GenericEvent, q requestQueue) { enqueue(e.Object, q) },
	}
}

// observedQueue tells the priority of each request that a worker takes.
type observedQueue struct {
	priorityqueue.PriorityQueue[reconcile.Request]
	taken func(reconcile.Request, int)
}

func (q observedQueue) GetWithPriority() (request reconcile.Request, priority int, shutdown bool) {
	request, priority, shutdown = q.PriorityQueue.GetWithPriority()
	q.taken(request, priority)
	return request, priority, shutdown
}

// process is what a wiring connects a controller to.
type process struct {
	reconciler reconcile.Reconciler
	taken      func(reconcile.Request, int)
	channel    <-chan event.GenericEvent
	// alarms are set by every replica when it starts.
	alarms map[reconcile.Request]time.Time
}

func (w wiring) build(ctx context.Context, n *node, p process) (controller.Controller, error) {
	var options controller.Options
	if w.OwnQueue {
		options.NewQueue = func(string, workqueue.TypedRateLimiter[reconcile.Request]) requestQueue {
			return observedQueue{priorityqueue.New[reconcile.Request](""), p.taken}
		}
	}
	name := "parents"
	if w.Renamed {
		name = fmt.Sprint(name, n.id)
	}
	parents := predicate.NewPredicateFuncs(func(obj client.Object) bool {
		if w.SlowPredicate {
			time.Sleep(20 * time.Millisecond)
			_ = n.GetClient().Get(ctx, client.ObjectKeyFromObject(obj), &corev1.ServiceAccount{}) // It only takes time.
		}
		return true
	})
	children := predicate.Funcs{CreateFunc: func(event.CreateEvent) bool { return !w.ChildChangesOnly }}
	raw := []source.Source{
		source.Channel(p.channel, mapping("", w.Channel)),
		source.Func(func(_ context.Context, q requestQueue) error {
			for request, due := range p.alarms {
				if time.Until(due) > 0 {
					q.AddAfter(request, time.Until(due))
				}
			}
			return nil
		}),
	}
	if w.WatchesSecrets {
		raw = append(raw, source.Kind[client.Object](n.GetCache(), &corev1.Secret{}, mapping("secret-", w.Secret)))
	}
	if err := n.GetFieldIndexer().IndexField(ctx, &corev1.Secret{}, "parent", byControllerName); err != nil {
		return nil, err
	}
	if w.Guarded {
		return w.guard(n, name, options, p.reconciler, parents, children, raw)
	}
	b := sharded.NewControllerManagedBy(n).Named(name).WithOptions(options).
		For(&corev1.ConfigMap{}, builder.WithPredicates(parents)).
		Owns(&corev1.Secret{}, builder.WithPredicates(children)).Owns(&corev1.Event{}).
		Watches(&corev1.ServiceAccount{}, mapping("account-", w.Account))
	for _, src := range raw {
		b.WatchesRawSource(src)
	}
	return b.Build(p.reconciler)
}

func (w wiring) guard(
	n *node, name string, options controller.Options, r reconcile.Reconciler, parents, children predicate.Predicate,
	sources []source.Source,
) (c controller.Controller, err error) {
	options.Reconciler, err = sharded.Guard(n, r, &options,
		sharded.GuardOptions[reconcile.Request]{For: &corev1.ConfigMap{}, Predicates: []predicate.Predicate{parents}})
	if err != nil {
		return nil, err
	}
	if c, err = controller.New(name, n, options); err != nil {
		return nil, err
	}
	kind := func(obj client.Object, h handler.EventHandler, filters ...predicate.Predicate) source.Source {
		return source.Kind(n.GetCache(), obj, sharded.WithinShard(h), filters...)
	}
	toOwner := handler.EnqueueRequestForOwner(n.GetScheme(), n.GetRESTMapper(), &corev1.ConfigMap{},
		handler.OnlyControllerOwner())
	toAccountsParent := mapping("account-", w.Account)
	if !w.ByNamespace {
		toAccountsParent = sharded.WithinShard(toAccountsParent)
	}
	for _, src := range append(sources, kind(&corev1.ConfigMap{}, &handler.EnqueueRequestForObject{}, parents),
		kind(&corev1.Secret{}, toOwner, children), kind(&corev1.Event{}, toOwner),
		source.Kind[client.Object](n.GetCache(), &corev1.ServiceAccount{}, toAccountsParent)) {
		err = errors.Join(err, c.Watch(src))
	}
	return c, err
}
