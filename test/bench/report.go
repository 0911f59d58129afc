package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// report is a suite's table, and its plot if it has one.
type report struct {
	rows [][]string
	svg  string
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

// save writes to _output/bench, and on request between the suite's markers in docs/benchmarks.md.
func (r *report) save(c config, suite string) error {
	files := map[string]string{"_output/bench/" + suite + ".md": r.markdown()}
	if r.svg != "" {
		files["_output/bench/"+suite+".svg"] = r.svg
	}
	if c.updateDocs {
		const page = "docs/benchmarks.md"
		old, err := os.ReadFile(filepath.Join(c.root, page))
		if err != nil {
			return err
		}
		files[page], err = replaceSection(string(old), suite, r.markdown())
		if err != nil {
			return err
		}
		if r.svg != "" {
			files["docs/"+suite+".svg"] = r.svg
		}
	}
	if err := os.MkdirAll(filepath.Join(c.root, "_output", "bench"), 0o755); err != nil {
		return err
	}
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(c.root, name), []byte(content), 0o644); err != nil {
			return err
		}
	}
	return nil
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
