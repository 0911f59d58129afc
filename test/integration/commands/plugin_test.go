package commands

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/process"
	"github.com/kubeshard/kubeshard/internal/group/leases"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// plugin runs kubectl-shard against one server: through kubectl with -tools, and directly otherwise.
type plugin struct {
	*API
	t *testing.T
	// env holds the variables that point a command at the server.
	env []string
}

func newPlugin(t *testing.T, source string) plugin {
	t.Helper()
	return pluginOn(t, shared(t, source))
}

func pluginOn(t *testing.T, server *API) plugin {
	t.Helper()
	dir := t.TempDir()
	kubeconfig := filepath.Join(dir, "kubeconfig")
	Check(t, clientcmd.WriteToFile(*server.Kubeconfig(), kubeconfig))
	return plugin{server, t, []string{
		"KUBECONFIG=" + kubeconfig, "KUBECACHEDIR=" + dir, "PATH=" + Binary("") + ":" + os.Getenv("PATH"),
	}}
}

func (p plugin) command(line string) (string, []string) {
	program := []string{Binary("kubectl-shard")}
	if *withTools {
		program = []string{tool("kubectl"), "shard"}
	}
	return "env", slices.Concat(p.env, program, strings.Fields(line))
}

// other prepares another program for the same server.
func (p plugin) other(name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(p.t.Context(), name, args...)
	cmd.Env = append(os.Environ(), p.env...)
	return cmd
}

func (p plugin) try(line string) (stdout, stderr string, err error) {
	name, args := p.command(line)
	cmd, messages := exec.CommandContext(p.t.Context(), name, args...), &bytes.Buffer{}
	cmd.Stderr = messages
	output, err := cmd.Output()
	return string(output), messages.String(), err
}

// run expects success, and each wanted text in the output or the messages.
func (p plugin) run(line string, want ...string) string {
	p.t.Helper()
	stdout, stderr, err := p.try(line)
	if err != nil || strings.ContainsRune(stdout+stderr, '\x1b') || !containsAll(stdout+stderr, want) {
		p.t.Fatalf("%s: %v; want %q and no escapes in:\n%s%s", line, err, want, stdout, stderr)
	}
	return stdout
}

// fails expects an exit status, and each wanted text in the messages. It returns the output.
func (p plugin) fails(status int, line string, want ...string) string {
	p.t.Helper()
	stdout, stderr, err := p.try(line)
	var exit *exec.ExitError
	if !errors.As(err, &exit) || exit.ExitCode() != status || !containsAll(stderr, want) {
		p.t.Fatalf("%s: %v; want the status %d and %q in the messages:\n%s%s", line, err, status, want, stdout, stderr)
	}
	return stdout
}

func containsAll(text string, parts []string) bool {
	return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
}

// follow starts a command that goes on, and returns a wait for some text in its output.
func (p plugin) follow(line string) (expect func(string) string) {
	name, args := p.command(line)
	log := filepath.Join(p.t.TempDir(), "log")
	p.t.Cleanup(Must(process.Start(name, args, log))(p.t).Stop)
	return func(want string) (output string) {
		Eventually(p.t, func() error {
			output = string(Must(os.ReadFile(log))(p.t))
			if !strings.Contains(output, want) {
				return fmt.Errorf("%s: want %q in:\n%s", line, want, output)
			}
			return nil
		})
		return output
	}
}

func TestPluginGetsTheSameShardsFromAnyServer(t *testing.T) {
	const lowerNames = "shardRange(namespacedName(object), '0x0', '0x8000000000000000', 'xxh64')"
	index := shared(t, "index")
	index.Populate(t, "plugin-get", 40)
	for source, check := range map[string]string{
		"index": "namespacedName", "off": "does not shard", "stock": "has upstream's sharding",
	} {
		t.Run(source, func(t *testing.T) {
			p := newPlugin(t, source)
			p.run("check", check)
			for key, selector := range map[string]string{"namespacedName": lowerNames, "uid": lowerHalf} {
				var want, rows []string
				for _, item := range configMapsIn(t, index, "plugin-get", selector) {
					want = append(want, item.GetName())
				}
				line := "get cm -n plugin-get --shard 0/2 --key " + key
				for row := range strings.Lines(p.run(line, "NAME", "DATA", "AGE")) {
					rows = append(rows, strings.Fields(row)[0])
				}
				var list metav1.List
				Check(t, json.Unmarshal([]byte(p.run(line+" -o json")), &list))
				names, stderr, err := p.try(line + " -o name")
				if diff := cmp.Diff(want, rows[1:]) + cmp.Diff(want,
					strings.Fields(strings.ReplaceAll(names, "configmap/", ""))); diff != "" || err != nil ||
					len(list.Items) != len(want) {
					t.Errorf("%s: %v, %d items in JSON, -want +got:\n%s", line, err, len(list.Items), diff)
				}
				if local := source == "off" || source == "stock" &&
					key != "uid"; strings.Contains(stderr, "filtering locally") != local {
					t.Errorf("%s: want local filtering = %t, got the messages %q", line, local, stderr)
				}
			}
		})
	}
}

