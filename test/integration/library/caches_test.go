package library

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/pkg/shard"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func TestAnyTransformWorks(t *testing.T) {
	for name, drop := range map[string]func(client.Object){
		"the UID":             func(obj client.Object) { obj.SetUID("") },
		"the resourceVersion": func(obj client.Object) { obj.SetResourceVersion("") },
		"the owners":          func(obj client.Object) { obj.SetOwnerReferences(nil) },
	} {
		t.Run(name, func(t *testing.T) {
			onBothModels(t, func(s *scene) {
				var seen tally
				s.managerOptions.Cache.DefaultTransform = func(obj any) (any, error) { drop(obj.(client.Object)); return obj, nil }
				var all [][]client.Object
				for _, parent := range s.createParents("p") {
					child := controlledBy(parent, &corev1.Secret{ObjectMeta: s.meta(parent.Name)})
					account := &corev1.ServiceAccount{ObjectMeta: s.meta(parent.Name)}
					s.create(child)
					s.create(account)
					all = append(all, []client.Object{child, account, parent})
				}
				s.wire = func(n *node) error {
					return n.control(func(ctx context.Context, r reconcile.Request) (err error) {
						values := ""
						for _, obj := range []client.Object{&corev1.Secret{}, &corev1.ServiceAccount{}, &corev1.ConfigMap{}} {
							err = errors.Join(err, n.GetClient().Get(ctx, r.NamespacedName, obj))
							values += valueOf(obj)
						}
						seen.add(r.Name, "values="+values)
						return errors.Join(err, expect("different values", strings.Count(values, values[:min(1, len(values))]) > 2, true))
					})
				}
				s.throughScaling(func(round int) {
					for _, family := range all {
						for _, obj := range family {
							s.annotate(obj, fmt.Sprint(round))
						}
					}
					seen.await(s, parents, "values="+strings.Repeat(fmt.Sprint(round), 3))
				})
			}, shard.NamespacedName, shard.UID)
		})
	}
}

func TestGainListsOnlyTheGainedRanges(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		var seen tally
		s.options.Owns = nil
		s.create(&corev1.Secret{ObjectMeta: s.meta("shared")})
		s.createParents("p")
		s.wire = func(n *node) error {
			return n.control(func(ctx context.Context, r reconcile.Request) error {
				seen.add(r.Name, fmt.Sprint("by=", n.id))
				return n.GetClient().Get(ctx, s.key("shared"), &corev1.Secret{})
			})
		}
		s.scale(4)
		last := s.nodes[3]
		Check(s, last.GetClient().List(s.Context(), &corev1.SecretList{}))
		before := len(last.net.calls())
		for replicas := 3; replicas > 0; replicas-- {
			s.create(&corev1.ServiceAccount{ObjectMeta: s.meta(fmt.Sprint("moves-the-revision-", replicas))})
			s.scale(replicas)
			time.Sleep(time.Minute) // Losses in quick succession would be taken for a restart, and gained in two steps.
		}
		seen.await(s, parents, "by=4")
		lists := map[string]int{}
		for _, c := range last.net.calls()[before:] {
			if c.query.Get("limit") == "500" {
				lists[path.Base(c.path)]++
			}
		}
		if lists["secrets"] > 0 || lists["configmaps"] != 3 {
			s.Errorf("three gains made these lists: %v", lists)
		}
	})
}

func TestGetOfAMissingChildIsOneGet(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		s.wire = func(n *node) error { return n.control(new(tally).addName, ownsSecrets) }
		s.scale(2)
		time.Sleep(settleTime)
		n := s.nodes[0]
		before := len(n.net.calls())
		Check(s, client.IgnoreNotFound(n.GetClient().Get(s.Context(), s.key("missing"), &corev1.Secret{})))
		calls := slices.DeleteFunc(n.net.calls()[before:], func(c call) bool { return !strings.Contains(c.path, "secrets") })
		if len(calls) != 1 || !strings.HasSuffix(calls[0].path, "/secrets/missing") {
			s.Errorf("it took these requests: %v", calls)
		}
	})
}

func TestReplicasWhoseCachesDifferLeaveNoObjectWithoutAWorker(t *testing.T) {
	for name, narrow := range map[string]func(s *scene, tier string){
		"selectors": func(s *scene, tier string) {
			s.managerOptions.Cache.DefaultLabelSelector = labels.SelectorFromSet(labels.Set{"tier": tier})
		},
		"namespaces": func(s *scene, tier string) {
			s.managerOptions.Cache.DefaultNamespaces = map[string]cache.Config{s.namespace + tier: {}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			onShardedModel(t, func(s *scene) {
				var seen tally
				var gold []*corev1.ConfigMap
				for _, tier := range []string{"silver", "gold"} {
					s.create(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: s.namespace + tier}})
					gold = nil
					for i := range parents {
						gold = append(gold, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
							Namespace: s.namespace + tier, Name: fmt.Sprint(tier, i), Labels: map[string]string{"tier": tier},
						}})
						s.create(gold[i])
					}
				}
				s.managerOptions.Cache.DefaultNamespaces = map[string]cache.Config{
					s.namespace + "gold": {}, s.namespace + "silver": {},
				}
				s.wire = func(n *node) error { return n.controlNotingValues(&seen) }
				narrow(s, "gold")
				s.scale(2)
				narrow(s, "silver")
				s.start()
				awaitState(s.T, s.namespace, "standby", "its cache selects other")
				for _, parent := range gold {
					s.annotate(parent, "beside")
				}
				seen.await(s, parents, "gold", "value=beside;")
				s.start()
				s.scale(2) // The update has replaced both.
				seen.await(s, parents, "silver")
			})
		})
	}
}

func TestGetOfANameThatNoObjectCanHaveIsNotFound(t *testing.T) {
	onBothModels(t, func(s *scene) {
		// Secrets are cached in all namespaces. Other tests' ConfigMaps are not to be reconciled.
		s.managerOptions.Cache = cache.Options{ByObject: map[client.Object]cache.ByObject{
			&corev1.ConfigMap{}: {Namespaces: s.managerOptions.Cache.DefaultNamespaces},
		}}
		s.reconcileAll(&tally{})
		for _, key := range []client.ObjectKey{s.key(""), s.key("a/b"), s.key("50%"), s.key(".."), {Name: "x"}} {
			if err := s.nodes[0].GetClient().Get(s.Context(), key, &corev1.Secret{}); !apierrors.IsNotFound(err) {
				s.Errorf("%q: %v", key, err)
			}
		}
	})
}
