package commands

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/kubeshard/kubeshard/internal/devcluster/bundles"
	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

func example(dir string) string { return filepath.Join(Root(), "examples", "controller", dir) }

func writeFiles(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		Check(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		Check(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return dir
}

func TestApplyNeedsNoOrderAndRepeatsHarmlessly(t *testing.T) {
	// Each file needs something from a later one.
	manifests := writeFiles(t, map[string]string{
		"a.yaml": "\ufeff---\r\n# empty\r\n---\r\napiVersion: example.kubeshard.io/v1\r\nkind: Bundle\r\nmetadata: {name: " +
			"b, namespace: shop}\r\nspec: {message: hi}\r\n",
		"b.json": `{"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": ` +
			`{"name": "c", "namespace": "shop"}, "data": {"a": "b"}}]}`,
		"c.yml": "{apiVersion: v1, kind: Namespace, metadata: {name: shop}}\n---\n{apiVersion: v1, kind: Namespace, " +
			"metadata: {name: generated, creationTimestamp: null}, spec: {}, status: {}}",
	})
	audit := writeFiles(t, map[string]string{
		"policy": "apiVersion: audit.k8s.io/v1\nkind: Policy\nomitStages: [RequestReceived]\nrules: [{level: Metadata}]",
	})
	dir := t.TempDir()
	start := func() (objects []unstructured.Unstructured) {
		up, config := startUp(t, dir, "--port=0", "--apply", manifests, "--apply", example("manifests"),
			"--", "--audit-policy-file", filepath.Join(audit, "policy"), "--audit-log-path", filepath.Join(audit, "log"))
		defer up.Stop()
		client := Must(dynamic.NewForConfig(config))(t)
		for _, resource := range []schema.GroupVersionResource{
			bundles.Resource, ConfigMaps, CRDs, Namespaces, {Version: "v1", Resource: "serviceaccounts"},
			{Group: "apps", Version: "v1", Resource: "deployments"},
		} {
			for _, item := range Must(client.Resource(resource).List(t.Context(), metav1.ListOptions{}))(t).Items {
				if !strings.HasPrefix(item.GetNamespace()+item.GetName(), "kube-") && item.GetName() != "default" {
					objects = append(objects, item)
				}
			}
		}
		return objects
	}
	first := start()
	if diff := cmp.Diff(first, start()); diff != "" || len(first) != 8 {
		t.Errorf("want 8 objects that a second start leaves alone, got %d (-first +second):\n%s", len(first), diff)
	}
	applies := 0
	for line := range strings.Lines(string(Must(os.ReadFile(filepath.Join(audit, "log")))(t))) {
		var entry struct {
			RequestURI     string
			ResponseStatus metav1.Status
		}
		Check(t, json.Unmarshal([]byte(line), &entry))
		if strings.Contains(entry.RequestURI, "fieldManager=kubeshard-up") {
			applies++
			if entry.ResponseStatus.Code > 201 {
				t.Errorf("%s got %d", entry.RequestURI, entry.ResponseStatus.Code)
			}
		}
	}
	if applies < 2*len(first) {
		t.Errorf("the audit log has only %d applies", applies)
	}
}

func TestApplyReportsAllBadFilesFirst(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "data")
	unreadable := writeFiles(t, map[string]string{
		"a.yaml": "{apiVersion: v1, kind: Namespace, metadata: {name: a}}\n---\nkind: [",
		"b.yaml": "kind: ConfigMap",
	})
	for _, want := range []string{"a.yaml: error converting YAML", "b.yaml: apiVersion or kind is missing"} {
		expectRefusal(t, want, "--data-dir", dir, "--port=0", "--apply", unreadable)
	}
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the data directory was touched: %v", err)
	}
	expectRefusal(t, `the server has no kind "Gadget"`, "--data-dir", dir, "--port=0", "--apply",
		writeFiles(t, map[string]string{"a.yaml": "{apiVersion: v1, kind: Gadget, metadata: {name: a}}"}))
}
