// Package manifest reads Kubernetes manifests as people save them, and applies them in a workable order.
package manifest

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	goyaml "go.yaml.in/yaml/v2"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"
)

// Object is one object, and where it was read.
type Object struct {
	*unstructured.Unstructured
	Source string
}

// Read reads files, and the .yaml, .yml and .json files under directories. It reports all problems together.
func Read(paths ...string) ([]Object, error) {
	var objects []Object
	var problems []error
	for _, path := range paths {
		files, err := filesAt(path)
		problems = append(problems, err)
		for _, file := range files {
			data, err := os.ReadFile(file)
			if err == nil {
				var parsed []Object
				parsed, err = Parse(file, data)
				objects = append(objects, parsed...)
			}
			problems = append(problems, err)
		}
	}
	return objects, errors.Join(problems...)
}

func filesAt(path string) (files []string, err error) {
	if info, err := os.Stat(path); err != nil {
		return nil, err
	} else if !info.IsDir() {
		return []string{path}, nil
	}
	err = fs.WalkDir(os.DirFS(path), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return fmt.Errorf("%s: %w", path, err)
		case name != "." && strings.HasPrefix(entry.Name(), ".") && entry.IsDir():
			return fs.SkipDir
		case !entry.IsDir() && !strings.HasPrefix(entry.Name(), ".") && slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(name))):
			files = append(files, filepath.Join(path, name))
		}
		return nil
	})
	if err == nil && len(files) == 0 {
		err = fmt.Errorf("%s holds no .yaml, .yml or .json file", path)
	}
	return files, err
}

// Parse reads one file's contents: YAML documents or JSON values, in UTF-8, or UTF-16 with a byte order mark.
func Parse(name string, data []byte) ([]Object, error) {
	data, _, err := transform.Bytes(unicode.BOMOverride(encoding.Nop.NewDecoder()), data)
	if err != nil || !utf8.Valid(data) || bytes.IndexByte(data, 0) >= 0 {
		return nil, fmt.Errorf("%s is not text in UTF-8, or in UTF-16 with a byte order mark; save it as UTF-8", name)
	}
	// Joining files that each have a byte order mark leaves one at the start of a line.
	text := strings.NewReplacer("\r\n\ufeff", "\n", "\n\ufeff", "\n", "\r\n", "\n", "\r", "\n").Replace(string(data))
	documents, isJSON, splitErr := split(text, strings.EqualFold(filepath.Ext(name), ".json"))
	var objects []Object
	var problems []error
	offset := 0
	for i, document := range documents {
		offset += max(0, strings.Index(text[offset:], strings.TrimSuffix(document, "\n")))
		line := 1 + strings.Count(text[:offset], "\n")
		offset = min(len(text), offset+len(document))
		source, asJSON, err := fmt.Sprintf("%s, document %d (line %d)", name, i+1, line), []byte(document), error(nil)
		if !isJSON {
			asJSON, err = yamlToJSON(document, line)
		}
		if err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", source, err))
			continue
		}
		parsed, err := decode(source, asJSON)
		objects, problems = append(objects, parsed...), append(problems, err)
	}
	if splitErr != nil {
		problems = append(problems, fmt.Errorf("%s, document %d: %w", name, len(documents)+1, splitErr))
	}
	return objects, errors.Join(problems...)
}

func split(text string, mustBeJSON bool) (documents []string, isJSON bool, err error) {
	for decoder := json.NewDecoder(strings.NewReader(text)); err == nil; {
		var value json.RawMessage
		if err = decoder.Decode(&value); err == nil {
			documents = append(documents, string(value))
		}
	}
	if syntax := (*json.SyntaxError)(nil); errors.As(err, &syntax) {
		err = fmt.Errorf("invalid JSON at line %d: %w", 1+strings.Count(text[:min(int(syntax.Offset), len(text))], "\n"), err)
	}
	if errors.Is(err, io.EOF) {
		return documents, true, nil
	}
	// YAML would take the first of several JSON values, and drop the rest without a word.
	if mustBeJSON || len(documents) > 1 {
		return documents, true, err
	}
	documents = nil
	for reader := utilyaml.NewYAMLReader(bufio.NewReader(strings.NewReader(text))); ; {
		document, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return documents, false, nil
		} else if err != nil {
			return documents, false, err
		}
		documents = append(documents, string(document))
	}
}

// yamlToJSON reads YAML as kubectl does, but refuses to drop anything.
func yamlToJSON(document string, firstLine int) ([]byte, error) {
	convert := yaml.YAMLToJSONStrict
	if strings.Contains(document, "<<:") {
		convert = yaml.YAMLToJSON // A merge may repeat a key on purpose.
	}
	data, err := convert([]byte(document))
	if err == nil {
		err = checkSingle(document)
	}
	if err != nil {
		// The padding makes the parser's line numbers those of the file.
		if _, padded := convert([]byte(strings.Repeat("\n", firstLine-1) + document)); padded != nil {
			err = padded
		}
	}
	return data, err
}

// checkSingle fails if anything follows the document, as after a line of "...".
func checkSingle(document string) error {
	decoder := goyaml.NewDecoder(strings.NewReader(document))
	for range 2 {
		if err := decoder.Decode(new(any)); errors.Is(err, io.EOF) {
			return nil
		}
	}
	return errors.New("there is more after the end of the document; put --- between documents")
}
