package library

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/coordinator"
	"github.com/kubeshard/kubeshard/pkg/shard"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func TestGetFindsAnotherShardsObject(t *testing.T) {
	onBothWithKeys(t, func(s *scene) {
		var seen tally
		dependencies := s.createParents("dependency")
		s.wire = func(n *node) error {
			return n.control(func(ctx context.Context, request reconcile.Request) error {
				var dependency, absent corev1.ConfigMap
				if _, number, ok := strings.Cut(request.Name, "-user"); ok {
					err := n.GetClient().Get(ctx, s.key("dependency"+number), &dependency)
					missing := apierrors.IsNotFound(n.GetClient().Get(ctx, s.key("absent"+number), &absent))
					seen.add(request.Name, fmt.Sprint(err, missing, dependency.Kind, dependency.UID != "", absent.Name == ""))
				}
				return nil
			})
		}
		s.throughScaling(func(round int) {
			s.createParents(fmt.Sprint(round, "-user"))
			seen.await(s, len(dependencies), fmt.Sprint(round, "-user"), "<nil> trueConfigMaptrue true")
			seen.await(s, len(dependencies), fmt.Sprint(round, "-user"))
		})
		for _, n := range s.nodes {
			Check(s, expect("whole caches", n.fallbacks(s.T, "to=whole"), 0))
		}
	}, shard.NamespacedName, shard.UID)
}

func TestOrphanIsAdoptedAndThenWatched(t *testing.T) {
	onBoth(t, func(s *scene) {
		var seen tally
		s.wire = func(n *node) error {
			return n.control(func(ctx context.Context, request reconcile.Request) error {
				var parent corev1.ConfigMap
				var child corev1.Secret
				if err := errors.Join(n.GetClient().Get(ctx, request.NamespacedName, &parent),
					n.GetClient().Get(ctx, s.key("of-"+request.Name), &child)); err != nil {
					return err
				}
				if !metav1.IsControlledBy(&child, &parent) {
					return n.GetClient().Update(ctx, controlledBy(&parent, &child))
				}
				seen.add(request.Name, "value="+valueOf(&child)+";")
				return nil
			}, ownsSecrets)
		}
		s.throughScaling(func(round int) {
			prefix := fmt.Sprint("r", round, "-")
			for i := range parents {
				s.create(&corev1.Secret{ObjectMeta: s.meta(fmt.Sprint("of-", prefix, i))})
			}
			s.createParents(prefix)
			seen.await(s, parents, prefix, "value=;")
			for i := range parents {
				s.annotate(&corev1.Secret{ObjectMeta: s.meta(fmt.Sprint("of-", prefix, i))}, "new")
			}
			seen.await(s, parents, prefix, "value=new;")
		})
	})
}

// A finalizer asks who still uses its object. One false answer would let go of it.
func TestListIsNeverAPart(t *testing.T) {
	onBoth(t, func(s *scene) {
		var answers tally
		for i := range parents {
			for _, user := range []string{"a", "b"} {
				s.create(&corev1.Secret{
					ObjectMeta: s.meta(fmt.Sprint(user, i)), StringData: map[string]string{"uses": fmt.Sprint("p", i)},
				})
			}
		}
		used := s.createParents("p")
		s.wire = func(n *node) error {
			uses := func(obj client.Object) []string { return []string{string(obj.(*corev1.Secret).Data["uses"])} }
			return errors.Join(n.GetFieldIndexer().IndexField(s.Context(), &corev1.Secret{}, "uses", uses),
				n.control(func(ctx context.Context, request reconcile.Request) error {
					var users corev1.SecretList
					var parent corev1.ConfigMap
					err := errors.Join(n.GetClient().Get(ctx, request.NamespacedName, &parent),
						n.GetClient().List(ctx, &users, client.InNamespace(s.namespace), client.MatchingFields{"uses": request.Name}))
					if err == nil {
						answers.add(request.Name, "round="+valueOf(&parent), fmt.Sprint("users=", len(users.Items)))
					}
					return err
				}))
		}
		s.throughScaling(func(round int) {
			for _, parent := range used {
				s.annotate(parent, fmt.Sprint(round))
			}
			answers.await(s, parents, fmt.Sprint("round=", round, " users=2"))
		})
		right, _ := answers.with("users=2")
		answers.await(s, right)
		for _, n := range s.nodes {
			if _, lines := n.logs.with("Caching every object", `"type"="Secret"`, `"cause"="a List`,
				"OwnChildren"); !s.plain && lines != 1 {
				s.Errorf("the fall back was logged %d times", lines)
			}
			if !s.plain && (n.fallbacks(s.T, "to=whole", "resource=secrets", "cause=list") != 1 || n.fallbacks(s.T) != 1) {
				s.Errorf("the fall backs are %v", gather(s.T, n.registry)["kubeshard_fallbacks_total"])
			}
		}
	})
}

