package manifest

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

const (
	yamlA = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\ndata:\n  text: |\n    café\n    two\n"
	yamlB = "apiVersion: example.com/v1\nkind: AllowList\nmetadata: {name: b}\n"
	jsonA = `{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"text": "caf\u00e9\ntwo\n"}}`
	jsonB = `{"apiVersion": "example.com/v1", "kind": "AllowList", "metadata": {"name": "b"}}`
	both  = yamlA + "---\n" + yamlB
)

func utf16(text string) string {
	encoded, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	return encoded
}

var spellings = map[string]string{
	"plain":           both,
	"empty documents": "---\n---\n# nothing\n---\n" + yamlA + "--- # next\n\n---\n{}\n---\n" + yamlB + "...\n---\n",
	"CRLF and BOM":    "\ufeff" + strings.ReplaceAll(both, "\n", "\r\n"),
	"joined BOMs":     "\ufeff" + yamlA + "---\n\ufeff" + yamlB,
	"UTF-16":          utf16(strings.ReplaceAll(both, "\n", "\r\n")),
	"CR":              strings.ReplaceAll(both, "\n", "\r"),
	"document end":    yamlA + "...\n" + yamlB,
	"Latin-1 comment": "# caf\xe9\n" + both,
	"repeated key":    strings.Replace(both, "  name: a\n", "  name: x\n  name: a\n", 1),
	"JSON stream":     "\t" + jsonA + "\n" + jsonB,
	"JSON array":      "[" + jsonA + "," + jsonB + "]",
	"JSON in YAML":    jsonA + "\n---\n" + jsonB,
	"nested List": `{"apiVersion": "v1", "kind": "List", "items": [` + jsonA + `, {"kind": "List", "items": [` +
		jsonB + `]}, {"kind": "List", "items": []}]}`,
	"typed list": `{"apiVersion": "v1", "kind": "ConfigMapList", "items": [{"metadata": {"name": "a"}, "data": ` +
		`{"text": "café\ntwo\n"}}]}` + jsonB,
	"kubectl get": strings.Replace(both, "  name: a\n",
		"  name: a\n  uid: u\n  resourceVersion: '7'\n  creationTimestamp: null\n  managedFields: [{manager: m}]\n", 1),
	"merge": strings.Replace(both, "{name: b}", "{<<: {name: x}, name: b}", 1),
}

func render(objects []Object) (text string) {
	for _, o := range objects {
		data, _ := o.MarshalJSON()
		text += string(data)
	}
	return text
}

func TestSpellingsReadAlike(t *testing.T) {
	const want = `{"apiVersion":"v1","data":{"text":"café\ntwo\n"},"kind":"ConfigMap","metadata":{"name":"a"}}` + "\n" +
		`{"apiVersion":"example.com/v1","kind":"AllowList","metadata":{"name":"b"}}` + "\n"
	for name, text := range spellings {
		if objects, err := Parse("f.yaml", []byte(text)); err != nil || render(objects) != want {
			t.Errorf("%s: %v\n%s", name, err, render(objects))
		}
	}
}

func TestAllProblemsAreReportedTogether(t *testing.T) {
	dir := t.TempDir()
	files := map[string][2]string{ // name → contents, part of the error
		"a.yaml": {yamlA + "---\nkind: X\n  bad: [\n", "a.yaml: error converting YAML to JSON"},
		"b.YML": {"kind: ConfigMap\nmetadata: {name: b}\n",
			`b.YML: apiVersion or kind is missing from the object "b"`},
		"sub/c.json": {jsonA + "\n{\n,", "c.json: "},
		"f.yaml":     {"hello", `f.yaml"`},
		"h.yaml": {"{kind: List, items: [{apiVersion: v1, kind: Pod, metadata: {generateName: p}}]}",
			"h.yaml: metadata.name is missing"},
		"i.yaml":               {strings.Replace(yamlB, "b}", "b, labels: {a: 1}}", 1), "cannot unmarshal number"},
		"k/kustomization.yaml": {"resources: []", "is a kustomization; apply its directory"},
		"notes.txt":            {"[", ""},
		".git/x.yml":           {"[", ""},
	}
	for name, file := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil || os.WriteFile(path, []byte(file[0]), 0o644) != nil {
			t.Fatal("cannot write", path)
		}
	}
	_, err := Read(dir, t.TempDir(), filepath.Join(dir, "absent"))
	for name, file := range files {
		if file[1] == "" && strings.Contains(err.Error(), name) || !strings.Contains(err.Error(), file[1]) {
			t.Errorf("%s: want %q in:\n%v", name, file[1], err)
		}
	}
	for _, want := range []string{"holds no .yaml", `absent" does not exist`} {
		if !strings.Contains(err.Error(), want) {
			t.Errorf("want %q in:\n%v", want, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range spellings {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		objects, _ := Parse("f.yaml", data)
		if again, err := Parse("f.json", []byte(render(objects))); err != nil || len(again) != len(objects) {
			t.Fatalf("%d objects read back as %d: %v", len(objects), len(again), err)
		}
	})
}
