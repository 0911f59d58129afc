package commands

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"unicode/utf8"

	"github.com/creack/pty"
	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
	groupstatus "github.com/kubeshard/kubeshard/internal/group/status"
	"github.com/kubeshard/kubeshard/internal/version"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

const deployedBundles = 30

// deployment is the example, installed from its kustomization on a control plane of its own. Its pods are processes.
type deployment struct {
	plugin
	client kubernetes.Interface
	fleet  *bundles.Fleet
}

func deploy(t *testing.T, serverFlags ...string) *deployment {
	d := &deployment{plugin: pluginOn(t, NewAPI(t, Server(t, Cluster(t), serverFlags...)))}
	d.client = Must(kubernetes.NewForConfig(d.Config()))(t)
	Check(t, manifest.Apply(t.Context(), d.Config(), Must(manifest.Kustomize(example("production")))(t), manifest.Workers))
	d.Populate(t, "shop", 0)
	Check(t, bundles.Create(t.Context(), Must(bundles.Client(d.Config()))(t), "shop", deployedBundles, 1))
	d.fleet = &bundles.Fleet{Binary: Binary("example-controller"), Dir: t.TempDir(), Server: d.Server}
	t.Cleanup(d.fleet.Kill)
	return d
}

func (d *deployment) start(name string, flags ...string) *bundles.Replica {
	d.fleet.Args = append([]string{"--lease-duration=10s", "--skip-first-wait", "--identity", name}, flags...)
	return Must(d.fleet.Add(""))(d.t)
}

// grant binds a ClusterRole to a user.
func (d *deployment) grant(role, user string) {
	d.Apply(d.t, schema.GroupVersionResource{
		Group: "rbac.authorization.k8s.io", Version: "v1", Resource: "clusterrolebindings",
	},
		Parse(d.t, `{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: test-%s},
			roleRef: {kind: ClusterRole, name: %[1]s}, subjects: [{kind: User, name: %q}]}`, role, user))
}

func (d *deployment) settle(replicas int) groupstatus.Group {
	var status struct{ Groups []groupstatus.Group }
	output := d.run("status bundles -A -o json --strict --timeout 1m --wait --replicas " + strconv.Itoa(replicas))
	Check(d.t, json.Unmarshal([]byte(output), &status))
	return status.Groups[0]
}

func (d *deployment) logOf(r *bundles.Replica) string {
	return string(Must(os.ReadFile(filepath.Join(d.fleet.Dir, r.Identity+".log")))(d.t))
}

var controls = regexp.MustCompile("\x1b\\[\\d*[mK]")

// inTerminal runs a command in a terminal of 80 columns, and expects each line to fit.
func (p plugin) inTerminal(line string, want ...string) string {
	p.t.Helper()
	name, args := p.command(line)
	cmd := exec.CommandContext(p.t.Context(), name, args...)
	cmd.Env = append(os.Environ(), "TERM=xterm")
	terminal := Must(pty.StartWithSize(cmd, &pty.Winsize{Rows: 24, Cols: 80}))(p.t)
	defer terminal.Close()
	output, _ := io.ReadAll(terminal) // Reading a terminal ends with an error.
	_ = cmd.Wait()                    // The output is what counts here.
	screen := strings.ReplaceAll(controls.ReplaceAllString(string(output), ""), "\r", "")
	tooLong := slices.ContainsFunc(strings.Split(screen, "\n"), func(line string) bool {
		return utf8.RuneCountInString(line) > 80
	})
	if tooLong || !containsAll(screen, want) {
		p.t.Errorf("%s: want %q within 80 columns:\n%s", line, want, screen)
	}
	p.t.Logf("$ kubectl shard %s\n%s", line, screen)
	return screen
}