func TestPluginSaysWhatIsIndexed(t *testing.T) {
	p := newPlugin(t, "index")
	p.run("check events", "Indexed: no")
	_, rows, _ := strings.Cut(p.run("check", "INDEXED"), "\npods ")
	if strings.Fields(rows)[0] != "yes" {
		t.Errorf("pods %.60s", rows)
	}
}

func TestPluginWatchesOneShard(t *testing.T) {
	for _, source := range []string{"index", "off"} {
		t.Run(source, func(t *testing.T) {
			p, namespace := newPlugin(t, source), "plugin-watch-"+source
			p.Populate(t, namespace, 0)
			// With xxh64, team-2 is in the lower half and team-1 in the upper.
			create := func(name, team string) {
				p.Apply(t, ConfigMaps, Parse(t,
					`{apiVersion: v1, kind: ConfigMap, metadata: {name: %s, namespace: %s, labels: {team: %s}}}`,
					name, namespace, team))
			}
			create("first", "team-2")
			expect := p.follow("get configmaps --shard 0/2 --key label:team --watch -n " + namespace)
			expect("first")
			create("foreign", "team-1")
			create("last", "team-2")
			if output := expect("last"); strings.Contains(output, "foreign") || strings.Count(output, "NAME") != 1 {
				t.Errorf("want one header and no other shard's object:\n%s", output)
			}
		})
	}
}

func TestPluginPlansAndSuggestsABetterHash(t *testing.T) {
	p := newPlugin(t, "index")
	p.Populate(t, "plugin-plan", 0)
	for i := range 100 {
		p.Apply(t, ConfigMaps, Parse(t,
			`{apiVersion: v1, kind: ConfigMap, metadata: {name: team-%d, namespace: plugin-plan}}`, i))
	}
	const line = "plan cm -n plugin-plan --shards 4 --key name --chunk-size 30 --hash "
	p.run(line+"fnv1a", "3.60 times the mean by hash, and would have 1.0", "Warning: skewed", "--key name --hash xxh64")
	for hash, want := range map[string][]int{"fnv1a": {0, 90, 0, 10}, "xxh64": {24, 29, 31, 16}} {
		var plan struct {
			Skewed bool
			Shards []struct {
				Objects  int
				Selector string
			}
		}
		Check(t, json.Unmarshal([]byte(p.run(line+hash+" -o json")), &plan))
		var planned, served []int
		for _, s := range plan.Shards {
			planned = append(planned, s.Objects)
			served = append(served, len(configMapsIn(t, p.API, "plugin-plan", s.Selector)))
		}
		if !slices.Equal(planned, want) || !slices.Equal(served, want) || plan.Skewed != (hash == "fnv1a") {
			t.Errorf("%s: planned %v, served %v, skewed %t; want %v", hash, planned, served, plan.Skewed, want)
		}
	}
}

func TestPluginExplainsBadInput(t *testing.T) {
	p := newPlugin(t, "index")
	for line, want := range map[string]string{
		"get pods --shard 8/8":                         "count from 0 to 7",
		"get pods --shard 0/0":                         "at least",
		"get pods":                                     "INDEX/COUNT",
		"get --shard 0/2":                              "expected RESOURCE",
		"get nothings --shard 0/2":                     `resource type "nothings"`,
		"get pods --shard 0/2 --key colour":            "label:KEY",
		"get pods --shard 0/2 --key field:spec.nodenm": "field:spec.nodeName",
		"get pods --shard 0/2 --hash md5":              "xxh64",
		"get pods --shard 0/2 -o xml":                  "unknown output format",
		"get pods --shard 0/2 --as nobody":             "forbidden",
		"get pods --shard 0/2 --context absent":        "absent",
		"get pods,cm --shard 0/2 --watch":              "one type",
		"get cm/absent --shard 0/2":                    "not found",
		"get cm --shard 0/2 --field-selector data=1":   "not a known field selector",
		"get cm --shard 0/2 -o jsonpath={.a":           "unclosed action",
		"get --replica absent":                         "no live replica",
		"get cm --replica a --shard 0/2":               "none of the others can be",
		"which cm":                                     "expected RESOURCE NAME",
		"status --replicas 3":                          "go with --wait",
		"plan pods":                                    "--shards must be",
		"status absent":                                `no group "absent"`,
		"status a,b=c":                                 "not the name of a group",
		"which ns default":                             "no group says",
		"which cm absent":                              "not found",
	} {
		if stdout, stderr, err := p.try(line); err == nil || stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%s: %v, %q, %q; want a failure with %q", line, err, stdout, stderr, want)
		}
	}
}

