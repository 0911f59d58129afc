package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"unicode"

	"golang.org/x/term"
	"sigs.k8s.io/yaml"
)

// escape spells out the characters that could drive a terminal or reorder its text. The spelling is also valid in a JSON string.
func escape(text, keep string) string {
	var escaped strings.Builder
	for _, r := range text {
		if (unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r)) && !strings.ContainsRune(keep, r) {
			fmt.Fprintf(&escaped, `\u%04x`, r)
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String()
}

// plain makes a string from the cluster fit in one cell or line.
func plain(text string) string { return escape(text, "") }

// printer is an output that passes on no escape sequence but those of its own methods.
type printer struct {
	raw      io.Writer
	terminal bool
}

func newPrinter(w io.Writer) *printer {
	file, ok := w.(*os.File)
	return &printer{raw: w, terminal: ok && term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"}
}

func (p *printer) Write(data []byte) (int, error) {
	_, err := io.WriteString(p.raw, escape(string(data), "\n\t"))
	return len(data), err
}

// control sends a sequence to a terminal, and nothing elsewhere.
func (p *printer) control(sequence string) {
	if p.terminal {
		fmt.Fprint(p.raw, sequence)
	}
}

type colour string

const (
	normal colour = ""
	red    colour = "\x1b[31m"
	yellow colour = "\x1b[33m"
)

func (p *printer) line(c colour, text string) {
	if c != normal && os.Getenv("NO_COLOR") == "" {
		p.control(string(c))
		defer p.control("\x1b[0m")
	}
	fmt.Fprintln(p, text)
}

type row struct {
	colour colour
	cells  []string
}

func (p *printer) table(rows []row) {
	var text strings.Builder
	aligned := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, r := range rows {
		for _, cell := range r.cells {
			fmt.Fprint(aligned, plain(cell), "\t")
		}
		fmt.Fprintln(aligned)
	}
	_ = aligned.Flush() // A strings.Builder does not fail.
	for i, line := range strings.Split(strings.TrimSuffix(text.String(), "\n"), "\n") {
		p.line(rows[i].colour, strings.TrimRight(line, " "))
	}
}

// encode prints a value as "json" or "yaml".
func encode[T any](p *printer, format string, value T) (err error) {
	var data []byte
	if format == "yaml" {
		data, err = yaml.Marshal(value)
	} else {
		data, err = json.MarshalIndent(value, "", "    ")
		data = append(data, '\n')
	}
	if err == nil {
		_, err = p.Write(data)
	}
	return err
}

func percent(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) }
