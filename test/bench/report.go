package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// report is a suite's table. It may have a plot, and a shorter table for the README.
type report struct {
	rows     [][]string
	svg      string
	headline *report
}

func newReport(header ...string) *report {
	return &report{rows: [][]string{header, slices.Repeat([]string{"---"}, len(header))}}
}

func (r *report) add(cells ...string) { r.rows = append(r.rows, cells) }

func (r *report) markdown() string {
	var text strings.Builder
	for _, row := range r.rows {
		text.WriteString("| " + strings.Join(row, " | ") + " |\n")
	}
	return text.String()
}

// withoutTargets leaves out the last column if it holds the project's own targets, which are no part of the manual.
func (r *report) withoutTargets() *report {
	last := len(r.rows[0]) - 1
	if !strings.HasPrefix(r.rows[0][last], "target") {
		return r
	}
	figures := &report{}
	for _, row := range r.rows {
		figures.add(row[:last]...)
	}
	return figures
}

// save writes to _output/bench, and on request between the suite's markers in the manual.
func (r *report) save(c config, suite string) error {
	dir := filepath.Join(c.root, "_output", "bench")
	err := errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, suite+".md"), []byte(r.markdown()), 0o644),
		r.savePlot(dir, suite))
	if err != nil || !c.updateDocs {
		return err
	}
	docs := filepath.Join(c.root, "docs")
	err = errors.Join(r.withoutTargets().saveSection(filepath.Join(docs, "benchmarks.md"), suite), r.savePlot(docs, suite))
	if r.headline != nil {
		err = errors.Join(err, r.headline.saveSection(filepath.Join(c.root, "README.md"), suite))
	}
	return err
}

func (r *report) savePlot(dir, suite string) error {
	if r.svg == "" {
		return nil
	}
	return os.WriteFile(filepath.Join(dir, suite+".svg"), []byte(r.svg), 0o644)
}

func (r *report) saveSection(path, suite string) error {
	old, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	page, err := replaceSection(string(old), suite, r.markdown())
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return os.WriteFile(path, []byte(page), 0o644)
}

func replaceSection(page, suite, table string) (string, error) {
	start, end := "<!-- "+suite+" -->\n", "<!-- end -->"
	before, rest, opened := strings.Cut(page, start)
	_, after, closed := strings.Cut(rest, end)
	if !opened || !closed {
		return "", fmt.Errorf("the page has no section from %q to %q", start, end)
	}
	return before + start + table + end + after, nil
}

func verdict(target string, met bool) string {
	if met {
		return target + ": met"
	}
	return target + ": **missed**"
}

func quantile(samples []float64, q float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	position := q * float64(len(sorted)-1)
	below := int(position)
	above := min(below+1, len(sorted)-1)
	return sorted[below] + (sorted[above]-sorted[below])*(position-float64(below))
}

func median(samples []float64) float64 { return quantile(samples, 0.5) }