func TestPluginServesSomeoneOnCall(t *testing.T) {
	t.Parallel()
	const (
		first, second = "bundle-controller-7d9c6b5f4d-x2x9k", "bundle-controller-7d9c6b5f4d-q8m4z"
		long          = "storefront-bundle-operator-controller-manager-7d9c6b5f4d-t5w7b"
		status        = "status bundles -n bundle-system"
	)
	d := deploy(t)
	d.grant("bundle-shard-viewer", "on-call")
	d.fails(2, status+" --strict", "there is no group")
	giver := d.start(first)
	d.settle(1)
	Eventually(t, func() error { return bundles.Converged(t.Context(), d.client, "shop", deployedBundles) })
	taker := d.start(second)

	// The first reports may still count the giver's work on all objects.
	Eventually(t, func() error {
		for _, r := range d.settle(2).Replicas {
			owned := strings.Fields(d.run("get -o name --replica " + r.Identity))
			if *r.Objects != len(owned) || *r.Load < 0.1 || r.Version != version.Release || r.Filtering != "server" {
				return fmt.Errorf("%+v has %d objects and the load %v, and get lists %d", r, *r.Objects, *r.Load, len(owned))
			}
		}
		return nil
	})
	var all []string
	for _, r := range d.settle(2).Replicas {
		mine := strings.Fields(d.run("get bundles -o name --as on-call --replica " + r.Identity))
		d.run("which --as on-call -n shop "+mine[0], r.Identity+", of group")
		all = append(all, mine...)
	}
	slices.Sort(all)
	if diff := cmp.Diff(strings.Fields(d.run("get bundles -A --shard 0/1 -o name")), all); diff != "" {
		t.Errorf("the replicas' Bundles are not all Bundles, once each:\n%s", diff)
	}
	d.inTerminal(status+" --as on-call", first+" active 50.0%", second, "OBJECTS LOAD VERSION FILTER", "server")
	d.inTerminal(status+" -o wide", "VERSION FILTER", "WAITING", "HASH SPACE", "█")
	d.inTerminal("plan bundles -A --shards 3", "0x5555555555555555", "'START', 'END'", "xxh64")
	d.run("plan bundles -A --shards 3", "SELECTOR", "'0x5555555555555555', '0xaaaaaaaaaaaaaaaa'")
	d.fails(1, "drain -n bundle-system --as on-call "+first, "forbidden")
	d.fails(1, "get pods --replica "+first, "does not shard pods")
	d.fails(2, status+" --wait --replicas 3 --timeout 1s", "2 of 3 replicas are active")

	foretold, _, _ := strings.Cut(d.run("which -n shop bundle later", "It does not exist"), ", of group")
	d.Apply(t, bundles.Resource, Parse(t,
		`{apiVersion: example.kubeshard.io/v1, kind: Bundle, metadata: {name: later, namespace: shop}, spec: {}}`))
	if owner, _, _ := strings.Cut(d.run("which -n shop bundle/later"),
		", of group"); !strings.HasSuffix(foretold, "\n"+owner) {
		t.Errorf("%s owns an object for which the answer was %q", owner, foretold)
	}
	d.fails(1, "which -n shop cm later", "which a name does not give")

	// So quick a handoff may be over before the taker hears whom it waits for.
	for r, lines := range map[*bundles.Replica][]string{
		giver: {`"Joined the group"`, `"Released ranges"`},
		taker: {`"Joined the group"`, `"Gained ranges"`},
	} {
		if log := d.logOf(r); !containsAll(log, lines) || strings.Count(log, `"Waiting for ranges"`) > 1 {
			t.Errorf("want %q, once each, in:\n%s", lines, log)
		}
	}
	d.expectEvents("Joined: "+second, "Released: "+first, "Gained: "+second)

	d.start(long)
	d.settle(3)
	shortened := regexp.MustCompile(`…\S+-t5w7b`).FindString(d.inTerminal(status, first))
	d.run("get bundles --replica "+shortened, "NAMESPACE", "shop")
	d.run(status, long)

	for _, r := range d.fleet.Running {
		r.Signal(syscall.SIGSTOP)
	}
	Eventually(t, func() error {
		if output := d.run(status); strings.Contains(output, "active") {
			return fmt.Errorf("paused replicas are active:\n%s", output)
		}
		return nil
	})
	d.fails(2, status+" --strict", "is stale")
	d.inTerminal(status+" --strict", "(nobody)", "100.0%", long, "logs why")
}

