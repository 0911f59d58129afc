package objectcache

import (
	"errors"
	"fmt"
	"sync"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
)

// ErrFallback is sharded.ErrFallback.
var ErrFallback = errors.New("refused by sharded.Options.Fallback")

// remedy is the kind of fallback: a live read, a loan of one namespace, or a cache of the whole type.
type remedy string

const (
	toLive      remedy = "live"
	toNamespace remedy = "namespace"
	toWhole     remedy = "whole"
)

// cause is why the shard is not enough. Its label is a value in metrics.
type cause struct{ label, what, fix string }

const (
	wantShard   = "if this replica's own objects are enough, pass it sharded.ShardOnly(ctx); "
	acceptWhole = "to accept the cost, add the type to sharded.Options.Whole"
)

var (
	getElsewhere = cause{"get", "a Get that this shard cannot answer",
		"if it is of the reconciled object's own child, pass it sharded.OwnChildren(ctx); " +
			"to spend memory in place of requests, add the type to sharded.Options.Whole"}
	getTooCostly = cause{"get", "a Get that this shard cannot answer, from a cache that has an HTTP client of its own",
		"make manager.Options.NewCache pass its rest.Config and the HTTPClient of its options on to cache.New"}
	listInReconcile = cause{"list", "a List that may include objects of other shards",
		"if it is of the reconciled object's own children, pass it sharded.OwnChildren(ctx); " +
			"if it stays in that object's namespace, shard by the Namespace key; " + wantShard + acceptWhole}
	listOutsideReconcile = cause{"list", "a List with a context that is not Reconcile's",
		"pass Reconcile's context on; " + wantShard + acceptWhole}
	readElsewhere = cause{"namespace", "a read in a namespace of another replica",
		"none is needed for a few shared namespaces"}
	readInMany = cause{"namespace", "frequent reads in very many namespaces of other replicas",
		"read through mgr.GetAPIReader(); " + acceptWhole}
	listAcross = cause{"list", "a List across namespaces",
		"pass it client.InNamespace where that is enough; " + wantShard + acceptWhole}
	mappedWatch = cause{"watch", "a watch whose events may concern objects of other shards",
		"if each event concerns only the object itself, its controller, or under the Namespace key its namespace, " +
			"wrap the handler in sharded.WithinShard; " +
			"if the controller is not sharded, build it with sharded.NewControllerManagedBy; " +
			acceptWhole}
	childElsewhere = cause{"owns", "Owns of a type that does not lie with its owners",
		"shard by the Namespace key, or drop MatchEveryOwner; " + acceptWhole}
	unshardedController = cause{"watch", "a watch of a controller that is not sharded",
		"build it with sharded.NewControllerManagedBy; " + acceptWhole}
	ownHandler = cause{"handler", "an event handler that the program has added to an informer",
		"if the events of this replica's own objects are enough, pass GetInformer sharded.ShardOnly(ctx); " + acceptWhole}
	listerRead = cause{"lister", "a read through an informer's indexer that may include objects of other shards",
		"if this replica's own objects are enough, pass GetInformer sharded.ShardOnly(ctx); " + acceptWhole}
	keyNotInMetadata = cause{"metadata", "a metadata-only cache of a type that is sharded by a field",
		"read whole objects, or shard the type by its metadata"}
)

// fallbacks counts fallbacks, logs each kind once, and refuses those that the options forbid.
type fallbacks struct {
	refused map[remedy]bool
	logger  logr.Logger
	count   *prometheus.CounterVec

	mu     sync.Mutex // guards logged
	logged map[loggedFallback]bool
}

type loggedFallback struct {
	form form
	to   remedy
	why  cause
}

func newFallbacks(options Options) (*fallbacks, error) {
	count := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "kubeshard_fallbacks_total", ConstLabels: prometheus.Labels{"shard_group": options.Group},
		Help: "Reads that went to the API server (live), and caches that took on another replica's namespace (namespace) " +
			"or every object (whole), because the shard was not enough.",
	}, []string{"group", "resource", "to", "cause"})
	var registered prometheus.AlreadyRegisteredError
	if err := options.Metrics.Register(count); errors.As(err, &registered) {
		count = registered.ExistingCollector.(*prometheus.CounterVec)
	} else if err != nil {
		return nil, err
	}
	refused := map[remedy]bool{toLive: options.RefuseLive, toNamespace: options.RefuseLive, toWhole: options.RefuseWhole}
	return &fallbacks{refused: refused, count: count, logged: map[loggedFallback]bool{}}, nil
}

// note must be called before a fallback. If it returns an error, the fallback is forbidden.
func (f *fallbacks) note(of form, k *Kind, to remedy, why cause) error {
	err := f.allow(of, to, why)
	if err == nil {
		f.record(of, k, to, why)
	}
	return err
}

func (f *fallbacks) allow(of form, to remedy, why cause) error {
	if !f.refused[to] {
		return nil
	}
	need := map[remedy]string{toLive: "a live read", toNamespace: "another namespace", toWhole: "a whole cache"}[to]
	return fmt.Errorf("%s of %s is %w; it is needed for %s: %s", need, of, ErrFallback, why.what, why.fix)
}

func (f *fallbacks) record(of form, k *Kind, to remedy, why cause) {
	f.count.WithLabelValues(k.Resource.Group, k.Resource.Resource, string(to), why.label).Inc()
	f.mu.Lock()
	defer f.mu.Unlock()
	if key := (loggedFallback{of, to, why}); !f.logged[key] {
		f.logged[key] = true
		message := map[remedy]string{
			toLive: "Reading from the API server", toNamespace: "Caching a namespace of another replica",
			toWhole: "Caching every object of a sharded type",
		}[to]
		f.logger.Info(message, "type", of.String(), "cause", why.what, "fix", why.fix)
	}
}
