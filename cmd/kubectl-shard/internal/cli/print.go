package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf8"

	"github.com/mitchellh/go-wordwrap"
	"golang.org/x/term"
	"sigs.k8s.io/yaml"
)

// escape spells out the characters that could drive a terminal or reorder its text. The spelling is also
// valid in a JSON string.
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

// width is that of the terminal, or 80.
func (p *printer) width() int {
	if p.terminal {
		if width, _, err := term.GetSize(int(p.raw.(*os.File).Fd())); err == nil && width > 0 {
			return width
		}
	}
	return 80
}

// line prints a sentence. On a terminal it breaks between words, and indents the rest.
func (p *printer) line(c colour, text string) {
	if p.terminal && utf8.RuneCountInString(text) > p.width() {
		text = strings.ReplaceAll(wordwrap.WrapString(text, uint(max(p.width()-2, 1))), "\n", "\n  ")
	}
	p.unbroken(c, text)
}

func (p *printer) unbroken(c colour, text string) {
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

// align returns a line for each row, and the width of the longest.
func align(rows []row, gap int) (lines []string, width int) {
	var text strings.Builder
	aligned := tabwriter.NewWriter(&text, 0, 0, gap, ' ', 0)
	for _, r := range rows {
		for _, cell := range r.cells {
			fmt.Fprint(aligned, plain(cell), "\t")
		}
		fmt.Fprintln(aligned)
	}
	_ = aligned.Flush() // A strings.Builder does not fail.
	for line := range strings.Lines(text.String()) {
		line = strings.TrimRight(line, " \n")
		lines, width = append(lines, line), max(width, utf8.RuneCountInString(line))
	}
	return lines, width
}

// fits reports whether no row of a table would wrap. Any table fits a pipe.
func (p *printer) fits(rows []row) bool {
	_, width := align(rows, 2)
	return !p.terminal || width <= p.width()
}

func (p *printer) table(rows []row) { p.tableWithGap(rows, 2) }

func (p *printer) tableWithGap(rows []row, gap int) {
	lines, _ := align(rows, gap)
	for i, line := range lines {
		p.unbroken(rows[i].colour, line)
	}
}

const (
	ellipsis = "…"
	// shortestName keeps what tells the pods of a Deployment apart: the template's hash and the random part.
	shortestName = 18
)

// narrowTable fits a table into the width. It first narrows the gaps. On a terminal it then cuts the
// start off the longest cells of the first column.
func (p *printer) narrowTable(rows []row) {
	if _, width := align(rows, 2); width <= p.width() {
		p.table(rows)
		return
	}
	if _, width := align(rows, 1); width > p.width() && p.terminal {
		longest := 0
		for _, r := range rows {
			longest = max(longest, utf8.RuneCountInString(r.cells[0]))
		}
		room := max(longest-(width-p.width()), shortestName)
		for _, r := range rows {
			if name := []rune(r.cells[0]); len(name) > room {
				r.cells[0] = ellipsis + string(name[len(name)-room+1:])
			}
		}
	}
	p.tableWithGap(rows, 1)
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