// A webhook reads with a context of its own, and may do so before the replica has a share.
func TestReadsOutsideReconcileSeeEverything(t *testing.T) {
	onBoth(t, func(s *scene) {
		s.createParents("p")
		var counts tally
		count := func(ctx context.Context, who string, reader client.Reader) {
			var list corev1.ConfigMapList
			err := errors.Join(reader.Get(ctx, s.key("p7"), &corev1.ConfigMap{}), reader.List(ctx, &list))
			counts.add(who, fmt.Sprint(len(list.Items), err))
		}
		s.electLeader()
		s.wire = func(n *node) error {
			return n.Add(manager.RunnableFunc(func(ctx context.Context) error {
				n.GetCache().WaitForCacheSync(ctx)
				count(ctx, "the leader's cache", n.GetCache())
				return nil
			}))
		}
		for i := range 2 {
			n := s.start()
			n.GetCache().WaitForCacheSync(s.Context())
			count(s.Context(), fmt.Sprint("client ", i), n.GetClient())
		}
		counts.await(s, 3, "30 <nil>")
		counts.await(s, 3)
	})
}

func byControllerName(obj client.Object) []string {
	if owner := metav1.GetControllerOf(obj.(*corev1.Secret)); owner != nil && owner.APIVersion == "v1" &&
		owner.Kind == "ConfigMap" {
		return []string{owner.Name}
	}
	return nil
}

func byControllerUID(obj client.Object) []string {
	if owner := metav1.GetControllerOf(obj); owner != nil {
		return []string{string(owner.UID)}
	}
	return nil
}

