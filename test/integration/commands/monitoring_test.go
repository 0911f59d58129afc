package commands

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var (
	// notMetrics matches the other parts of a query that have words in them: matchers, ranges, lists of labels, and calls.
	notMetrics = regexp.MustCompile(
		`\{[^}]*\}|\[[^\]]*\]|\b(by|without|on|ignoring) \([^)]*\)|\w+\(|\b(and|or|unless|sum|min|max|avg|count)\b`)
	words = regexp.MustCompile(`\b[a-zA-Z_][\w:]*`)
)

func metricsIn(query string) []string {
	return words.FindAllString(notMetrics.ReplaceAllString(query, " "), -1)
}

// monitoringQueries returns the queries of the alerts and of the dashboard.
func monitoringQueries(t *testing.T) (queries []string) {
	var alerts struct {
		Groups []struct {
			Name  string
			Rules []struct{ Expr string }
		}
	}
	Check(t, yaml.Unmarshal(Must(os.ReadFile(filepath.Join(Root(), "monitoring", "alerts.yaml")))(t), &alerts))
	for _, group := range alerts.Groups {
		if group.Name == "kubeshard-workloads" {
			continue // That program's own tests check it.
		}
		for _, rule := range group.Rules {
			queries = append(queries, rule.Expr)
		}
	}
	var dashboard struct {
		Panels     []struct{ Targets []struct{ Expr string } }
		Templating struct {
			List []struct{ Type, Query string }
		}
	}
	Check(t, json.Unmarshal(Must(os.ReadFile(filepath.Join(Root(), "monitoring", "dashboard.json")))(t), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			queries = append(queries, variable.Query[:strings.LastIndex(variable.Query, ",")]) // label_values(SERIES, LABEL)
		}
	}
	if len(alerts.Groups) == 0 || len(dashboard.Panels) == 0 {
		t.Fatal("there are no alerts, or no panels")
	}
	return queries
}

func exports(metrics controlplane.Metrics, name string) bool {
	return metrics[name] != nil || slices.ContainsFunc([]string{"_bucket", "_count", "_sum"}, func(suffix string) bool {
		family := metrics[strings.TrimSuffix(name, suffix)]
		return family != nil && family.GetMetric()[0].GetHistogram() != nil
	})
}

func (d *deployment) token(account string) string {
	accounts := d.client.CoreV1().ServiceAccounts("shop")
	Must(accounts.Create(d.t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: account}},
		metav1.CreateOptions{}))(d.t)
	return Must(accounts.CreateToken(d.t.Context(), account, &authenticationv1.TokenRequest{},
		metav1.CreateOptions{}))(d.t).Status.Token
}

func fetchFromReplica(t *testing.T, url, token string) (status int, body []byte) {
	request := Must(http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil))(t)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	selfSigned := &http.Client{
		Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true},
	}
	// A replica may be at work before it listens.
	Eventually(t, func() error {
		response, err := selfSigned.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		status = response.StatusCode
		body, err = io.ReadAll(response.Body)
		return err
	})
	return status, body
}

func TestMonitoringNamesOnlyWhatIsExported(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	freeAddress := func() string { return fmt.Sprint("127.0.0.1:", Must(controlplane.FreePort(t.Context(), 0))(t)) }
	address, probes := freeAddress(), freeAddress()
	d.grant("bundle-controller-metrics-reader", "system:serviceaccount:shop:prometheus")
	token := d.token("prometheus")
	d.start("scraped", "--metrics-secure", "--metrics-address", address, "--probe-address", probes)
	other := d.start("other")
	d.settle(2)

	for bearer, want := range map[string]int{
		"":                  http.StatusUnauthorized,
		"forged":            http.StatusUnauthorized,
		d.token("stranger"): http.StatusForbidden,
	} {
		if status, _ := fetchFromReplica(t, "https://"+address+"/metrics", bearer); status != want {
			t.Errorf("a scrape without the right got %d, want %d", status, want)
		}
	}
	scrape := func() controlplane.Metrics {
		_, body := fetchFromReplica(t, "https://"+address+"/metrics", token)
		return Must(controlplane.ParseMetrics(body))(t)
	}
	live := scrape()
	maps.Copy(live, Must(d.Metrics(t.Context()))(t))
	for _, query := range monitoringQueries(t) {
		names := metricsIn(query)
		if len(names) == 0 || slices.ContainsFunc(names, func(name string) bool { return !exports(live, name) }) {
			t.Errorf("no replica or server exports some of %q, in %s", names, query)
		}
	}

	// The Deployment's probes must exist too, and its pods be admitted by the namespace's restricted policy.
	template := Must(d.client.AppsV1().Deployments(bundles.LeaseNamespace).Get(t.Context(),
		"bundle-controller", metav1.GetOptions{}))(t).Spec.Template
	for _, probe := range []*corev1.Probe{
		template.Spec.Containers[0].LivenessProbe, template.Spec.Containers[0].ReadinessProbe,
	} {
		if status, body := fetchFromReplica(t, "http://"+probes+probe.HTTPGet.Path, ""); status != http.StatusOK {
			t.Errorf("%s answers %d: %s", probe.HTTPGet.Path, status, body)
		}
	}
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: "p"}, Spec: template.Spec}
	Must(d.client.CoreV1().Pods(bundles.LeaseNamespace).Create(t.Context(), pod, metav1.CreateOptions{}))(t)

	expect := func(name string, holds func(float64) bool) {
		Eventually(t, func() error {
			if value := scrape().Sum(name); !holds(value) {
				return fmt.Errorf("%s is %v", name, value)
			}
			return nil
		})
	}
	Eventually(t, func() error { return bundles.Converged(t.Context(), d.client, "shop", deployedBundles) })
	children := len(configMapsIn(t, d.API, "", ""))
	other.Signal(syscall.SIGKILL)
	expect("kubeshard_unowned_seconds", func(seconds float64) bool { return seconds > 0 })
	expect("kubeshard_owned_objects", func(objects float64) bool { return int(objects) == deployedBundles+children })
	expect("kubeshard_unowned_seconds", func(seconds float64) bool { return seconds == 0 })
}
