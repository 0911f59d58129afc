// Package version names this release of kubeshard.
package version

import (
	_ "embed"
	"strings"
)

// The Makefile reads the same file.
//
//go:embed VERSION
var file string

// Release is the number of this release, such as 1.2.3.
var Release = strings.TrimSpace(file)
