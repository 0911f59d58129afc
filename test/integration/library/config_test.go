package library

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	eventrecord "k8s.io/client-go/tools/record"
	"k8s.io/client-go/transport"
	"k8s.io/client-go/util/flowcontrol"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// expectPromptChanges wants the changes of half a minute each to be reconciled within a time.
func (s *scene) expectPromptChanges(within time.Duration) {
	var seen tally
	all := s.reconcileAll(&seen)
	time.Sleep(settleTime)
	for i, parent := range all {
		time.Sleep(time.Second)
		s.annotate(parent, fmt.Sprint(i))
		Poll(s, 20*time.Millisecond, within, seen.has(1, fmt.Sprint("value=", i, ";")))
	}
	s.expectOneLeaseEach()
}

// expectOnEveryRequest wants the headers of all requests, of Leases, informers and live reads, to hold some texts.
func expectOnEveryRequest(configure func(*scene, *rest.Config), texts ...string) func(*testing.T) {
	return inModels(func(s *scene) {
		if *forReal {
			s.Skip("a real server would refuse these credentials")
		}
		var requests tally
		s.connect = func(n *node, config *rest.Config) {
			configure(s, config)
			n.net.setIntercept(func(r *http.Request) (*http.Response, error) {
				requests.add(r.URL.Path, fmt.Sprint(r.Header))
				return nil, nil
			})
		}
		s.reconcileAll(&tally{})
		Check(s, client.IgnoreNotFound(s.nodes[0].GetClient().Get(s.Context(), s.key("x"), &corev1.Secret{})))
		all, _ := requests.with()
		requests.await(s, all, texts...)
	})
}

type headerProvider struct{}

func (headerProvider) Login() error { return nil }

func (headerProvider) WrapTransport(next http.RoundTripper) http.RoundTripper {
	return transport.NewBearerAuthRoundTripper("provided", next)
}

var registerProvider = sync.OnceValue(func() error {
	return rest.RegisterAuthProviderPlugin("header",
		func(string, map[string]string, rest.AuthProviderConfigPersister) (rest.AuthProvider, error) {
			return headerProvider{}, nil
		})
})