func TestStatusSaysThatAReplicaHasLostItsRightsOnLeases(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	d.start("a")
	d.settle(1)
	roles := d.client.RbacV1().Roles(bundles.LeaseNamespace)
	role := Must(roles.Get(t.Context(), "bundle-controller-leases", metav1.GetOptions{}))(t)
	role.Rules = role.Rules[1:]
	Must(roles.Update(t.Context(), role, metav1.UpdateOptions{}))(t)
	Eventually(t, func() error {
		if output := d.run("status -A"); !containsAll(output, []string{"stale", "is forbidden", `resource "leases"`}) {
			return fmt.Errorf("the cause is not in:\n%s", output)
		}
		return nil
	})
}

func TestRefusalIsInTheLogAndAnEvent(t *testing.T) {
	t.Parallel()
	d := deploy(t)
	d.start("a")
	d.settle(1)
	d.fleet.Running[0].Signal(syscall.SIGSTOP) // Or it would repair the plan.
	Must(d.client.CoordinationV1().Leases(bundles.LeaseNamespace).Patch(t.Context(), "bundles.plan", types.MergePatchType,
		[]byte(`{"metadata":{"annotations":{"kubeshard.io/format":"3"}}}`), metav1.PatchOptions{}))(t)
	late := d.start("b")
	d.expectEvents("Refused: b cannot join")
	if log := d.logOf(late); late.Err() == nil || strings.Count(log, `"Refusing to join the group"`) != 1 {
		t.Errorf("it ended with %v; want a failure, and one refusal in:\n%s", late.Err(), log)
	}
}

// expectEvents waits for an Event about the group that begins with each text.
func (d *deployment) expectEvents(want ...string) {
	Eventually(d.t, func() error {
		var text string
		about := metav1.ListOptions{FieldSelector: "involvedObject.kind=Lease,involvedObject.name=bundles.plan"}
		for _, event := range Must(d.client.CoreV1().Events(bundles.LeaseNamespace).List(d.t.Context(), about))(d.t).Items {
			text += event.Reason + ": " + event.Message + "\n"
		}
		if !containsAll(text, want) {
			return fmt.Errorf("want the Events %q, got:\n%s", want, text)
		}
		return nil
	})
}

func TestPluginShowsReplicasThatFilterAndMayWriteNoEvents(t *testing.T) {
	t.Parallel()
	d := deploy(t, controlplane.GateOff)
	roles := d.client.RbacV1().Roles(bundles.LeaseNamespace)
	role := Must(roles.Get(t.Context(), "bundle-controller-leases", metav1.GetOptions{}))(t)
	role.Rules = role.Rules[:1]
	Must(roles.Update(t.Context(), role, metav1.UpdateOptions{}))(t)
	first := d.start("a")
	if r := d.settle(1).Replicas[0]; r.Filtering != "none" {
		t.Errorf("the only replica reports the filtering %q", r.Filtering)
	}
	d.start("b")
	d.settle(2)
	// The first replica has only lost ranges. It learns that the server does not filter from another shard's event.
	objects := Must(bundles.Client(d.Config()))(t).Namespace("shop")
	for i := range deployedBundles {
		Must(bundles.SetMessage(t.Context(), objects, i, 1))(t)
	}
	Eventually(t, func() error {
		for _, r := range d.settle(2).Replicas {
			if r.Filtering != "client" {
				return fmt.Errorf("%s reports the filtering %q", r.Identity, r.Filtering)
			}
		}
		return nil
	})
	if log := d.logOf(first); strings.Count(log, "Writing no Events") != 1 {
		t.Errorf("want one line about Events in:\n%s", log)
	}
}
