package commands

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kubeshard/kubeshard/internal/version"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

var ages = regexp.MustCompile(`\b\d+s\b *`)

// The one shard of one holds every object, so the plugin must print what kubectl prints.
func TestPluginHasKubectlsHabits(t *testing.T) {
	p := newPlugin(t, "index")
	p.Populate(t, "habits", 0)
	for name, rank := range map[string]string{"a": "3", "b": "1", "c": "2"} {
		p.Apply(t, ConfigMaps, Parse(t,
			`{apiVersion: v1, kind: ConfigMap, metadata: {name: %s, namespace: habits, labels: {team: t%s}},
			data: {rank: "%[2]s", text: "x\r\ny"}}`, name, rank))
	}
	p.Apply(t, Widgets, Parse(t,
		`{apiVersion: test.example.com/v1, kind: Widget, metadata: {name: w, namespace: habits}, spec: {color: red}}`))
	p.Apply(t, Pods, Parse(t,
		`{apiVersion: v1, kind: Pod, metadata: {name: p, namespace: habits}, spec: {containers: [{name: c, image: i}]}}`))
	for args, want := range map[string]string{
		"cm/b":                     "NAME DATA AGE b 2",
		"cm c a --no-headers":      "c 2 a 2",
		"cm/a widget/w -o name":    "configmap/a widget.test.example.com/w",
		"cm,widgets -l team!=t1":   "NAME DATA AGE configmap/a 2 configmap/c 2 NAME AGE widget.test.example.com/w",
		"cm --show-labels -L team": "NAME DATA AGE TEAM LABELS a 2 t3 team=t3 b 2 t1 team=t1 c 2 t2 team=t2",
		"cm --sort-by .data.rank":  "NAME DATA AGE b 2 c 2 a 2",
		"all -o name":              "pod/p",

		"cm --field-selector metadata.name!=b -o name":                  "configmap/a configmap/c",
		"cm -A --field-selector metadata.namespace=habits -l team=t1":   "NAMESPACE NAME DATA AGE habits b 2",
		"widgets --field-selector spec.color=red -o name":               "widget.test.example.com/w",
		"cm --sort-by .data.rank -o jsonpath={.items[*].metadata.name}": "b c a",
		"cm/a -o jsonpath={.data.text}":                                 "x y",
		"cm/a -o go-template={{.data.rank}}":                            "3",
		"cm -o custom-columns=NAME:.metadata.name,RANK:.data.rank":      "NAME RANK a 3 b 1 c 2",
		"cm -l team=none -o yaml": `apiVersion: v1 items: [] kind: List ` +
			`metadata: resourceVersion: ""`,
		"cm,widgets -o json --show-managed-fields=false": "",
		"cm/a -o yaml --show-managed-fields=false":       "",
		"pods -o wide --show-kind":                       "",
	} {
		got := ages.ReplaceAllString(p.run("get --shard 0/1 -n habits "+args), "")
		if words := strings.Join(strings.Fields(got), " "); want != "" && words != want || words == "" {
			t.Errorf("get %s printed %q, want %q", args, words, want)
		}
		if *withTools {
			control := Must(p.other(tool("kubectl"), strings.Fields("get -n habits "+args)...).Output())(t)
			if diff := cmp.Diff(ages.ReplaceAllString(string(control), ""), got); diff != "" {
				t.Errorf("get %s (-kubectl +ours):\n%s", args, diff)
			}
		}
	}

	// An object lies in exactly one half.
	_, _, lowerErr := p.try("get cm/a -n habits --shard 0/2")
	p.fails(1, "get cm/a -n habits --shard "+map[bool]string{true: "1/2", false: "0/2"}[lowerErr == nil],
		"is in another shard")
	if got := p.fails(1, "get cm a absent -n habits --shard 0/1 -o name", `"absent" not found`); got != "configmap/a\n" {
		t.Errorf("beside a missing object, it printed %q", got)
	}
	p.run("get cm -n habits --shard 0/2 -v 6", "shardSelector=")
	p.run("plan CM -n habits --shards 2 --key NamespacedNAME --hash XXH64", "by namespacedName with xxh64")
	p.run("plan cm -n habits --shards 2 --key LABEL:Team --hash Fnv1a", "by label:Team with fnv1a")
}

func TestPluginChecksKeysOnAnyServer(t *testing.T) {
	for _, source := range []string{"index", "off", "stock"} {
		t.Run(source, func(t *testing.T) {
			p := newPlugin(t, source)
			for _, command := range []string{"get --shard 0/2 ", "plan --shards 2 "} {
				p.fails(1, command+"pods --key field:spec.nodename", "spec.nodename")
				p.fails(1, command+"widgets --key field:spec.colour", "spec.colour")
				p.run(command + "pods --key field:spec.nodeName")
				p.run(command + "widgets --key field:spec.color")
			}
			for key, warns := range map[string]bool{"uid": source == "off", "name": source != "index"} {
				_, stderr, err := p.try("plan cm --shards 2 --key " + key)
				if err != nil || strings.Contains(stderr, "would filter locally") != warns {
					t.Errorf("plan by %s: %v, %q; want a warning = %t", key, err, stderr, warns)
				}
			}
		})
	}
}

func TestPluginStopsAWatchThatIsForbidden(t *testing.T) {
	p, rbac := newPlugin(t, "index"), schema.GroupVersion{Group: "rbac.authorization.k8s.io", Version: "v1"}
	p.Populate(t, "no-watch", 1)
	p.Apply(t, rbac.WithResource("roles"), Parse(t, `{apiVersion: %s, kind: Role, metadata: {name: r, namespace: no-watch},
		rules: [{apiGroups: [""], resources: [configmaps], verbs: [list]}]}`, rbac))
	p.Apply(t, rbac.WithResource("rolebindings"),
		Parse(t, `{apiVersion: %s, kind: RoleBinding, metadata: {name: r, namespace: no-watch},
		roleRef: {kind: Role, name: r}, subjects: [{kind: User, name: lister}]}`, rbac))
	const line = "get cm -n no-watch --shard 0/1 --as lister"
	Eventually(t, func() error {
		_, _, err := p.try(line)
		return err
	})
	if output := p.fails(1, line+" --watch", "cannot watch"); !strings.Contains(output, "c0") {
		t.Errorf("it did not print the list first: %q", output)
	}
}

func TestEveryCommandHasAVersion(t *testing.T) {
	for _, name := range []string{"kubectl-shard", "kubeshard-up", "example-controller", "kube-apiserver"} {
		output, err := exec.CommandContext(t.Context(), Binary(name), "--version").Output()
		if err != nil || !strings.HasSuffix(string(output), version.Release+"\n") {
			t.Errorf("%s --version: %v, %q", name, err, output)
		}
	}
}
