// Package mutant plants a bug in a source file through the compiler's overlay, to show that a test would find it.
package mutant

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Overlay writes into dir a file for the go command's -overlay flag, and returns its name. With that flag, the text old
// in a source file reads as changed.
func Overlay(dir, file, old, changed string) (overlay string, err error) {
	file, err = filepath.Abs(file)
	if err != nil {
		return "", err
	}
	source, err := os.ReadFile(file)
	if err != nil {
		return "", err
	}
	if count := strings.Count(string(source), old); count != 1 {
		return "", fmt.Errorf("%s must hold %q once, and does %d times", file, old, count)
	}
	mutated, overlay := filepath.Join(dir, "mutated.go"), filepath.Join(dir, "overlay.json")
	description, err := json.Marshal(map[string]map[string]string{"Replace": {file: mutated}})
	return overlay, errors.Join(err, os.WriteFile(overlay, description, 0o600),
		os.WriteFile(mutated, []byte(strings.Replace(string(source), old, changed, 1)), 0o600))
}
