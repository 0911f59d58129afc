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
	"JSON stream":     "\t" + jsonA + "\n" + jsonB,
	"JSON array":      "[" + jsonA + "," + jsonB + "]",
	"JSON in YAML":    jsonA + "\n---\n" + jsonB,
	"nested List":     `{"apiVersion": "v1", "kind": "List", "items": [` + jsonA + `, {"kind": "List", "items": [` + jsonB + `]}, {"kind": "List", "items": null}]}`,
	"typed list":      `{"apiVersion": "v1", "kind": "ConfigMapList", "items": [{"metadata": {"name": "a"}, "data": {"text": "café\ntwo\n"}}]}` + jsonB,
	"kubectl get":     strings.Replace(both, "  name: a\n", "  name: a\n  uid: u\n  resourceVersion: '7'\n  creationTimestamp: null\n  managedFields: [{manager: m}]\n", 1) + "status: {x: 1}\n",
	"merge":           strings.Replace(both, "{name: b}", "{<<: {name: x}, name: b}", 1),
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
		"a.yaml":     {yamlA + "---\nkind: X\n  bad: [\n", "a.yaml, document 2 (line 10): yaml: line 11"},
		"b.YML":      {"kind: ConfigMap\n---\n" + yamlA + "dta: {}\n", `b.YML, document 2 (line 3): "ConfigMap" "a": unknown field "dta"`},
		"sub/c.json": {jsonA + "\n{\n,", "c.json, document 2: invalid JSON at line 3"},
		"d.yaml":     {yamlA + yamlB, `key "apiVersion" already set`},
		"e.yaml":     {"caf\xe9", "e.yaml is not text in UTF-8"},
		"f.yaml":     {"hello", `found "hello"`},
		"g.yaml":     {yamlA + "...\n" + yamlB, "put --- between documents"},
		"h.yaml":     {"{kind: List, items: [{apiVersion: v1, kind: Pod, metadata: {generateName: p}}]}", "item 1: metadata.name is missing"},
		"i.yaml":     {strings.Replace(yamlB, "b}", "b, labels: {a: 1}}", 1), "cannot unmarshal number"},
		"notes.txt":  {"[", ""},
		".git/x.yml": {"[", ""},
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
	for _, want := range []string{"b.YML, document 1 (line 1): apiVersion or kind is missing", "holds no .yaml", "absent: no such file"} {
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
		objects, err := Parse("f.yaml", data)
		if err != nil && !strings.HasPrefix(err.Error(), "f.yaml") {
			t.Fatalf("the error does not name the file: %v", err)
		}
		if again, err := Parse("f.json", []byte(render(objects))); err != nil || len(again) != len(objects) {
			t.Fatalf("%d objects read back as %d: %v", len(objects), len(again), err)
		}
	})
}
