package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/kubeshard/kubeshard/examples/controller/manifests"
	"github.com/kubeshard/kubeshard/internal/devcluster/controlplane"
	"github.com/kubeshard/kubeshard/internal/devcluster/manifest"
)

// thousandManifests is a CRD, nine namespaces, and ConfigMaps and custom resources in them.
func thousandManifests() ([]manifest.Object, error) {
	crd, err := manifests.Files.ReadFile("crd.yaml")
	if err != nil {
		return nil, err
	}
	documents := []string{string(crd)}
	for i := range 999 {
		switch {
		case i < 9:
			documents = append(documents, fmt.Sprintf("{apiVersion: v1, kind: Namespace, metadata: {name: n%d}}", i))
		case i%2 == 0:
			documents = append(documents,
				fmt.Sprintf("{apiVersion: v1, kind: ConfigMap, metadata: {name: o%d, namespace: n%d}, data: {a: b}}", i, i%9))
		default:
			documents = append(documents,
				fmt.Sprintf("{apiVersion: example.kubeshard.io/v1, kind: Bundle, metadata: {name: o%d, namespace: n%d}, spec: {}}",
					i, i%9))
		}
	}
	return manifest.Parse("manifests.yaml", []byte(strings.Join(documents, "\n---\n")))
}

// timeStart does what kubeshard-up does in a new directory, with etcd's fsync on.
func timeStart(ctx context.Context, c config, workers int) (ready, applied float64, err error) {
	dir, dirErr := os.MkdirTemp("", "kubeshard-bench")
	defer os.RemoveAll(dir)
	objects, err := thousandManifests()
	if err := errors.Join(dirErr, err); err != nil {
		return 0, 0, err
	}
	began := time.Now()
	cluster, err := controlplane.Start(ctx, controlplane.Options{Dir: dir})
	if err != nil {
		return 0, 0, err
	}
	defer cluster.Stop()
	s, err := cluster.StartServer(ctx, controlplane.ServerOptions{Binary: c.binary(ours)})
	if err != nil {
		return 0, 0, err
	}
	ready = time.Since(began).Seconds()
	err = manifest.Apply(ctx, s.Config(), objects, workers)
	return ready, time.Since(began).Seconds() - ready, err
}

func startSuite(ctx context.Context, c config) (*report, error) {
	var starts []float64
	applies := map[int][]float64{}
	for range c.runs {
		for _, workers := range []int{1, manifest.Workers} {
			ready, applied, err := timeStart(ctx, c, workers)
			if err != nil {
				return nil, err
			}
			starts, applies[workers] = append(starts, ready), append(applies[workers], applied)
		}
	}
	serial, parallel := median(applies[1]), median(applies[manifest.Workers])
	result := newReport("measure", "result", "target")
	result.add("start to ready", fmt.Sprintf("%.1f s", median(starts)), verdict("under 5 s", median(starts) < 5))
	result.add("1,000 manifests", fmt.Sprintf("%.2f s, against %.2f s one at a time: %.1f×",
		parallel, serial, serial/parallel), "")
	return result, nil
}