func TestPluginPrintsTheClustersTextAsText(t *testing.T) {
	p := newPlugin(t, "index")
	p.Apply(t, schema.GroupVersionResource{Group: "rbac.authorization.k8s.io", Version: "v1", Resource: "roles"},
		Parse(t,
			`{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: "a\e[2J\u202Eb", namespace: default}}`))
	for _, format := range []string{"wide", "name", "json"} {
		p.run("get roles --shard 0/1 -o "+format, `a\u001b[2J\u202eb`)
	}
	p.run("get roles --shard 0/1 -o yaml", "[2J")
}

func TestPluginShowsAGroup(t *testing.T) {
	p := newPlugin(t, "index")
	client := Must(kubernetes.NewForConfig(p.Config()))(t)
	Check(t, bundles.Install(t.Context(), p.Config()))
	p.Populate(t, "plugin-group", 0)
	Check(t, bundles.Create(t.Context(), Must(bundles.Client(p.Config()))(t), "plugin-group", 8, 1))
	fleet := &bundles.Fleet{
		Binary: Binary("example-controller"),
		Args:   []string{"--lease-duration=10s", "--skip-first-wait"},
		Dir:    t.TempDir(),
		Server: p.Server,
	}
	defer fleet.Kill()
	Must(fleet.Add(""))(t)
	Must(fleet.Add(""))(t)
	Eventually(t, func() error {
		if _, err := bundles.Shares(t.Context(), client, fleet.Identities()); err != nil {
			return err
		}
		return bundles.Converged(t.Context(), client, "plugin-group", 8)
	})
	p.run("status -A", "Group bundles in namespace bundle-system", "replica-1  active", "replica-2  active", "50.0%")
	p.run("status -A -o wide", "█")

	owners := map[string]bool{}
	for _, child := range configMapsIn(t, p.API, "plugin-group", "") {
		ofChild := p.run("which -n plugin-group cm "+child.GetName(), "owner.namespacedName")
		ofParent := p.run("which -n plugin-group bundle "+child.GetOwnerReferences()[0].Name, "owns it",
			`"plugin-group/bundle-`)
		owner, _, _ := strings.Cut(ofParent, ",")
		owners[owner] = true
		if !strings.HasPrefix(ofChild, owner+",") {
			t.Errorf("a parent and its child have different owners:\n%s%s", ofParent, ofChild)
		}
	}
	if len(owners) != 2 {
		t.Errorf("eight objects have the owners %v", owners)
	}

	p.run("drain replica-1 -n bundle-system", "replica-1 is drained, and owns 0.0%", "replica-1 drained")
	p.run("status -A", "replica-1  drained", "100.0%")
	for line, want := range map[string]string{"drain replica-2": "no other replica", "drain absent": "no live replica"} {
		if _, stderr, err := p.try(line + " -n bundle-system"); err == nil || !strings.Contains(stderr, want) {
			t.Errorf("%s: %v, %q", line, err, stderr)
		}
	}
	p.run("undrain replica-1 -n bundle-system", "replica-1 undrained")
	Must(bundles.Shares(t.Context(), client, fleet.Identities()))(t)

	expect := p.follow("status bundles -n bundle-system --watch")
	expect("active")
	for _, replica := range fleet.Running {
		replica.Signal(syscall.SIGSTOP)
	}
	expect("stale")
	expect("(nobody)")
	Check(t, client.CoordinationV1().Leases(bundles.LeaseNamespace).Delete(t.Context(), leases.PlanName(bundles.Group),
		metav1.DeleteOptions{}))
	expect("Note: there is no plan")
}

func TestPluginCompletes(t *testing.T) {
	p := newPlugin(t, "index")
	for line, want := range map[string]string{
		"get ":             "configmaps",
		"plan pods --key ": "owner.uid",
		"status -n ":       "kube-system",
		"which ns ":        "default",
	} {
		name, args := Binary("kubectl_complete-shard"), strings.Split(line, " ")
		if *withTools {
			name, args = tool("kubectl"), append([]string{"__complete", "shard"}, args...)
		}
		if output, err := p.other(name, args...).Output(); err != nil ||
			!slices.Contains(strings.Fields(string(output)), want) {
			t.Errorf("completing %q: %v, %s; want %s", line, err, output, want)
		}
	}
}
