// Command adapt prepares Kubernetes' integration tests to run on the sharded controllers.
//
//	adapt OUTPUT-DIR TEST-DIR...
//
// It writes OUTPUT-DIR/overlay.json for `go test -overlay`. In the overlaid files the
// constructors and types of the five controllers are package inplace's, and nothing else differs.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
)

var (
	controllerName = regexp.MustCompile(`\b(deployment|replicaset|statefulset|job|jobcontroller|cronjob)\.` +
		`((?:New)?(?:Deployment|ReplicaSet|StatefulSet)?Controller(?:V2)?)\b`)
	packageClause = regexp.MustCompile(`(?m)^package \w+$`)
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "adapt:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) < 2 {
		return errors.New("usage: adapt OUTPUT-DIR TEST-DIR [TEST-DIR...]")
	}
	output, overlay := args[0], struct{ Replace map[string]string }{map[string]string{}}
	if err := os.MkdirAll(output, 0o755); err != nil {
		return err
	}
	for _, dir := range args[1:] {
		files, err := filepath.Glob(filepath.Join(dir, "*.go"))
		if err != nil {
			return err
		}
		before := len(overlay.Replace)
		for _, file := range files {
			source, err := os.ReadFile(file)
			if err != nil {
				return err
			}
			if !controllerName.Match(source) {
				continue
			}
			overlay.Replace[file] = filepath.Join(output, filepath.Base(dir)+"-"+filepath.Base(file))
			if err := os.WriteFile(overlay.Replace[file], adapt(source), 0o644); err != nil {
				return err
			}
		}
		if len(overlay.Replace) == before {
			return fmt.Errorf("no file in %s makes a controller, so its tests would run on upstream's", dir)
		}
	}
	data, err := json.Marshal(overlay)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(output, "overlay.json"), data, 0o644)
}

// adapt keeps every line's number, and keeps the original imports in use.
func adapt(source []byte) []byte {
	adapted := controllerName.ReplaceAll(source, []byte("inplace.$2"))
	adapted = packageClause.ReplaceAll(adapted,
		[]byte(`$0; import "github.com/kubeshard/kubeshard/controllers/upstreamtest/inplace"`))
	for _, match := range controllerName.FindAllSubmatch(source, -1) {
		if string(match[2][:3]) == "New" {
			adapted = fmt.Appendf(adapted, "\nvar _ = %s\n", match[0])
		}
	}
	return adapted
}
