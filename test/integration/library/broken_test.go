package library

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// expectWorkGoesOn stops a replica, and wants the others ready, with even shares, and at work on every object.
func (s *scene) expectWorkGoesOn(all []*corev1.ConfigMap, seen *tally) {
	s.Helper()
	s.scale(2)
	for _, parent := range all {
		s.annotate(parent, "later")
	}
	seen.await(s, len(all), "value=later;")
	for _, n := range s.nodes {
		if !s.plain && n.metric(s.T, "kubeshard_replica_ready") != 1 {
			s.Errorf("replica %d is not ready", n.id)
		}
	}
}

func TestDeletedOrUnservedCRDOfAnOwnedType(t *testing.T) {
	for name, change := range map[string]func(*scene, *unstructured.Unstructured){
		"deleted": func(s *scene, crd *unstructured.Unstructured) { Check(s, s.admin.Delete(s.Context(), crd)) },
		"unserved": func(s *scene, crd *unstructured.Unstructured) {
			Check(s, s.admin.Patch(s.Context(), crd, client.RawPatch("application/json-patch+json",
				[]byte(`[{"op": "replace", "path": "/spec/versions/0/served", "value": false}]`))))
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(s *scene) {
				singular := strings.ReplaceAll(s.namespace, "-", "") + "part"
				NewAPI(s.T, server(s.T, *usual).(*controlplane.Server)).InstallCRD(s.T, singular+"s", "T"+singular[1:])
				child, crd := &unstructured.Unstructured{}, &unstructured.Unstructured{}
				child.SetGroupVersionKind(Widgets.GroupVersion().WithKind("T" + singular[1:]))
				crd.SetGroupVersionKind(schema.GroupVersion{Group: CRDs.Group, Version: "v1"}.WithKind("CustomResourceDefinition"))
				crd.SetName(singular + "s." + Widgets.Group)
				Eventually(s, func() error {
					_, err := s.admin.RESTMapper().RESTMapping(child.GroupVersionKind().GroupKind(), "v1")
					return err
				})
				s.options.Owns = []client.Object{child}
				var seen tally
				s.wire = func(n *node) error { return n.controlNotingValues(&seen, func(b *sharded.Builder) { b.Owns(child) }) }
				all := s.createParents("p")
				s.scale(3)
				seen.await(s, parents)
				change(s, crd)
				Eventually(s, func() error {
					for _, c := range s.nodes[0].net.calls() {
						if c.status == http.StatusNotFound && strings.HasSuffix(c.path, "parts") {
							return nil
						}
					}
					return errors.New("the type is still served")
				})
				s.expectWorkGoesOn(all, &seen)
			})
		})
	}
}

func TestForbiddenNamespaceLeavesTheOthersAlone(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		all := s.createParents("p")
		namespaces := s.addNamespaces(2)
		s.wire = func(n *node) error { return n.controlNotingValues(&seen, ownsSecrets) }
		s.scale(3)
		seen.await(s, parents)
		for _, n := range s.nodes {
			n.net.setIntercept(func(r *http.Request) (*http.Response, error) {
				for _, namespace := range namespaces {
					if namespace != s.namespace && strings.Contains(r.URL.Path, "/"+namespace+"/") {
						return failure(http.StatusForbidden, metav1.StatusReasonForbidden), nil
					}
				}
				return nil, nil
			})
			n.net.disconnect()
		}
		time.Sleep(20 * time.Second)
		s.expectWorkGoesOn(all, &seen)
		for _, parent := range all {
			Check(s, s.nodes[0].GetClient().Get(s.Context(), s.key(parent.Name), &corev1.ConfigMap{}))
		}
	})
}

func TestObjectThatCannotBeDecodedStopsNoRead(t *testing.T) {
	if *forReal {
		t.Skip("a real server stores no such object of a built-in type")
	}
	for name, owns := range map[string][]client.Object{"sharded": {&corev1.Secret{}}, "not sharded": nil} {
		t.Run(name, func(t *testing.T) {
			onBothModels(t, func(s *scene) {
				var seen tally
				s.options.Owns = owns
				all := s.createParents("p")
				s.create(&corev1.Secret{ObjectMeta: s.meta("good")})
				s.wire = func(n *node) error {
					return n.control(func(ctx context.Context, r reconcile.Request) error {
						var parent corev1.ConfigMap
						err := errors.Join(n.GetClient().Get(ctx, r.NamespacedName, &parent),
							n.GetClient().Get(ctx, s.key("good"), &corev1.Secret{}))
						if err == nil {
							seen.add(r.Name, "value="+valueOf(&parent)+";")
						}
						return err
					}, ownsSecrets)
				}
				s.scale(3)
				seen.await(s, parents)
				Check(s, s.admin.Create(s.Context(), Parse(s.T,
					`{apiVersion: v1, kind: Secret, metadata: {name: bad, namespace: %s}, data: 7}`, s.namespace)))
				time.Sleep(20 * time.Second)
				s.expectWorkGoesOn(all, &seen)
			})
		})
	}
}

// A server that has just started may refuse requests until it has read its roles.
func TestOneRefusalAfterAnOutageIsNoReasonToReadAStaleCache(t *testing.T) {
	onShardedModel(t, func(s *scene) {
		s.reconcileAll(&tally{})
		s.scale(2)
		heir, began := s.nodes[1], time.Now()
		Check(s, heir.GetClient().List(s.Context(), &corev1.ServiceAccountList{}))
		var isOver atomic.Bool
		refused := make(chan struct{})
		noteRefused := sync.OnceFunc(func() { close(refused) })
		heir.net.setIntercept(func(r *http.Request) (*http.Response, error) {
			switch {
			case !strings.HasSuffix(r.URL.Path, "/serviceaccounts") || isOver.Load():
				return nil, nil
			case time.Since(began) < 30*time.Second:
				return nil, &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
			default:
				isOver.Store(true)
				noteRefused()
				return failure(http.StatusForbidden, metav1.StatusReasonForbidden), nil
			}
		})
		heir.net.disconnectFrom("/serviceaccounts")
		<-refused
		s.create(&corev1.ServiceAccount{ObjectMeta: s.meta("written-before-the-handoff")})
		s.scale(1)
		Check(s, heir.GetClient().Get(s.Context(), s.key("written-before-the-handoff"), &corev1.ServiceAccount{}))
	})
}
