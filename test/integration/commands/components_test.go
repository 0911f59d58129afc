package commands

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// withComponents builds an overlay of the example, as a user would write it.
func withComponents(t *testing.T, names ...string) []manifest.Object {
	dir := Must(filepath.EvalSymlinks(t.TempDir()))(t)
	path := func(name string) string { return Must(filepath.Rel(dir, example(name)))(t) }
	overlay := fmt.Sprintf("resources: [%q]\ncomponents:\n", path("production"))
	for _, name := range names {
		overlay += fmt.Sprintf("- %q\n", path("components/"+name))
	}
	Check(t, os.WriteFile(filepath.Join(dir, "kustomization.yaml"), []byte(overlay), 0o600))
	return Must(manifest.Kustomize(dir))(t)
}

// congest keeps more requests of the controller's account open than the server has seats. Their bodies never end.
func (d *deployment) congest() {
	config := d.Config()
	config.Impersonate.UserName = bundles.User
	client := Must(rest.HTTPClientFor(config))(d.t)
	var requests sync.WaitGroup
	d.t.Cleanup(requests.Wait)
	for range 40 {
		requests.Go(func() {
			for ctx := d.t.Context(); ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
				body, _ := io.Pipe()
				stop := context.AfterFunc(ctx, func() { body.CloseWithError(ctx.Err()) })
				request, _ := http.NewRequestWithContext(ctx, http.MethodPost,
					config.Host+"/api/v1/namespaces/shop/configmaps", body) // The method and the URL are valid.
				if response, err := client.Do(request); err == nil {
					_ = response.Body.Close()
				}
				stop()
			}
		})
	}
}

func TestFlowSchemaKeepsTheLeaseWhileReconcilesQueue(t *testing.T) {
	t.Parallel()
	congested := func(components ...string) (*deployment, *bundles.Replica) {
		d := deploy(t, "--max-requests-inflight=8", "--max-mutating-requests-inflight=4")
		Check(t, manifest.Apply(t.Context(), d.Config(), withComponents(t, components...), manifest.Workers))
		r := d.start("a", "--lease-duration=15s")
		d.settle(1)
		d.congest()
		return d, r
	}
	const lost = "Stopped all work"
	protected, survivor := congested("flow-schema")
	control, victim := congested()
	Eventually(t, func() error {
		if log := control.logOf(victim); !strings.Contains(log, lost) {
			return fmt.Errorf("without the FlowSchema, the Lease still holds:\n%s", log)
		}
		return nil
	})
	metrics := Must(protected.Metrics(t.Context()))(t)
	queued := metrics.Sum("apiserver_flowcontrol_current_inqueue_requests")
	if log := protected.logOf(survivor); strings.Contains(log, lost) || queued < 10 {
		t.Errorf("with the FlowSchema and %v requests queued:\n%s", queued, log)
	}
	protected.settle(1)
}

func TestServiceMonitorSelectsTheReplicasAndMayScrapeThem(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	var core []manifest.Object
	operators := map[string]manifest.Object{}
	for _, o := range withComponents(t, "service-monitor", "prometheus-rule") {
		if o.GroupVersionKind().Group == "monitoring.coreos.com" {
			operators[o.GetKind()] = o
		} else {
			core = append(core, o)
		}
	}
	Check(t, manifest.Apply(t.Context(), d.Config(), core, manifest.Workers))
	if len(operators) != 2 {
		t.Fatalf("want a ServiceMonitor and a PrometheusRule, got %v", operators)
	}
	var monitor struct {
		Spec struct {
			Selector  metav1.LabelSelector
			Endpoints []struct {
				Port          string
				Authorization struct{ Credentials corev1.SecretKeySelector }
			}
		}
	}
	Check(t, json.Unmarshal(Must(operators["ServiceMonitor"].MarshalJSON())(t), &monitor))
	endpoint, api := monitor.Spec.Endpoints[0], d.client.CoreV1()
	services := Must(api.Services(bundles.LeaseNamespace).List(t.Context(),
		metav1.ListOptions{LabelSelector: metav1.FormatLabelSelector(&monitor.Spec.Selector)}))(t).Items
	if len(services) != 1 || services[0].Spec.Ports[0].Name != endpoint.Port {
		t.Errorf("the ServiceMonitor wants the port %q of %+v", endpoint.Port, services)
	}
	secret := Must(api.Secrets(bundles.LeaseNamespace).Get(t.Context(), endpoint.Authorization.Credentials.Name,
		metav1.GetOptions{}))(t)
	token := Must(api.ServiceAccounts(bundles.LeaseNamespace).CreateToken(t.Context(),
		secret.Annotations[corev1.ServiceAccountNameKey], &authenticationv1.TokenRequest{}, metav1.CreateOptions{}))(t)
	address := fmt.Sprint("127.0.0.1:", Must(controlplane.FreePort(t.Context(), 0))(t))
	d.start("a", "--metrics-secure", "--metrics-address", address)
	d.settle(1)
	if status, body := fetchFromReplica(t, "https://"+address+"/metrics", token.Status.Token); status != http.StatusOK {
		t.Errorf("a scrape got %d: %s", status, body)
	}
}