func TestEveryFieldOfTheRestConfig(t *testing.T) {
	eachField[rest.Config](t, map[string]func(*testing.T){
		"BearerToken UserAgent Impersonate Transport WrapTransport": expectOnEveryRequest(func(_ *scene, c *rest.Config) {
			c.BearerToken, c.UserAgent, c.Impersonate.UserName = "secret", "operator/7", "tenant"
		}, "Bearer secret", "operator/7", "Impersonate-User:[tenant]"),
		"Username Password": expectOnEveryRequest(func(_ *scene, c *rest.Config) { c.Username, c.Password = "a", "b" },
			"Basic YTpi"),
		"BearerTokenFile": expectOnEveryRequest(func(s *scene, c *rest.Config) {
			c.BearerTokenFile = filepath.Join(s.TempDir(), "token")
			Check(s, os.WriteFile(c.BearerTokenFile, []byte("filed"), 0o600))
		}, "Bearer filed"),
		"AuthProvider AuthConfigPersister": expectOnEveryRequest(func(s *scene, c *rest.Config) {
			Check(s, registerProvider())
			c.AuthProvider = &clientcmdapi.AuthProviderConfig{Name: "header"}
		}, "Bearer provided"),
		"ContentConfig APIPath": expectOnEveryRequest(func(_ *scene, c *rest.Config) {
			c.ContentType, c.APIPath = runtime.ContentTypeJSON, "/ignored/by/every/client"
		}, "application/json"),
		"QPS Burst": inModels(func(s *scene) {
			s.connect = func(_ *node, c *rest.Config) { c.QPS, c.Burst = 1, 10 }
			s.expectPromptChanges(time.Second)
		}),
		"RateLimiter": inModels(func(s *scene) {
			s.connect = func(_ *node, c *rest.Config) { c.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(1, 20) }
			s.expectPromptChanges(time.Second)
			began := time.Now()
			for range 40 { // The program's own requests use up the limit, and the renewals must not wait behind them.
				go func() { _ = s.nodes[0].GetAPIReader().Get(s.Context(), s.key("p0"), &corev1.ConfigMap{}) }()
			}
			time.Sleep(time.Second / 10)
			Check(s, s.nodes[0].GetAPIReader().Get(s.Context(), s.key("p0"), &corev1.ConfigMap{}))
			Check(s, expect("the limit holds", time.Since(began) > 15*time.Second, true))
			s.expectOneLeaseEach()
		}),
		"Timeout": inModels(func(s *scene) {
			s.connect = func(_ *node, c *rest.Config) { c.Timeout = 3 * time.Second }
			s.expectPromptChanges(map[bool]time.Duration{true: time.Minute, false: time.Second}[s.plain])
		}),
		"WarningHandlerWithContext WarningHandler": inModels(func(s *scene) {
			var warnings tally
			s.connect = func(n *node, c *rest.Config) {
				c.WarningHandlerWithContext = warningCounter{&warnings}
				n.net.afterEach(http.MethodGet, "configmaps", func(r *http.Response) { r.Header.Set("Warning", `299 - "old"`) })
			}
			s.reconcileAll(&tally{})
			warnings.await(s, 1, "old")
		}),
		"Host TLSClientConfig Dial Proxy DisableCompression ExecProvider": onServer(func(s *scene) {
			var requests, used tally
			s.connect = func(n *node, c *rest.Config) {
				c.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
					used.add("dial")
					return new(net.Dialer).DialContext(ctx, network, address)
				}
				c.Proxy = func(r *http.Request) (*url.URL, error) { used.add("proxy", r.URL.Path); return nil, nil }
				c.DisableCompression = true
				moveCertificateToPlugin(s.T, c)
				n.net.afterEach(http.MethodGet, "", func(r *http.Response) { requests.add(fmt.Sprint("gzip=", r.Uncompressed)) })
			}
			s.reconcileAll(&tally{})
			used.await(s, 1, "dial")
			requests.await(s, 0, "gzip=true")
			if proxied, _ := used.with("proxy"); proxied == 0 {
				s.Error("the proxy was never asked for")
			}
		}),
	})
}

// moveCertificateToPlugin makes a credential plugin the only source of a client's certificate.
func moveCertificateToPlugin(t *testing.T, c *rest.Config) {
	const version = "client.authentication.k8s.io/v1"
	Check(t, rest.LoadTLSFiles(c))
	file := filepath.Join(t.TempDir(), "credential")
	Check(t, os.WriteFile(file, fmt.Appendf(nil,
		`{"apiVersion":%q,"kind":"ExecCredential","status":{"clientCertificateData":%q,"clientKeyData":%q}}`,
		version, c.CertData, c.KeyData), 0o600))
	c.CertData, c.KeyData, c.CertFile, c.KeyFile = nil, nil, "", ""
	c.ExecProvider = &clientcmdapi.ExecConfig{
		APIVersion: version, InteractiveMode: clientcmdapi.NeverExecInteractiveMode, Command: "cat", Args: []string{file},
	}
}

type warningCounter struct{ *tally }

func (w warningCounter) HandleWarningHeaderWithContext(_ context.Context, _ int, _, text string) {
	w.add(text)
}

func TestSlowAnswersCostNoLeaseThatLeaderElectionWouldKeep(t *testing.T) {
	onBothModels(t, func(s *scene) {
		var seen tally
		s.electLeader()
		all := s.reconcileAll(&seen)
		for _, n := range s.nodes {
			n.net.setIntercept(func(r *http.Request) (*http.Response, error) {
				time.Sleep(2200 * time.Millisecond)
				return nil, nil
			})
		}
		time.Sleep(time.Minute)
		s.expectWorkGoesOn(all, &seen)
		s.expectOneLeaseEach()
	})
}

func freeAddress(t *testing.T) string {
	return fmt.Sprint("127.0.0.1:", Must(controlplane.FreePort(t.Context(), 0))(t))
}

func fetch(ctx context.Context, address string) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address, nil)
	if err != nil {
		return "", err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), errors.Join(err, expect("the status of "+address, response.StatusCode, http.StatusOK))
}

