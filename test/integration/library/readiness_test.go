package library

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/yaml"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/pkg/sharded"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// installThings makes a custom resource with no schema and two versions, in a group of the scene's own.
func (s *scene) installThings(conversion string) schema.GroupVersionKind {
	const anything = `schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}`
	kind := schema.GroupVersionKind{Group: s.namespace + ".kubeshard.io", Version: "v1", Kind: "Thing"}
	crd := &unstructured.Unstructured{}
	Check(s, yaml.Unmarshal(fmt.Appendf(nil,
		`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: things.%[1]s},
		spec: {group: %[1]s, scope: Namespaced, names: {kind: Thing, plural: things}, conversion: %[2]s,
		versions: [{name: v1, served: true, storage: true, %[3]s}, {name: v2, served: true, storage: false, %[3]s}]}}`,
		kind.Group, conversion, anything), crd))
	s.create(crd)
	Eventually(s, func() error { return s.admin.Create(s.Context(), s.thing(kind, "first")) })
	return kind
}

func (s *scene) thing(kind schema.GroupVersionKind, name string) *unstructured.Unstructured {
	thing := &unstructured.Unstructured{}
	thing.SetGroupVersionKind(kind)
	thing.SetNamespace(s.namespace)
	thing.SetName(name)
	return thing
}

// serveProbes chooses the address of the next replica's probes, and returns a function that asks whether it is ready.
func (s *scene) serveProbes() (ready func() bool) {
	address := fmt.Sprint("127.0.0.1:", Must(controlplane.FreePort(s.Context(), 0))(s))
	s.managerOptions.HealthProbeBindAddress = address
	return func() bool {
		request, _ := http.NewRequestWithContext(s.Context(), http.MethodGet, "http://"+address+"/readyz", nil)
		response, err := http.DefaultClient.Do(request)
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	}
}

func convert(w http.ResponseWriter, r *http.Request) {
	var review struct {
		Request struct {
			UID, DesiredAPIVersion string
			Objects                []*unstructured.Unstructured
		}
	}
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	for _, obj := range review.Request.Objects {
		obj.SetAPIVersion(review.Request.DesiredAPIVersion)
	}
	objects, _ := json.Marshal(review.Request.Objects)
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w,
		`{"apiVersion":"apiextensions.k8s.io/v1","kind":"ConversionReview","response":{"uid":%q,`+
			`"result":{"status":"Success"},"convertedObjects":%s}}`,
		review.Request.UID, objects)
}

// idleWebhookServer has no listener: the test's stand-in for the Service answers in its place.
type idleWebhookServer struct{ webhook.Server }

func (idleWebhookServer) Start(ctx context.Context) error { <-ctx.Done(); return nil }

func TestPodThatConvertsItsOwnTypeStarts(t *testing.T) {
	for name, inManager := range map[string]bool{"in the manager": true, "beside the manager": false} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(s *scene) {
				ready := s.serveProbes()
				service := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if ready() {
						convert(w, r)
					} else {
						http.Error(w, "no endpoints", http.StatusServiceUnavailable)
					}
				}))
				s.Cleanup(service.Close)
				authority := base64.StdEncoding.EncodeToString(
					pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: service.Certificate().Raw}))
				kind := s.installThings(fmt.Sprintf(
					`{strategy: Webhook, webhook: {conversionReviewVersions: [v1], clientConfig: {url: %q, caBundle: %q}}}`,
					service.URL, authority))
				kind.Version = "v2"
				s.options.For, s.options.Owns = []client.Object{s.thing(kind, "")}, nil
				s.managerOptions.WebhookServer = idleWebhookServer{webhook.NewServer(webhook.Options{})}
				var seen tally
				s.wire = func(n *node) error {
					if inManager {
						n.GetWebhookServer().Register("/convert", http.HandlerFunc(convert))
					}
					Check(s, n.AddReadyzCheck("ping", healthz.Ping))
					return sharded.NewControllerManagedBy(n).For(s.thing(kind, "")).
						Complete(reconcilerOf(func(_ context.Context, request reconcile.Request) error {
							seen.add(request.Name)
							return nil
						}))
				}
				s.start()
				seen.await(s, 1, "first")
			})
		})
	}
}

func TestOtherwiseReadinessWaitsForTheShare(t *testing.T) {
	t.Parallel()
	s := newScene(t, false)
	ready := s.serveProbes()
	s.wire = func(n *node) error {
		n.net.setIntercept(refuse("/secrets"))
		return n.control(func(context.Context, reconcile.Request) error { return nil }, ownsSecrets)
	}
	n := s.start()
	Eventually(t, func() error { return expect("lists of Secrets were refused", n.reads("secrets") > 1, true) })
	Check(t, expect("ready before its share is synced", ready(), false))
	n.net.setIntercept(nil)
	Eventually(t, func() error { return expect("ready", ready(), true) })
}
