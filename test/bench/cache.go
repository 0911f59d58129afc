package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
)

const cachePackage = "staging/src/k8s.io/apiserver/pkg/storage/cacher/shardtest"

// cacheSuite runs the same Go benchmarks in the patched tree and in the stock one.
func cacheSuite(ctx context.Context, c config) (*report, error) {
	output := filepath.Join(c.root, "_output")
	if err := os.MkdirAll(filepath.Join(output, "stock", cachePackage), 0o755); err != nil {
		return nil, err
	}
	for _, name := range []string{"harness_test.go", "bench_test.go"} {
		data, err := os.ReadFile(filepath.Join(output, "kubernetes", cachePackage, name))
		if err == nil {
			err = os.WriteFile(filepath.Join(output, "stock", cachePackage, name), data, 0o644)
		}
		if err != nil {
			return nil, err
		}
	}
	line := regexp.MustCompile(`(?m)^BenchmarkShard(\w+/\d+(?:/\w+)?)\S*\s.*?([\d.]+) cpu-ns/op`)
	runs := map[string][]float64{}
	for range c.runs {
		for _, tree := range []string{"stock", "kubernetes"} {
			cmd := exec.CommandContext(ctx, "go", "test", "-vet=off", "-run=^$", "-bench=Shard", "-benchtime=2s",
				"./"+cachePackage)
			cmd.Dir, cmd.Stderr = filepath.Join(output, tree), os.Stderr
			out, err := cmd.Output()
			matches := line.FindAllStringSubmatch(string(out), -1)
			if err != nil || len(matches) != 6 {
				return nil, fmt.Errorf("the benchmarks in _output/%s gave %d of 6 results (%s):\n%s",
					tree, len(matches), cmd.ProcessState, out)
			}
			for _, match := range matches {
				ns, err := strconv.ParseFloat(match[2], 64)
				if err != nil {
					return nil, err
				}
				runs[tree+" "+match[1]] = append(runs[tree+" "+match[1]], ns/1000)
			}
		}
	}
	logf("%v", runs)
	theirs := func(name string) float64 { return median(runs["stock "+name]) }
	mine := func(name string) float64 { return median(runs["kubernetes "+name]) }
	result := newReport("CPU for", "stock", "ours", "stock ÷ ours", "target")
	add := func(label, name, target string) {
		result.add(label, fmt.Sprintf("%.1f µs", theirs(name)), fmt.Sprintf("%.1f µs", mine(name)),
			fmt.Sprintf("%.1f×", theirs(name)/mine(name)), target)
	}
	growth := func(small, large string, limit float64) string {
		ratio := mine(large) / mine(small)
		return verdict(fmt.Sprintf("%.2f× the row above, at most %v×", ratio, limit), ratio <= limit)
	}
	add("an event, 1 watcher", "Dispatch/1", "")
	add("an event, 1,024 watchers", "Dispatch/1024",
		verdict("50×", theirs("Dispatch/1024") >= 50*mine("Dispatch/1024"))+"; "+growth("Dispatch/1", "Dispatch/1024", 2))
	for _, which := range [][2]string{{"same", "one shard"}, {"each", "each shard in turn"}} {
		small, large := "List/50000/"+which[0], "List/500000/"+which[0]
		add(which[1]+", 500 of 50,000", small, "")
		add(which[1]+", 500 of 500,000", large, growth(small, large, 1.5))
	}
	return result, nil
}