func TestEveryFieldOfTheManagersOptions(t *testing.T) {
	type contextKey struct{}
	eachField[ctrl.Options](t, map[string]func(*testing.T){
		"Scheme MapperProvider Cache NewCache Client NewClient Logger BaseContext Controller": inModels(func(s *scene) {
			var used, requests tally
			o := &s.managerOptions
			o.Scheme = runtime.NewScheme()
			Check(s, scheme.AddToScheme(o.Scheme))
			o.MapperProvider = func(c *rest.Config, h *http.Client) (meta.RESTMapper, error) {
				used.add("mapper")
				return apiutil.NewDynamicRESTMapper(c, h)
			}
			o.NewCache = func(c *rest.Config, options cache.Options) (cache.Cache, error) {
				used.add("cache")
				return cache.New(c, options)
			}
			o.NewClient = func(c *rest.Config, options client.Options) (client.Client, error) {
				used.add("client")
				return client.New(c, options)
			}
			o.Client.HTTPClient = s.countedClient(&requests)
			o.Client.Cache = &client.CacheOptions{DisableFor: []client.Object{&corev1.Secret{}}}
			o.BaseContext = func() context.Context { return context.WithValue(context.Background(), contextKey{}, "base") }
			s.createParents("p")
			s.wire = func(n *node) error {
				return n.control(func(ctx context.Context, r reconcile.Request) error {
					used.add(fmt.Sprint(ctx.Value(contextKey{}), " ", n.GetScheme() == o.Scheme))
					return client.IgnoreNotFound(n.GetClient().Get(ctx, r.NamespacedName, &corev1.Secret{}))
				})
			}
			s.scale(2)
			requests.await(s, parents, "GET", "/secrets/p")
			used.await(s, 4)
			used.await(s, 1, "base true")
			s.nodes[0].logs.await(s, 1, "Starting workers", `"worker count"=4`)
		}),
		"LeaderElection LeaderElectionID LeaderElectionNamespace LeaderElectionReleaseOnCancel LeaderElectionLabels " +
			"LeaderElectionResourceLock LeaderElectionConfig": onServer(func(s *scene) {
			var leases tally
			s.electLeader()
			o := &s.managerOptions
			s.options.Namespace, o.LeaderElectionResourceLock = "", resourcelock.LeasesResourceLock
			o.LeaderElectionLabels, o.LeaderElectionConfig = map[string]string{"team": "a"}, server(s.T, *usual).Config()
			o.LeaderElectionConfig.Wrap(func(next http.RoundTripper) http.RoundTripper {
				return countedTransport{next, &leases}
			})
			s.connect = func(n *node, _ *rest.Config) {
				n.net.setIntercept(refuse("/leases"))
				o.Scheme = runtime.NewScheme() // With that option, controller-runtime writes to it.
				Check(s, corev1.AddToScheme(o.Scheme))
			}
			s.reconcileAll(&tally{})
			leases.await(s, 1, "POST", s.namespace+"/leases")
			var leader coordinationv1.Lease
			for _, n := range s.nodes {
				n.stop()
			}
			Check(s, s.admin.Get(s.Context(), s.key("leader"), &leader))
			Check(s, errors.Join(expect("the label", leader.Labels["team"], "a"),
				expect("the holder after a stop", *leader.Spec.HolderIdentity, "")))
		}),
		"LeaderElectionResourceLockInterface": inModels(func(s *scene) {
			s.electLeader()
			s.connect = func(n *node, _ *rest.Config) {
				s.managerOptions.LeaderElectionResourceLockInterface = &resourcelock.LeaseLock{
					LeaseMeta: s.meta("own"), Client: admin(s.T).CoordinationV1(),
					LockConfig: resourcelock.ResourceLockConfig{Identity: fmt.Sprint(n.id)},
				}
			}
			s.reconcileAll(&tally{})
			Check(s, s.admin.Get(s.Context(), s.key("own"), &coordinationv1.Lease{}))
		}),
		"LeaseDuration RenewDeadline RetryPeriod": inModels(func(s *scene) {
			var seen tally
			s.electLeader()
			o := &s.managerOptions
			o.LeaseDuration, o.RenewDeadline, o.RetryPeriod = new(137*time.Second), new(107*time.Second), new(26*time.Second)
			s.patience = 4 * time.Minute
			all := s.reconcileAll(&seen)
			for _, n := range s.nodes {
				n.cutOff()
			}
			time.Sleep(50 * time.Second)
			for _, n := range s.nodes {
				n.net.setIntercept(nil)
			}
			time.Sleep(30 * time.Second)
			s.expectWorkGoesOn(all, &seen)
			s.expectOneLeaseEach()
		}),
		"GracefulShutdownTimeout": inModels(func(s *scene) {
			var begun tally
			s.managerOptions.GracefulShutdownTimeout = new(3 * time.Second)
			s.create(&corev1.ConfigMap{ObjectMeta: s.meta("p")})
			s.wire = func(n *node) error {
				return n.control(func(context.Context, reconcile.Request) error {
					begun.add("p")
					<-s.Context().Done()
					return nil
				})
			}
			n, result := s.startFallible()
			begun.await(s, 1)
			began := time.Now()
			n.stop()
			if err := awaitResult(s.T, result); err == nil || time.Since(began) > 7*time.Second {
				s.Errorf("after %v: %v", time.Since(began), err)
			}
		}),
		"Metrics HealthProbeBindAddress ReadinessEndpointName LivenessEndpointName PprofBindAddress WebhookServer " +
			"EventBroadcaster": onServer(func(s *scene) {
			var events tally
			o, broadcaster := &s.managerOptions, eventrecord.NewBroadcaster()
			defer broadcaster.Shutdown()
			broadcaster.StartEventWatcher(func(e *corev1.Event) { events.add(e.Reason) })
			o.EventBroadcaster = broadcaster //nolint:staticcheck // It is deprecated, and still a field.
			o.Metrics.BindAddress, o.HealthProbeBindAddress, o.PprofBindAddress = freeAddress(t), freeAddress(t), freeAddress(t)
			o.ReadinessEndpointName, o.LivenessEndpointName = "/able", "/alive"
			o.WebhookServer = idleWebhooks{webhook.NewServer(webhook.Options{})}
			s.wire = func(n *node) error {
				return errors.Join(n.control(succeed), n.AddHealthzCheck("a", healthz.Ping), n.AddReadyzCheck("a", healthz.Ping))
			}
			s.scale(1)
			for _, address := range []string{
				o.Metrics.BindAddress + "/metrics", o.HealthProbeBindAddress + "/able", o.HealthProbeBindAddress + "/alive",
				o.PprofBindAddress + "/debug/pprof/",
			} {
				Eventually(s, func() error { _, err := fetch(s.Context(), address); return err })
			}
			Check(s, expect("the webhook server", s.nodes[0].GetWebhookServer(), o.WebhookServer))
			//nolint:staticcheck // That broadcaster serves only these recorders.
			s.nodes[0].GetEventRecorderFor("a").Event(&corev1.ConfigMap{ObjectMeta: s.meta("p")}, "Normal", "Seen", "")
			events.await(s, 1, "Seen")
		}),
	})
}

// idleWebhooks is a webhook server that opens no port.
type idleWebhooks struct{ webhook.Server }

func (idleWebhooks) Start(ctx context.Context) error { <-ctx.Done(); return nil }

// A namespace stands for each cluster.
func TestTwoManagersOfOneGroupNameInOneProcess(t *testing.T) {
	onShardedModel(t, func(first *scene) {
		var seen tally
		registry := prometheus.NewRegistry()
		for _, s := range []*scene{first, newScene(first.T, false)} {
			s.createParents(s.namespace + "-")
			s.connect = func(n *node, _ *rest.Config) { n.registry = registry }
			s.wire = func(n *node) error { return n.control(seen.addName) }
			s.start()
		}
		seen.await(first, 2*parents)
		Check(first, expect("the shares of both", gather(first.T, registry).Sum("kubeshard_owned_ratio"), 2))
	})
}