func TestCommonReadsCostNothing(t *testing.T) {
	onBothWithKeys(t, func(s *scene) {
		// A busy machine misses a short Lease's renewals, and a replica that joins again has reason to read.
		s.options.Timings = coordinator.Timings{RenewPeriod: quick.RenewPeriod, SkipFirstWait: true}
		s.options.Fallback = sharded.FallbackNone
		var seen tally
		var all []*corev1.ConfigMap
		for i, namespace := range slices.Repeat(s.addNamespaces(5), 5) {
			parent := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: fmt.Sprint("p", i)}}
			s.create(parent)
			s.create(controlledBy(parent, &corev1.Secret{
				ObjectMeta: metav1.ObjectMeta{
					Namespace: namespace, Name: "of-" + parent.Name, Labels: map[string]string{"of": parent.Name},
				},
			}))
			all = append(all, parent)
		}
		read := func(ctx context.Context, c client.Client, request reconcile.Request) (string, error) {
			var parent corev1.ConfigMap
			if err := c.Get(ctx, request.NamespacedName, &parent); err != nil {
				return "", err
			}
			declared, byName := sharded.OwnChildren(ctx), ctx
			switch s.options.Key {
			case shard.Namespace:
				declared = ctx
			case shard.UID:
				byName = declared
			}
			here, lists := client.InNamespace(parent.Namespace), make([]corev1.SecretList, 3)
			absent := c.Get(declared, client.ObjectKey{Namespace: parent.Namespace, Name: "absent"}, &corev1.Secret{})
			err := errors.Join(client.IgnoreNotFound(absent),
				c.Get(ctx, client.ObjectKey{Namespace: parent.Namespace, Name: "of-" + parent.Name}, &corev1.Secret{}),
				c.List(ctx, &lists[0], client.MatchingFields{"uid": string(parent.UID)}),
				c.List(byName, &lists[1], here, client.MatchingFields{"name": parent.Name}),
				c.List(declared, &lists[2], here, client.MatchingLabels{"of": parent.Name}))
			return fmt.Sprint("round=", valueOf(&parent), " ", absent != nil, len(lists[0].Items), len(lists[1].Items),
				len(lists[2].Items)), err
		}
		s.wire = func(n *node) error {
			return errors.Join(
				n.GetFieldIndexer().IndexField(s.Context(), &corev1.Secret{}, "uid", byControllerUID),
				n.GetCache().IndexField(s.Context(), &corev1.Secret{}, "name", byControllerName),
				n.control(func(ctx context.Context, request reconcile.Request) error {
					answer, err := read(ctx, n.GetClient(), request)
					if err != nil && ctx.Err() == nil {
						s.Errorf("%s: %v", request, err)
					}
					seen.add(request.Name, answer)
					return err
				}, ownsSecrets))
		}
		s.throughScaling(func(round int) {
			total := func(count func(*node) int) (sum int) {
				for _, n := range s.nodes {
					sum += count(n)
				}
				return sum
			}
			Eventually(s, func() error {
				return expect("cached parents and children", total(func(n *node) int { return cachedIn(s, n) }), 2*len(all))
			})
			reads := func(n *node) int { return n.reads("secrets") + n.reads("configmaps") }
			before := total(reads)
			for _, parent := range all {
				s.annotate(parent, fmt.Sprint(round))
			}
			seen.await(s, len(all), fmt.Sprint("round=", round, " true 1 1 1"))
			Check(s, expect("reads", total(reads), before))
		})
	}, shard.NamespacedName, shard.Namespace, shard.UID)
}

func cachedIn(s *scene, n *node) int {
	var configMaps corev1.ConfigMapList
	var secrets corev1.SecretList
	Check(s, errors.Join(n.GetCache().List(sharded.ShardOnly(s.Context()), &configMaps),
		n.GetCache().List(sharded.ShardOnly(s.Context()), &secrets)))
	return len(configMaps.Items) + len(secrets.Items)
}

func TestFallbacksCanBeRefused(t *testing.T) {
	t.Parallel()
	for policy, getWorks := range map[sharded.Fallback]bool{sharded.FallbackLiveOnly: true, sharded.FallbackNone: false} {
		s := newScene(t, false)
		s.options.Fallback, s.options.Whole = policy, []client.Object{&corev1.Secret{}}
		s.createParents("p")
		s.create(&corev1.Secret{ObjectMeta: s.meta("whole")})
		s.scale(2)
		n, failures := s.nodes[1], 0
		for i := range parents {
			if err := n.GetClient().Get(t.Context(), s.key(fmt.Sprint("p", i)), &corev1.ConfigMap{}); errors.Is(err,
				sharded.ErrFallback) {
				failures++
			} else {
				Check(t, err)
			}
		}
		_, logged := n.logs.with("Reading from the API server", `"type"="ConfigMap"`)
		if live := n.fallbacks(t, "to=live"); getWorks != (failures == 0) || getWorks != (live > 1) ||
			getWorks != (logged == 1) {
			t.Errorf("policy %d: %d Gets refused, %v live, logged %d times", policy, failures, live, logged)
		}
		if err := n.GetClient().List(t.Context(), &corev1.ConfigMapList{}); !errors.Is(err, sharded.ErrFallback) ||
			!strings.Contains(err.Error(), "Options.Whole") {
			t.Errorf("a List of every shard: %v", err)
		}
		for _, n := range s.nodes {
			var secrets corev1.SecretList
			Check(t, errors.Join(n.GetClient().List(t.Context(), &secrets), expect("Secrets", len(secrets.Items), 1)))
		}
		s.wire = func(n *node) error { return n.control(nil, watchesConfigMapsByName("")) }
		if _, err := s.newNode(); !errors.Is(err, sharded.ErrFallback) || !strings.Contains(err.Error(), "WithinShard") {
			t.Errorf("a mapped watch: %v", err)
		}
	}
}

