package library

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/go-logr/logr"
	"github.com/go-logr/logr/funcr"

	. "github.com/kubeshard/kubeshard/test/internal/testenv"
)

// tally counts strings. It is safe for concurrent use.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
}

func (t *tally) add(parts ...string) { t.change(1, parts...) }

// logger counts the lines that are logged.
func (t *tally) logger() logr.Logger {
	return funcr.New(func(_, line string) { t.add(line) }, funcr.Options{})
}

// logging makes a function log to the tally, up to verbosity 1.
func (t *tally) logging(run func(context.Context)) func(context.Context) {
	logger := funcr.New(func(_, line string) { t.add(line) }, funcr.Options{Verbosity: 1})
	return func(ctx context.Context) { run(logr.NewContext(ctx, logger)) }
}

func (t *tally) change(by int, parts ...string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[string]int{}
	}
	key := strings.Join(parts, " ")
	t.counts[key] += by
	return t.counts[key]
}

// with returns how many different strings contain all the parts, and their total count.
func (t *tally) with(parts ...string) (distinct, total int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for key, count := range t.counts {
		if count != 0 && !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(key, part) }) {
			distinct, total = distinct+1, total+count
		}
	}
	return distinct, total
}

func (t *tally) reset() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts = nil
}

// has returns a check that exactly n different strings contain all the parts.
func (t *tally) has(n int, parts ...string) func() error {
	return func() error {
		distinct, _ := t.with(parts...)
		return expect(fmt.Sprintf("entries with %q", parts), distinct, n)
	}
}

func (t *tally) await(tb testing.TB, n int, parts ...string) {
	tb.Helper()
	Eventually(tb, t.has(n, parts...))
}

func (t *tally) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return strings.Join(slices.Sorted(maps.Keys(t.counts)), "\n")
}
