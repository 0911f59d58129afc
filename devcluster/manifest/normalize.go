package manifest

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var (
	// Joining files that each have a byte order mark leaves one at the start of a line.
	lineEnds = strings.NewReplacer("\r\n\ufeff", "\n", "\n\ufeff", "\n", "\r\n", "\n", "\r", "\n")
	// kubectl drops whatever follows a line of "..." up to the next "---".
	documentEnd = regexp.MustCompile(`(?m)^\.\.\.([ \t].*)?$`)
	emptyObject = regexp.MustCompile(`(?m)(\A|^---\n)\{\}$`)
)

// normalize rewrites the few forms that kubectl refuses or reads only in part, and that kubeshard-up has always read.
func normalize(data []byte) ([]byte, error) {
	data, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	data = documentEnd.ReplaceAll([]byte(lineEnds.Replace(string(data))), []byte("---"))
	data = emptyObject.ReplaceAll(data, []byte("$1"))
	if bytes.HasPrefix(bytes.TrimSpace(data), []byte("[")) && json.Valid(data) {
		data = slices.Concat([]byte(`{"apiVersion": "v1", "kind": "List", "items": `), data, []byte("}"))
	}
	return data, err
}

// warnOfRepeatedKeys says what kubectl does not: that of a repeated key only the last value counts.
// Two objects with no "---" between them look like that.
func warnOfRepeatedKeys(name string, data []byte) {
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var repeated *yaml.TypeError
		if err := decoder.Decode(new(any)); errors.As(err, &repeated) {
			fmt.Fprintf(os.Stderr, "Warning: %s, %s; the last value counts\n", name, repeated.Errors[0])
		} else if err != nil {
			return // That is the end, or an error that the builder reports.
		}
	}
}
