// Command bench measures kubeshard beside stock Kubernetes, on servers that it starts
// on this machine. docs/benchmarks.md describes each suite's method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
)

type config struct {
	root                 string
	pods, runs           int
	shards               []int
	updateDocs, profiles bool
}

func (c config) binary(name string) string { return filepath.Join(c.root, "_output", "bin", name) }

type suite struct {
	name string
	run  func(context.Context, config) (*report, error)
}

var suites = []suite{
	{"sync", syncSuite},
	{"shards", shardsSuite},
	{"overhead", overheadSuite},
	{"recipe", recipeSuite},
	{"cliffs", cliffsSuite},
	{"writes", writesSuite},
	{"compaction", compactionSuite},
	{"cache", cacheSuite},
	{"informer", informerSuite},
	{"controller", controllerSuite},
	{"heap", heapSuite},
	{"example", exampleSuite},
	{"namespaces", namespacesSuite},
	{"capacity", capacitySuite},
	{"first-start", firstStartSuite},
	{"catchup", catchUpSuite},
	{"stock-handoff", stockHandoffSuite},
	{"group", groupSuite},
	{"thousand", thousandSuite},
	{"balance", balanceSuite},
	{"workloads", workloadsSuite},
	{"state-metrics", stateMetricsSuite},
	{"start", startSuite},
}

func main() {
	if len(os.Args) == 4 && os.Args[1] == clientCommand {
		runClient(os.Args[2], os.Args[3])
		return
	}
	klog.SetLogger(logr.Discard())
	ctrllog.SetLogger(logr.Discard())
	c := config{shards: []int{1, 16, 64, 256, 1024}}
	var names []string
	for _, s := range suites {
		names = append(names, s.name)
	}
	flag.StringVar(&c.root, "root", "..", "the root of the repository")
	flag.IntVar(&c.pods, "pods", 50000, "the size of the collection")
	flag.IntVar(&c.runs, "runs", 3, "the runs that each median is taken over")
	flag.BoolVar(&c.updateDocs, "update-docs", false, "write the results into docs/ and the README")
	flag.BoolVar(&c.profiles, "profile", false, "also write the server's CPU profiles to _output/bench")
	only := flag.String("only", strings.Join(names, ","), "the suites to run")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, c, strings.Split(*only, ","))
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, c config, names []string) error {
	if c.pods < 1 || c.runs < 1 {
		return errors.New("-pods and -runs must be at least 1")
	}
	var chosen []suite
	for _, name := range names {
		i := slices.IndexFunc(suites, func(s suite) bool { return s.name == name })
		if i < 0 {
			return fmt.Errorf("there is no suite %q; see -help", name)
		}
		chosen = append(chosen, suites[i])
	}
	for _, s := range chosen {
		logf("== %s", s.name)
		result, err := s.run(ctx, c)
		if err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
		fmt.Println(result.markdown())
		if err := result.save(c, s.name); err != nil {
			return err
		}
	}
	return nil
}

func logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }
