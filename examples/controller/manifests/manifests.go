// Package manifests embeds the example's manifests, for the demo and the tests.
package manifests

import "embed"

// Files holds the YAML files of this directory.
//
//go:embed *.yaml
var Files embed.FS
