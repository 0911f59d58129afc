package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/kubeshard/kubeshard/internal/version"
)

const (
	krewHead = `apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: shard
spec:
  version: v%s
  homepage: https://github.com/kubeshard/kubeshard
  shortDescription: Inspect sharded controllers and plan shards
  description: |
    Shows the replicas of a controller that scales with kubeshard, and what each
    owns. It also drains a replica, and shows how objects would spread over shards.
  platforms:
`
	krewPlatform = `  - selector:
      matchLabels: {os: %s, arch: %s}
    uri: %q
    sha256: %q
    files:
    - {from: %s/*, to: .}
    bin: %s
`
)

func writeKrewManifest(path, url string, plugins []artifact) error {
	manifest := fmt.Appendf(nil, krewHead, version.Release)
	for _, a := range plugins {
		program := "kubectl-shard"
		if a.os == "windows" {
			program += ".exe"
		}
		uri := strings.TrimSuffix(url, "/") + "/" + a.file()
		manifest = fmt.Appendf(manifest, krewPlatform, a.os, a.arch, uri, a.checksum, a.name, program)
	}
	return os.WriteFile(path, manifest, 0o644)
}
