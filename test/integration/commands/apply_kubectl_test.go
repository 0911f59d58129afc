package commands

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// project is laid out as kubebuilder's are, with inputs that people give to kubectl apply.
var project = map[string]string{
	"crd/kustomization.yaml": "resources: [bases/gadgets.yaml]\npatches: [{path: patches/label.yaml}]\n" +
		"configurations: [kustomizeconfig.yaml]\n",
	"crd/kustomizeconfig.yaml": "varReference:\n- path: metadata/annotations\n",
	"crd/patches/label.yaml": `{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
		metadata: {name: gadgets.test.example.com, labels: {patched: "yes"}}}`,
	"crd/bases/gadgets.yaml": `{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
  metadata: {name: gadgets.test.example.com},
		spec: {group: test.example.com, scope: Namespaced, names: {plural: gadgets, kind: Gadget},
  versions: [{name: v1, served: true,
		storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`,
	"samples/0.yaml": "{apiVersion: v1, kind: Namespace, metadata: {name: shop}}",
	"samples/status.yaml": "---\n{apiVersion: v1, kind: Node, metadata: {name: n1}, status: {capacity: {cpu: '4'}}}\n" +
		"---\n{apiVersion: test.example.com/v1, kind: Gadget, metadata: {name: g}, status: {phase: Ready}}",
	"samples/untidy.yaml": "# caf\xe9\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: key}\ndata:\n  a: " +
		"first\n  a: last\n" +
		"---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: twice}, data: {a: first, b: gone}}\n" +
		"---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: twice}, data: {a: last}}\n" +
		"---\n{apiVersion: v1, kind: PodTemplate, metadata: {name: env}, template: {spec: {containers: [{name: c, image: i," +
		" env: [{name: A, value: first}, {name: A, value: last}]}]}}}\n",
	"stdin": "{apiVersion: v1, kind: ConfigMap, metadata: {name: piped}, data: {a: b}}",
}

// contents returns the project's objects, without what differs from server to server or from tool to tool.
func contents(t *testing.T, config *rest.Config) map[string]*unstructured.Unstructured {
	client, found := Must(dynamic.NewForConfig(config))(t), map[string]*unstructured.Unstructured{}
	for _, resource := range []schema.GroupVersionResource{
		CRDs, ConfigMaps, Widgets.GroupVersion().WithResource("gadgets"), {Version: "v1", Resource: "nodes"},
		{Version: "v1", Resource: "podtemplates"},
	} {
		options := metav1.ListOptions{}
		if resource == ConfigMaps {
			options.FieldSelector = "metadata.namespace=shop"
		}
		for _, item := range Must(client.Resource(resource).List(t.Context(), options))(t).Items {
			name, labels := item.GetNamespace()+"/"+item.GetName(), item.GetLabels()
			delete(item.Object, "metadata")
			item.SetLabels(labels)
			unstructured.RemoveNestedField(item.Object, "status", "conditions")
			found[name] = &item
		}
	}
	return found
}

func TestApplyGivesWhatKubectlGives(t *testing.T) {
	files := map[string]string{}
	for name, text := range project {
		files[name] = strings.ReplaceAll(text, "\t", " ")
	}
	t.Chdir(writeFiles(t, files))
	up := filepath.Join(t.TempDir(), "piped-up")
	Check(t, os.WriteFile(up, fmt.Appendf(nil, "#!/bin/sh\nexec '%s' \"$@\" < stdin\n", Binary("kubeshard-up")), 0o700))
	_, config := startProgram(t, up, t.TempDir(), "--port=0", "--apply", "crd", "-f", "samples", "-f", "-",
		"--namespace", "shop")
	got := contents(t, config)
	for name, want := range map[string]string{
		"/gadgets.test.example.com": `"patched":"yes"`,
		"/n1":                       `"capacity":{"cpu":"4"}`,
		"shop/g":                    `"status":{"phase":"Ready"}`,
		"shop/key":                  `"data":{"a":"last"}`,
		"shop/twice":                `"data":{"a":"last"}`,
		"shop/env":                  `"env":[{"name":"A","value":"first"},{"name":"A","value":"last"}]`,
		"shop/piped":                `"data":{"a":"b"}`,
	} {
		if got[name] == nil || !strings.Contains(string(Must(got[name].MarshalJSON())(t)), want) {
			t.Errorf("want %s in %s, which is %v", want, name, got[name])
		}
	}
	expectRefusal(t, `and --namespace is "other"`, "--data-dir", t.TempDir(),
		"--port=0", "-k", example("manifests"), "-n", "other")
	if !*withTools {
		return
	}
	control := pluginOn(t, NewAPI(t, Server(t, Cluster(t))))
	for _, line := range []string{
		"apply -k crd", "wait crd --all --for condition=Established", "apply -n shop -f samples -f -",
	} {
		kubectl := control.other(tool("kubectl"), strings.Fields(line)...)
		kubectl.Stdin = strings.NewReader(project["stdin"])
		if output, err := kubectl.CombinedOutput(); err != nil {
			t.Fatalf("kubectl %s: %v\n%s", line, err, output)
		}
	}
	if diff := cmp.Diff(contents(t, control.Config()), got); diff != "" {
		t.Errorf("-kubectl +ours:\n%s", diff)
	}
}

func TestApplyStartsAgainWithAWebhookThatIsDown(t *testing.T) {
	webhook := fmt.Sprintf(
		`{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: down},
  webhooks: [{name: down.example.com, sideEffects: None, admissionReviewVersions: [v1],
  clientConfig: {url: "https://127.0.0.1:%d"},
  rules: [{operations: ["*"], apiGroups: [""], apiVersions: [v1], resources: [secrets]}]}]}`,
		Must(controlplane.FreePort(t.Context(), 0))(t))
	dir, secrets := t.TempDir(), schema.GroupVersionResource{Version: "v1", Resource: "secrets"}
	for _, run := range []string{"first", "second"} {
		// The release before kept no status, so one that the server does not know must not stop a start.
		secret := "{apiVersion: v1, kind: Secret, metadata: {name: s, labels: {run: " + run + "}}, status: {unknown: 1}}"
		up, config := startUp(t, dir, "--port=0", "--apply",
			writeFiles(t, map[string]string{"a.yaml": webhook, "b.yaml": secret}))
		client := Must(dynamic.NewForConfig(config))(t).Resource(secrets).Namespace("default")
		if stored := Must(client.Get(t.Context(), "s", metav1.GetOptions{}))(t); stored.GetLabels()["run"] != run {
			t.Errorf("after the %s start, the Secret has the labels %v", run, stored.GetLabels())
		}
		Eventually(t, func() error {
			err := client.Delete(t.Context(), "s", metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}})
			if err == nil || !strings.Contains(err.Error(), "failed calling webhook") {
				return fmt.Errorf("after the %s start the webhook is not in force: %w", run, err)
			}
			return nil
		})
		up.Stop()
	}
}