// A live read must not show what the program has told its cache to leave out.
func TestLiveReadsObeyTheCachesOptions(t *testing.T) {
	for name, config := range map[string]cache.Config{
		"labels": {LabelSelector: labels.SelectorFromSet(labels.Set{"shown": "true"})},
		"fields": {FieldSelector: fields.OneTermEqualSelector("type", "shown/true")},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(s *scene) {
				config.Transform = cache.TransformStripManagedFields()
				s.managerOptions.Cache.ByObject = map[client.Object]cache.ByObject{
					&corev1.Secret{}: {Namespaces: map[string]cache.Config{s.namespace: config}},
				}
				for i := range parents {
					secret := &corev1.Secret{
						ObjectMeta: s.meta(fmt.Sprint("s", i)), Type: corev1.SecretType(fmt.Sprint("shown/", i%2 == 0)),
					}
					secret.Labels = map[string]string{"shown": fmt.Sprint(i%2 == 0)}
					s.create(secret)
				}
				s.scale(2)
				for i := range parents {
					var secret corev1.Secret
					err := s.nodes[0].GetClient().Get(s.Context(), s.key(fmt.Sprint("s", i)), &secret)
					if apierrors.IsNotFound(err) != (i%2 == 1) || client.IgnoreNotFound(err) != nil || secret.ManagedFields != nil {
						s.Errorf("s%d: %v, with managed fields %v", i, err, secret.ManagedFields)
					}
				}
				if err := s.nodes[0].GetClient().Get(s.Context(), client.ObjectKey{Namespace: "default", Name: "s0"},
					&corev1.Secret{}); client.IgnoreNotFound(err) == nil {
					s.Errorf("a Get outside the cache's namespaces: %v", err)
				}
			})
		})
	}
}

func TestClusterScopedTypeUnderTheNamespaceKey(t *testing.T) {
	onBoth(t, func(s *scene) {
		s.options.Key, s.options.For = shard.Namespace, append(s.options.For, &rbacv1.ClusterRole{})
		var seen tally
		var children []*corev1.Secret
		for i := range parents {
			role := &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(s.namespace, "-role", i)}}
			s.create(role)
			children = append(children, controlledBy(role, &corev1.Secret{ObjectMeta: s.meta(role.Name)}))
			s.create(children[i])
		}
		s.wire = func(n *node) error {
			return sharded.NewControllerManagedBy(n).For(&rbacv1.ClusterRole{}).Owns(&corev1.Secret{}).
				Complete(reconcilerOf(func(ctx context.Context, request reconcile.Request) error {
					var child corev1.Secret
					err := n.GetClient().Get(ctx, s.key(request.Name), &child)
					if err == nil {
						seen.add(request.Name, "round="+valueOf(&child))
						seen.add(fmt.Sprint("replica ", n.id))
					}
					return client.IgnoreNotFound(err)
				}))
		}
		s.throughScaling(func(round int) {
			for _, child := range children {
				s.annotate(child, fmt.Sprint(round))
			}
			seen.await(s, parents, fmt.Sprint("round=", round))
		})
		seen.await(s, s.started, "replica")
		if _, reports := s.nodes[0].logs.with("No sharded controller", `"type"="ConfigMap"`); !s.plain && reports != 1 {
			s.Errorf("the For type without a controller was reported %d times", reports)
		}
	})
}
